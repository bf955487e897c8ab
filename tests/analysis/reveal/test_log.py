"""No text without a line in the case folder's log, and no text in that line."""

import errno
import json
import os
import pwd
from datetime import datetime, timedelta, timezone

import pytest

import kvforensics
from kvforensics import BadInput
from tests.analysis.reveal.rig import captured, leak, save_tokenizer


@pytest.fixture
def into(tmp_path):
    capture = captured(tmp_path / "capture", leak(), tokens=True)
    model = save_tokenizer(tmp_path / "model")
    return lambda case: capture.reveal("F1", model, case)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def test_each_reveal_adds_one_private_line(tmp_path, into, monkeypatch):
    monkeypatch.setenv("LOGNAME", "somebody-else")
    evidence = contents(tmp_path / "capture")
    log = tmp_path / "new/case/reveals.jsonl"
    into(log.parent)
    into(str(log.parent))
    first, second = map(json.loads, log.read_text().splitlines())
    for entry in first, second:
        assert abs(datetime.now(timezone.utc) - datetime.fromisoformat(entry.pop("time"))) < timedelta(minutes=1)
        assert entry == {
            "user": pwd.getpwuid(os.getuid()).pw_name,
            "captures": [str(tmp_path / "capture")],
            "finding": "F1",
            "reader": {"request": "b", "tenant": "beta"},
            "writer": {"request": "a", "tenant": "acme"},
            "model": str(tmp_path / "model"),
            "tokens": 12,
        }
    assert (log.parent.stat().st_mode & 0o777, log.stat().st_mode & 0o777) == (0o700, 0o600)
    assert contents(tmp_path / "capture") == evidence


def test_a_log_that_was_torn_and_left_open_is_mended(tmp_path, into):
    log = tmp_path / "reveals.jsonl"
    log.write_text('{"time": "20')
    log.chmod(0o644)
    into(tmp_path)
    torn, whole = log.read_text().splitlines()
    assert (torn, json.loads(whole)["finding"], log.stat().st_mode & 0o777) == ('{"time": "20', "F1", 0o600)


def test_nothing_is_revealed_if_the_log_cannot_be_written(tmp_path, into, monkeypatch):
    (tmp_path / "file").touch()
    for name, link in {"soft": os.symlink, "hard": os.link}.items():
        (tmp_path / name).mkdir()
        link(tmp_path / "file", tmp_path / name / "reveals.jsonl")
    for case in "file", "soft", "hard":
        with pytest.raises(BadInput, match="nothing is revealed"):
            into(tmp_path / case)
    assert not (tmp_path / "file").read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BadInput, match="No space left"):
        into(tmp_path / "case")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["capture", "capture/case", "link/case", "other/case"])
def test_no_capture_folder_is_written_to(tmp_path, into, case):
    captured(tmp_path / "other", leak())
    (tmp_path / "link").symlink_to(tmp_path / "capture")
    before = set(tmp_path.rglob("*"))
    one_file = kvforensics.open(tmp_path / "capture/segment-000001.h5")
    with pytest.raises(BadInput, match="never written to"):
        into(tmp_path / case)
    with pytest.raises(BadInput, match="never written to"):
        one_file.reveal("F1", tmp_path / "model", tmp_path / case)
    assert set(tmp_path.rglob("*")) == before
