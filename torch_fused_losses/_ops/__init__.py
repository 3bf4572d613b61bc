"""The internal custom ops: schema, fake implementation, autograd, and the choice of kernels or plain PyTorch."""
