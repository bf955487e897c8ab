"""The datasets of a segment: one fixed-size row for each event, and heaps for the fields whose length varies."""

import numpy as np

from kvforensics.events.runs import Array

FORMAT = "kvforensics"
VERSION = 9
COMPACT_SINCE_VERSION = 4  # since then, a run is one number and repeats are left out
SEGMENT_NAME = "segment-{:06}.h5"
FIRST_SEGMENT = SEGMENT_NAME.format(1)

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


def packed_runs(bounds: Array) -> Array:
    """From alternating starts and stops to one int64 a run: the start in its low half, the length in its high."""
    pairs = bounds.astype("<i4")
    pairs[1::2] -= pairs[::2]
    return pairs.view("<i8")


def unpacked_runs(packed: Array) -> Array:
    bounds = packed.view("<i4").astype(np.int64)
    bounds[1::2] += bounds[::2]
    return bounds
