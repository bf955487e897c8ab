"""HDF5's shuffle, gzip and Fletcher-32 filters, applied here so that gzip can be ISA-L's, which is far faster."""

import zlib
from collections.abc import Callable

import h5py
import numpy as np

from kvforensics.events.runs import Array

try:
    from isal import isal_zlib

    _compress: Callable[[bytes, int], bytes] = isal_zlib.compress
except ImportError:  # it is built for x86 and ARM only
    _compress = zlib.compress

_MIN_CHUNK_BYTES = 1 << 16  # in a smaller chunk, ISA-L's code tables take more room than zlib's
_FLETCHER_MODULUS = 0xFFFF


def write(dataset: h5py.Dataset, start: int, values: Array) -> None:
    """`start` is that of a chunk, and `values` end with a chunk or with the dataset."""
    [rows] = dataset.chunks
    item_bytes = dataset.dtype.itemsize
    if not dataset.compression or rows * item_bytes < _MIN_CHUNK_BYTES:
        dataset[start : start + len(values)] = values
        return
    level = dataset.compression_opts
    item_rows = values.astype(dataset.dtype, copy=False).view(np.uint8).reshape(-1, item_bytes)
    shuffled = np.empty((item_bytes, rows), np.uint8)
    for offset in range(0, len(values), rows):
        items = item_rows[offset : offset + rows]
        shuffled[:, : len(items)] = items.T
        shuffled[:, len(items) :] = 0
        packed = _compress(shuffled.tobytes(), level)
        dataset.id.write_direct_chunk((start + offset,), packed + _fletcher32(packed))


def _fletcher32(data: bytes) -> bytes:
    """As HDF5 has it: over big-endian words, and with 0xFFFF for a sum that is a multiple of that."""
    running = np.frombuffer(data + bytes(len(data) % 2), ">u2").cumsum(dtype=np.uint64)
    low = (int(running[-1]) - 1) % _FLETCHER_MODULUS + 1
    high = (int(running.sum()) - 1) % _FLETCHER_MODULUS + 1
    return (high << 16 | low).to_bytes(4, "little")
