"""The ops in plain PyTorch, for CPU tensors and float64. Each function mirrors one in `_kernels`."""
