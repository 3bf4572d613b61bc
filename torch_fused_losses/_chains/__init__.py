"""What may stand between an output layer and its loss. The backends and `fuse` both read chains in these terms."""
