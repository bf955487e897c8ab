"""Looking at a dataset's chunks before HDF5 does, which takes a missing one for zeros and inflates without bound."""

import zlib

import h5py

_CHECKSUM_BYTES = 4


def vet(dataset: h5py.Dataset, start: int, stop: int, file_bytes: int, vetted: set[tuple[str, int]]) -> None:
    """Raises ValueError unless each chunk with these rows is in the file, and unpacks to its declared size."""
    if not (dataset.compression or dataset.fletcher32 or dataset.shuffle):  # as in a file that is being written
        return
    [rows], name = dataset.chunks, dataset.name
    unvetted = [first for first in range(start - start % rows, stop, rows) if (name, first) not in vetted]
    for first in unvetted:
        chunk, size = dataset.id.get_chunk_info_by_coord((first,)), rows * dataset.dtype.itemsize
        if chunk.byte_offset is None or chunk.byte_offset + chunk.size > file_bytes or chunk.filter_mask:
            raise ValueError("part of it is missing")
        if dataset.compression:
            unpacked = (
                _inflated_size(dataset.id.read_direct_chunk((first,))[1], size) if chunk.size < 2 * size + 64 else 0
            )
        else:
            unpacked = chunk.size - _CHECKSUM_BYTES * dataset.fletcher32
        if unpacked != size:
            raise ValueError("part of it is not of the size that it declares, or fails its checksum")
        vetted.add((name, first))


def _inflated_size(packed: bytes, most: int) -> int:
    try:
        return len(zlib.decompressobj().decompress(packed, most + 1))
    except zlib.error:
        return 0
