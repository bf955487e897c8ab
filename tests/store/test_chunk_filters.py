"""HDF5 reads the chunks that we filter ourselves, and their checksums hold."""

import zlib

import h5py
import numpy as np
import pytest

from kvforensics.store import chunk_filters
from kvforensics.store.layout import ROW

FILTERS = {"compression": "gzip", "compression_opts": 2, "shuffle": True, "fletcher32": True}


@pytest.mark.parametrize("dtype", [np.dtype("u1"), np.dtype("<i8"), ROW])
@pytest.mark.parametrize("compress", [chunk_filters._compress, zlib.compress])
def test_hdf5_reads_back_what_was_written(tmp_path, monkeypatch, dtype, compress):
    monkeypatch.setattr(chunk_filters, "_compress", compress)
    rows = 70_000 // dtype.itemsize
    length = 5 * rows + 3
    values = np.random.default_rng(0).integers(0, 7, length * dtype.itemsize, np.uint8).view(dtype)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        dataset = file.create_dataset("values", (length,), dtype, chunks=(rows,), **FILTERS)
        chunk_filters.write(dataset, 0, values[: 2 * rows])
        chunk_filters.write(dataset, 2 * rows, values[2 * rows :])
    with h5py.File(tmp_path / "file.h5") as file:
        assert file["values"][:].tobytes() == values.tobytes()


@pytest.mark.parametrize("data", [b"x", b"\xff\xff", b"\xff" * 1001, b"\x00\x01\xff\xfd", b"x\x9c" * 40_000], ids=len)
def test_the_checksum_is_hdf5s_own(tmp_path, data):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        dataset = file.create_dataset("bytes", data=np.frombuffer(data, "u1"), chunks=(len(data),), fletcher32=True)
        file.flush()
        assert dataset.id.read_direct_chunk((0,))[1] == data + chunk_filters._fletcher32(data)
