"""Preallocated buffers and tensor operations. Nothing here waits for the device during a step."""
