"""The code that runs inside the engine. It needs only the standard library, numpy and torch, and uses Triton on a GPU.

An engine's adapter attaches `hooks`, and calls a `Probe` from them. Each package below imports only later ones:

    step/       turns one forward pass into events
    transport/  sends events to the collector process
    device/     preallocated buffers, tensor operations and kernels
    cache/      how an adapter describes the engine's KV pools and block tables
"""
