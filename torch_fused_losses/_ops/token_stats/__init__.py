"""Per-token log-probs, log-sum-exp and entropy."""
