"""The internal custom ops: schema, fake autograd, and the choice of kernels or plain PyTorch."""
