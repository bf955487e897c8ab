"""`import` and `Recorder` on a disk with no room: they say why, and leave nothing behind."""

import errno
import resource
import sys

import pytest

import kvforensics
from kvforensics.collector.importing import import_events
from kvforensics.errors import BadInput
from tests.scenes import crowd, incident
from tests.support import cli, run, write_events


def limited(size):
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
    }


@pytest.mark.slow
@pytest.mark.parametrize("size", [1000, 100_000, 500_000], ids=["the header", "the first events", "later ones"])
def test_import_says_why_and_can_be_tried_again(tmp_path, size):
    events = write_events(tmp_path / "events.jsonl", crowd(3000))
    folder = tmp_path / "new" / "capture"
    done = cli("import", events, "-o", folder, **limited(size))
    assert done.returncode == 2
    assert done.stderr == f"kvforensics: cannot write {folder}: File too large; make room, or choose another folder\n"
    assert list(tmp_path.iterdir()) == [events]
    assert import_events(events, folder) == len(crowd(3000))


def test_a_manifest_that_does_not_fit_leaves_no_segment_and_keeps_the_users_files(tmp_path, monkeypatch):
    def full(folder):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr("kvforensics.store.manifest.write", full)
    events = write_events(tmp_path / "events.jsonl", incident())
    with pytest.raises(BadInput, match="No space left on device"):
        import_events(events, tmp_path)
    assert list(tmp_path.iterdir()) == [events]


RECORDING = """
import sys, kvforensics
from kvforensics.errors import BadInput
try:
    kvforensics.Recorder(sys.argv[1])
except BadInput as error:
    print(error)
"""


@pytest.mark.slow
def test_a_recorder_says_why_and_can_be_tried_again(tmp_path):
    folder = tmp_path / "capture"
    done = run(sys.executable, "-c", RECORDING, folder, **limited(1000))
    assert (done.stdout, done.stderr) == (
        f"cannot write {folder}: File too large; make room, or choose another folder\n",
        "",
    )
    assert not folder.exists()
    with kvforensics.Recorder(folder) as recorder:
        for event in incident():
            recorder.event(**event)
    assert kvforensics.open(folder).verdict == "leak"
