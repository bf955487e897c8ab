"""The code that runs inside the engine. It needs only the standard library, numpy and torch, and uses Triton on a GPU.

An engine's adapter attaches `hooks`, and calls a `Probe` from them. Each package below imports only later ones:

    step/       launches the kernels for one forward pass, and hands their results to the collector
    transport/  sends events to the collector process
    device/     preallocated buffers, tensor operations and kernels
    cache/      how an adapter describes the engine's KV pools and block tables

Terms used here and in the adapters:

    collector    the separate process that checks the events and writes them to a capture
    standby      the hooks are installed, but no collector is recording, so they only call through
    slot         the space for one token's KV in all layers of a pool; a *page* is what vLLM calls a block
    runs         slots as an (n, 2) array of `[start, stop)` ranges
    number       our id for a request or a pool, counted from 1; 0 means none
    claim        a request's reference on a slot, from its ALLOC or SHARE (a prefix hit) until its RELEASE
    fingerprint  a hash of a slot's bytes
    gap          an event that says what went unrecorded, so that it is never reported as clean
    unverified   said of a read that can be neither confirmed nor faulted
"""
