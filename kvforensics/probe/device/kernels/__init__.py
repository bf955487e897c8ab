"""Triton kernels. Each gives the same result as the `TorchOps` method of its name, bit for bit."""
