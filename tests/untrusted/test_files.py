"""Files that are not what they say, each made on purpose."""

import os
import shutil
import zlib

import h5py
import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.loading import limits
from kvforensics.cli.main import main
from kvforensics.store import manifest
from tests.scenes import A_HAS_LEFT, arrive, end, incident, on, pool, prefill, read, write
from tests.support import ROOT, found, imported

SEGMENT = "capture/segment-000001.h5"


def replacing(name, make):
    def edit(file):
        del file[name]
        make(file, name)

    return edit


def zero_a_kind(file):
    row = file["events"][3]
    row["kind"] = 0
    file["events"][3] = row


def virtual(file, name):
    layout = h5py.VirtualLayout((4,), "u1")
    layout[:] = h5py.VirtualSource("other.h5", "secret", (4,))
    file.create_virtual_dataset(name, layout)


def bomb(file, name):
    dataset = file.create_dataset(name, (4096,), "u1", chunks=(4096,), compression="gzip")
    dataset.id.write_direct_chunk((0,), zlib.compress(bytes(4 << 20)))


def created(name, *arguments, **options):
    return replacing(name, lambda file, name: file.create_dataset(name, *arguments, **options))


EDITS = [
    ("not a capture", lambda file: file.attrs.__delitem__("format")),
    ("format version 99 .* upgrade", lambda file: file.attrs.__setitem__("version", 99)),
    ("fewer events than were committed", lambda file: file["events"].resize((3,))),
    ("points outside its data", lambda file: file["digests"].resize((3,))),
    ("no known kind", zero_a_kind),
    ("ends before it starts", lambda file: file["runs"].__setitem__(1, -1)),
    ("a link", replacing("info", lambda file, name: file.__setitem__(name, h5py.ExternalLink("other.h5", "/")))),
    ("a link", replacing("info", lambda file, name: file.__setitem__(name, h5py.SoftLink("/info")))),
    ("external storage", created("blob", (4,), "u1", external="x")),
    ("external storage", replacing("blob", virtual)),
    ("unknown filter", created("blob", (4,), "u1", compression="lzf")),
    ("unknown filter", created("blob", (4,), "u1", compression=32015, allow_unknown_filter=True)),
    ("more data than the file", created("blob", (2**40,), "u1")),
    ("wrong type", created("numbers", (4,), h5py.string_dtype())),
    ("wrong type", replacing("runs", lambda file, name: file.create_group(name))),
    ("part of it is missing", created("info", (4096,), "u1", compression="gzip")),
    ("not of the size that it declares", replacing("info", bomb)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("message", "edit"), EDITS)
def test_a_file_that_is_not_what_it_says_is_refused(tmp_path, message, edit):
    imported(tmp_path, incident())
    with h5py.File(tmp_path / SEGMENT, "r+", libver="latest") as file:
        edit(file)
    with pytest.raises(kvforensics.BadInput, match=message):
        kvforensics.open(tmp_path / "capture")


@pytest.mark.parametrize(
    "make",
    [
        os.mkfifo,
        lambda path: path.symlink_to("/dev/zero"),
        lambda path: path.touch(),
        lambda path: path.symlink_to(path),
    ],
    ids=["pipe", "device", "empty", "loop"],
)
def test_what_is_no_file_is_refused_at_once(tmp_path, make, capsys):
    make(tmp_path / "segment-000001.h5")
    assert main(["analyze", str(tmp_path)]) == main(["analyze", str(tmp_path / "segment-000001.h5")]) == 2
    assert str(tmp_path) in capsys.readouterr().err


def test_a_link_to_another_file_shows_none_of_its_bytes(tmp_path, capsys):
    (tmp_path / "private").write_text("the analyst's own secret\n")
    for name in (manifest.NAME, "segment-000002.h5"):
        shutil.copytree(ROOT / "captures/demo-clean", folder := tmp_path / f"with-{name}")
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(tmp_path / "private")
        assert main(["analyze", str(folder)]) == 3
        assert main(["verify", str(folder)]) != 0
    assert "secret" not in "".join(capsys.readouterr())


def test_a_link_to_another_capture_is_followed_only_when_it_is_named(tmp_path):
    shutil.copytree(ROOT / "captures/demo-clean", tmp_path / "theirs")
    (link := tmp_path / "theirs/segment-000002.h5").symlink_to(ROOT / "captures/demo-leak/segment-000001.h5")
    capture = kvforensics.open(tmp_path / "theirs")
    assert (capture.verdict, kvforensics.open(link).verdict) == ("inconclusive", "leak")
    assert "is a link" in capture.gaps.why.item()


def test_a_manifest_that_is_a_pipe_is_not_waited_for(tmp_path):
    imported(tmp_path, A_HAS_LEFT)
    (tmp_path / "capture" / manifest.NAME).unlink()
    os.mkfifo(tmp_path / "capture" / manifest.NAME)
    assert main(["verify", str(tmp_path / "capture")]) != 0


def long_and_clean(requests):
    events = []
    for number in range(requests):
        events += prefill(f"r{number}", range(number, number + 64), 64, pool="other")
        events += [on("release", f"r{number}", 64, 128, "other"), end(f"r{number}")]
    return [pool("other", slots=128), *events]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "verdict"), [(incident(), "leak"), ([], "inconclusive")])
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_what_is_sound_in_a_damaged_capture_is_analysed(tmp_path, start, verdict, harm):
    whole = imported(tmp_path, [*start, *long_and_clean(1500)])
    data = bytearray((tmp_path / SEGMENT).read_bytes())
    if harm == "cut":
        del data[len(data) * 2 // 3 :]
    else:
        data[len(data) * 2 // 3] ^= 4
    (tmp_path / SEGMENT).write_bytes(data)
    capture = kvforensics.open(tmp_path / "capture")
    assert (capture.verdict, found(capture)) == (verdict, found(whole))
    assert 500 < len(capture.requests) < 1200
    assert capture.gaps.why.str.contains(r"segment-000001.h5 is damaged .* Its first [\d,]+ events were checked").any()
    assert len(capture.lineage("r3"))


def test_an_edit_with_right_checksums_is_found_by_the_manifest(tmp_path):
    assert imported(tmp_path, A_HAS_LEFT).verdict == "clean"
    with h5py.File(tmp_path / SEGMENT, "r+") as file:
        file["digests"][:] = file["digests"][:] + np.uint64(1)
    capture = kvforensics.open(tmp_path / "capture")
    assert capture.verdict == "inconclusive"
    assert "is not as its manifest has it" in capture.gaps.why.item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([pool(slots=2**28, warm=True)], "all of a pool of more than 33,554,432 slots"),
        ([pool(slots=2**28), arrive("a", [1]), on("alloc", "a", 0, 2**27)], "more than 4,194,304 slots"),
        ([pool(), arrive("a", [1]), read("a", 0, 1, at=2**26 - 1)], "past 4,194,304 positions"),
    ],
)
def test_a_few_bytes_that_ask_for_gigabytes_are_refused(tmp_path, events, message):
    with pytest.raises(kvforensics.BadInput, match=f"{message}.*set KVFORENSICS_LIMITS=off"):
        imported(tmp_path, events)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "message"), [("SECONDS", "s to check"), ("MEMORY", "MiB to check")])
def test_a_file_that_costs_too_much_for_its_size_is_given_up_unless_trusted(tmp_path, monkeypatch, limit, message):
    events = [pool(slots=2**22), arrive("a", [1]), *[write("a", 0, 2**22)] * 3, read("a", 0, 1)]
    monkeypatch.setattr(limits, limit, 0)
    monkeypatch.setattr(limits, "SECONDS_A_MEGABYTE", 0)
    with pytest.raises(kvforensics.BadInput, match=message):
        imported(tmp_path, events)
    monkeypatch.setenv("KVFORENSICS_LIMITS", "off")
    assert kvforensics.open(tmp_path / "capture").verdict == "clean"
