"""Which records are the same request: over ranks, over missing segments, over a transfer, and within one response."""
