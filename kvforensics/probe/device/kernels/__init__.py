"""Triton kernels. Each does what a method of `TorchWork` does, bit for bit."""
