"""Tells the fingerprint kernel where a slot's bytes are: a header, then one row for each contiguous chunk of them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.layered import LayeredKV

# The header. The NAN_ words are the constants of `_nan_test`.
NUM_INDICES, PAGE_SIZE, NUM_CHUNKS, NAN_FLIP, NAN_MAGNITUDE, NAN_CARRY, NAN_SIGNS, NAN_ANY_SIGN, HEADER_WORDS = range(9)
# A chunk's row. ADDRESS is that of slot 0, and BYTE_OFFSET is the chunk's place among the slot's bytes.
# With TOKENS_PER_ROW above 1, only the last of so many slots has the chunk, and TOKEN_STRIDE is between those.
ADDRESS, PAGE_STRIDE, TOKEN_STRIDE, BYTE_OFFSET, NUM_BYTES, TOKENS_PER_ROW, CHUNK_WORDS = range(7)

LOADS_PER_BLOCK = 64  # the kernel reads a chunk in blocks of this many loads
PERIOD_BITS = 20  # the hash weights repeat every 2**PERIOD_BITS words
_MAX_CHUNKS = 1 << 14  # plus one for each contiguous range, so the table is small whatever a slot's size

# The smallest bit pattern, without its sign, that is a NaN.
_FIRST_NAN = {"float32": 0x7F800001, "bfloat16": 0x7F81, "float16": 0x7C01, "float8_e5m2": 0x7D, "float8_e4m3fn": 0x7F}


class PointerTable(NamedTuple):
    table: Tensor
    num_chunks: int
    load_bytes: int  # 1, 2 or 4: every chunk is aligned to this


def _nan_test(dtype: torch.dtype, load_bytes: int) -> list[int] | None:
    """Constants that test all elements of a load at once: adding NAN_CARRY to a NaN's magnitude sets its sign bit."""
    name = str(dtype).removeprefix("torch.")
    sign = 1 << 8 * dtype.itemsize - 1
    if not dtype.is_floating_point:
        return [0] * 5
    if name in _FIRST_NAN and dtype.itemsize <= load_bytes:
        constants = 0, sign - 1, sign - _FIRST_NAN[name], sign, sign
    elif name.endswith("fnuz"):  # the only NaN is the pattern of -0
        constants = sign - 1, sign - 1, 1, sign, 0
    else:
        return None
    shifts = range(0, 8 * load_bytes, 8 * dtype.itemsize)
    return [sum(constant << shift for shift in shifts) for constant in constants]


def _contiguous_ranges(part: Tensor, index_dims: int, page_size: int) -> Array:
    """A row for each contiguous range of a slot's bytes, in element order. A paged part has two `index_dims`."""
    shape = list(part.shape[index_dims:])
    strides = list(part.stride()[index_dims:])
    length = 1
    while shape and (strides[-1] == length or shape[-1] == 1):
        length *= shape.pop()
        strides.pop()
    starts = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()

    itemsize = part.element_size()
    addresses = part.data_ptr() + starts * itemsize
    token_stride = part.stride(index_dims - 1) * itemsize
    page_stride = part.stride(0) * itemsize if index_dims == 2 else token_stride * page_size
    tokens_per_row = page_size // part.shape[1] if index_dims == 2 else 1
    return np.stack(np.broadcast_arrays(addresses, page_stride, token_stride, 0, length * itemsize, tokens_per_row), 1)


def _split_into_chunks(ranges: Array, load_bytes: int) -> Array:
    block_bytes = LOADS_PER_BLOCK * load_bytes
    chunk_bytes = block_bytes * -(-int(ranges[:, NUM_BYTES].sum()) // (block_bytes * _MAX_CHUNKS))
    counts = -(-ranges[:, NUM_BYTES] // chunk_bytes)
    chunks = ranges.repeat(counts, 0)
    offsets = (np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts)) * chunk_bytes
    chunks[:, [ADDRESS, BYTE_OFFSET]] += offsets[:, None]
    chunks[:, NUM_BYTES] = np.minimum(chunks[:, NUM_BYTES] - offsets, chunk_bytes)
    return chunks


@functools.lru_cache(maxsize=64)
def _upload(table: bytes, device: torch.device) -> Tensor:
    """Cached so that it outlives its recording: a kernel still queued must not take reused memory for addresses."""
    return torch.from_numpy(np.frombuffer(table, np.int64).copy()).to(device)


def build_pointer_table(kv: Tensor | LayeredKV) -> PointerTable | None:
    """None for a layout or dtype that the kernel cannot read, and torch must."""
    flat, paged = (kv.parts, kv.paged) if isinstance(kv, LayeredKV) else ([kv], [])
    page_size = kv.page_size if isinstance(kv, LayeredKV) else 1
    if any(part.device != kv.device for part in (*flat, *paged)):
        return None
    flat_ranges = [_contiguous_ranges(part, 1, page_size) for part in flat]
    paged_ranges = [_contiguous_ranges(part, 2, page_size) for part in paged]
    ranges = np.concatenate(flat_ranges + paged_ranges)
    ranges[:, BYTE_OFFSET] = ranges[:, NUM_BYTES].cumsum() - ranges[:, NUM_BYTES]
    load_bytes = math.gcd(4, int(np.bitwise_or.reduce(ranges[:, :TOKENS_PER_ROW], None)))
    nan_test = _nan_test(kv.dtype, load_bytes)
    if nan_test is None:
        return None
    chunks = _split_into_chunks(ranges, load_bytes)
    table = np.concatenate([[kv.shape[0], page_size, len(chunks), *nan_test], chunks.ravel()])
    return PointerTable(_upload(table.tobytes(), kv.device), len(chunks), load_bytes)
