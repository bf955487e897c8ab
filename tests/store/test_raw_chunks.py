"""Chunks that are read past HDF5's filters are still verified."""

import h5py
import numpy as np
import pytest

from kvforensics.store import raw_chunks

pytestmark = pytest.mark.slow
VALUES = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)
VALUES[300:600] = 2**64 - 1


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("digests", data=VALUES, chunks=(150,), fletcher32=True)
    return tmp_path / "a.h5"


@pytest.mark.parametrize(("start", "stop"), [(0, 1000), (149, 151), (150, 300), (999, 1000)])
def test_sound_chunks_need_no_second_read(path, monkeypatch, start, stop):
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    with h5py.File(path) as file:
        assert raw_chunks.read(file["digests"], start, stop).tolist() == VALUES[start:stop].tolist()


def test_a_flipped_bit_is_noticed(path):
    data = bytearray(path.read_bytes())
    data[data.index(VALUES[200].tobytes())] ^= 1
    path.write_bytes(data)
    with h5py.File(path) as file, pytest.raises(OSError, match="read"):
        raw_chunks.read(file["digests"], 0, 1000)
