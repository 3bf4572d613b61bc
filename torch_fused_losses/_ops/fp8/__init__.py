"""The fused head with 8-bit matmuls, for callers who ask for them. `recipe.py` says what is rounded."""
