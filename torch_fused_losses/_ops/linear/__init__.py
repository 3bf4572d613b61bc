"""The losses and statistics that are fused with the output layer."""
