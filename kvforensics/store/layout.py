"""What a segment holds: one row an event, and heaps for the parts whose length varies."""

import numpy as np

FORMAT = "kvforensics"
VERSION = 4  # an earlier version uses a part of what this one may hold
FIRST_SEGMENT = "segment-000001.h5"

HEAPS = {"runs": "<i8", "numbers": "<i8", "digests": "<u8", "blob": "u1", "info": "u1"}

SCALARS = ("kind", "request", "pool", "at", "stop", "step", "ref", "time", "source")

# An event's part of a heap runs from the previous row's end to its own.
ROW = np.dtype(
    [
        ("kind", "u1"),
        ("request", "<u4"),
        ("pool", "<u4"),
        ("at", "<u4"),
        ("stop", "<u4"),
        ("step", "<i8"),
        ("ref", "<u4"),
        ("time", "<f8"),
        ("source", "<u4"),
        *((f"{heap}_end", "<i8") for heap in HEAPS),
    ]
)

DATASETS = {"events": ROW, **{heap: np.dtype(dtype) for heap, dtype in HEAPS.items()}}
