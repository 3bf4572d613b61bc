"""Triton kernels and their launch plans. No autograd and no validation."""
