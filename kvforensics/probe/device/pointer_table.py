"""Where a slot's bytes lie, as a table for the fingerprint kernel: one row for each unbroken piece of them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.layered import LayeredKV

LIMIT, PAGE, PIECES, FLIP, MAGNITUDE, CARRY, SIGNS, ANY_SIGN, HEADER = range(9)
ADDRESS, PAGE_STRIDE, OFFSET_STRIDE, AT, BYTES, PIECE = range(6)  # `AT` is its place among the slot's bytes
PIECE_UNITS = 64  # that the kernel loads at a time; a piece of a large slot is a multiple of this
_MAX_PIECES = 1 << 14  # and one more for each unbroken run; so the table is small whatever a slot's size
# Weights repeat after so many words, each time multiplied by another factor.
PERIOD_BITS = 20

# The least magnitude that is a NaN.
_NANS = {"float32": 0x7F800001, "bfloat16": 0x7F81, "float16": 0x7C01, "float8_e5m2": 0x7D, "float8_e4m3fn": 0x7F}


class Pointers(NamedTuple):
    table: Tensor
    pieces: int
    unit: int  # bytes, to which every piece is aligned


def _nan_test(dtype: torch.dtype, unit: int) -> list[int] | None:
    """Constants that test all of a unit's elements at once: adding to a NaN's magnitude carries into its sign."""
    name, size = str(dtype).removeprefix("torch."), dtype.itemsize
    sign = 1 << 8 * size - 1
    if not dtype.is_floating_point:
        return [0] * 5
    if name in _NANS and size <= unit:
        constants = 0, sign - 1, sign - _NANS[name], sign, sign
    elif name.endswith("fnuz"):  # the one NaN is what would be -0
        constants = sign - 1, sign - 1, 1, sign, 0
    else:
        return None
    return [sum(each << 8 * start for start in range(0, unit, size)) for each in constants]


def _runs(part: Tensor, leading: int) -> tuple[Array, int]:
    """The addresses of slot 0's unbroken runs of bytes, in the order of its elements, and their length."""
    shape, strides, run = list(part.shape[leading:]), list(part.stride()[leading:]), 1
    while shape and (strides[-1] == run or shape[-1] == 1):
        run *= shape.pop()
        strides.pop()
    starts = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        starts = np.add.outer(starts, np.arange(length) * stride).ravel()
    return part.data_ptr() + starts * part.element_size(), run * part.element_size()


@functools.lru_cache(maxsize=64)
def _uploaded(table: bytes, device: torch.device) -> Tensor:
    """It outlives its session: a kernel that is still queued must not take other data for its addresses."""
    return torch.from_numpy(np.frombuffer(table, np.int64).copy()).to(device)


def pointers(kv: Tensor | LayeredKV) -> Pointers | None:
    """None for a layout or type that only torch can read."""
    flat, paged = (kv.parts, kv.paged) if isinstance(kv, LayeredKV) else ([kv], [])
    page = paged[0].shape[1] if paged else 1
    if any(part.device != kv.device for part in (*flat, *paged)) or any(part.shape[1] != page for part in paged):
        return None
    found = []
    for part, leading in [(part, 1) for part in flat] + [(part, 2) for part in paged]:
        starts, length = _runs(part, leading)
        stride = part.stride(leading - 1) * part.element_size()
        page_stride = part.stride(0) * part.element_size() if leading == 2 else stride * page
        found.append(np.stack(np.broadcast_arrays(starts, page_stride, stride, 0, length), 1))
    runs = np.concatenate(found)
    runs[:, AT] = runs[:, BYTES].cumsum() - runs[:, BYTES]
    unit = math.gcd(4, int(np.bitwise_or.reduce(runs, None)))
    if (nan_test := _nan_test(kv.dtype, unit)) is None:
        return None

    size = PIECE_UNITS * unit
    size *= -(-int(runs[:, BYTES].sum()) // (size * _MAX_PIECES))
    counts = -(-runs[:, BYTES] // size)
    pieces = runs.repeat(counts, 0)
    skipped = (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts)) * size
    pieces[:, [ADDRESS, AT]] += skipped[:, None]
    pieces[:, BYTES] = np.minimum(pieces[:, BYTES] - skipped, size)
    table = np.concatenate([[kv.shape[0], page, len(pieces), *nan_test], pieces.ravel()])
    return Pointers(_uploaded(table.tobytes(), kv.device), len(pieces), unit)
