"""Cross entropy on logits in memory."""
