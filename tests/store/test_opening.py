"""What else lies in a capture's folder, or has its files open, does not change the answer."""

import bz2
import gzip
import lzma
import random
import shutil
import sys
from pathlib import Path

import h5py
import pytest

import kvforensics
from kvforensics.events.model import Kind
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter
from tests.collector.flight import ROTATE, Flight, roomy, traffic
from tests.support import started

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        ".ljust(4096, b"\0")
HOLDER = "import h5py, sys, time; file = h5py.File(sys.argv[1]); print('open', flush=True); time.sleep(60)"


@pytest.fixture
def files(tmp_path):
    return Flight(tmp_path / "capture").feed([roomy(), *traffic(0, 2), ROTATE, *traffic(2, 4)]).close()


def answer(folder):
    return kvforensics.open(folder).to_dict(), kvforensics.verify(folder)["state"]


def test_the_files_that_macos_adds_are_not_segments(files):
    folder = files[0].parent
    before = answer(folder)
    for name in ("._segment-000001.h5", "._segment-000001.findings", "._MANIFEST.sha256"):
        (folder / name).write_bytes(APPLE_DOUBLE)
    assert answer(folder) == before
    assert (before[0]["verdict"], before[1]) == ("clean", "intact")
    Flight(folder).feed([roomy()]).close()
    assert "._" not in (folder / "MANIFEST.sha256").read_text()
    with pytest.raises(kvforensics.BadInput, match="macOS"):
        kvforensics.open(folder / "._segment-000001.h5")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mode": "r", "locking": False}, {"mode": "r", "swmr": True}], ids=str)
def test_a_segment_may_be_open_in_h5py(files, options):
    before = answer(files[0].parent)
    with h5py.File(files[0], **options) as file:
        assert answer(files[0].parent) == before
        assert file["committed"][1] == 1


def test_a_segment_may_be_open_in_another_process(files):
    before = answer(files[0].parent)
    with started(sys.executable, "-c", HOLDER, files[0]) as holder:
        assert holder.stdout.readline()
        assert answer(files[0].parent) == before
        holder.kill()


def test_a_segment_that_was_not_closed_may_be_open_in_h5py(tmp_path):
    flight = Flight(tmp_path / "running").feed([roomy(), *traffic(0, 2)])
    flight.pipeline.commit()
    copy = shutil.copytree(flight.folder, tmp_path / "copy")
    before = answer(copy)
    with h5py.File(copy / "segment-000001.h5", swmr=True):
        assert answer(copy) == before


def test_a_segment_that_is_open_for_writing_is_not_called_damaged(files):
    with h5py.File(files[0], "r+"), pytest.raises(kvforensics.BadInput, match="open for writing"):
        kvforensics.open(files[0])


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "bztar", "xztar", gzip, bz2, lzma], ids=str)
def test_a_packed_capture_gets_the_advice_to_unpack_it(files, tmp_path, packing):
    if isinstance(packing, str):
        packed = shutil.make_archive(tmp_path / "packed", packing, files[0].parent)
    else:
        packed = tmp_path / "segment.h5"
        packed.write_bytes(packing.compress(files[0].read_bytes()))
    with pytest.raises(kvforensics.BadInput, match="; unpack it"):
        kvforensics.open(packed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_findings_file_that_says_anything_is_refused_or_read(tmp_path, seed):
    chance = random.Random(seed)
    outcomes = set()
    for trial in range(25):
        events = list(Segment(Path(__file__).parent / "formats" / "version-5.findings").events())
        event = chance.choice([each for each in events if each.kind >= Kind.PAST])
        value = chance.choice([0, 1, 2, 3, 7, 1 << 27])
        if (how := chance.choice(["scalar", "numbers", "info"])) == "numbers" and len(event.numbers):
            event.numbers = event.numbers.copy()
            event.numbers[chance.randrange(len(event.numbers))] = chance.choice([value, -value])
        elif how == "info" and event.info:
            event.info[chance.choice(list(event.info))] = chance.choice([None, value, "x", [], [value], ["x"]])
        else:
            setattr(event, chance.choice(["request", "pool", "at", "stop", "ref"]), value)
        writer = SegmentWriter(tmp_path / f"{trial}.findings")
        for each in events:
            writer.append(each)
        writer.close()
        try:
            capture = kvforensics.open(writer.path, trace=False)
            assert capture.verdict != "clean"
            assert "ruled out" not in set(capture.tenants.status)
            assert capture.verdict.upper() in repr(capture)
            outcomes.add("read")
        except kvforensics.BadInput:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
