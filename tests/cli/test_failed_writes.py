"""With no room to write, a command says so with status 2, and leaves every file as it was."""

import os
import resource
import stat
import subprocess
import threading

import pytest

from kvforensics.errors import BadInput
from kvforensics.store import atomic_files
from tests.scenes import incident
from tests.support import CLI, cli, imported

pytestmark = pytest.mark.slow


def limited(room):
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "room"),
    [
        ("report capture -o old.html", 1000),
        ("report capture -o old.html --redact", 1000),
        ("report capture -o old.md", 30_000),  # the text fits, and a figure does not
        ("analyze capture --junit old.xml", 100),
        ("export capture -o copy --since 2020-01-01", 1000),
        ("export capture -o copy --redact", 1000),
        ("export capture -o copy --redact", 3000),
        ("export capture -o copy --redact --since 2020-01-01", 1000),
        ("lab capture --no-start", 2000),
        ("demo --recorded", 1000),
    ],
)
def test_a_command_with_no_room_changes_nothing(tmp_path, command, room):
    imported(tmp_path, incident())
    for name in ("old.html", "old.md", "old.xml"):
        (tmp_path / name).write_text("what was there")
    before = files(tmp_path)
    result = cli(*command.split(), cwd=tmp_path, **limited(room))
    assert result.returncode == 2, result.stderr
    assert "File too large; make room" in result.stderr
    assert "Traceback" not in result.stderr
    assert files(tmp_path) == before


def test_output_that_is_redirected_to_a_full_disk_is_no_verdict(tmp_path):
    imported(tmp_path, incident())
    with (tmp_path / "out.json").open("w") as output:
        command = [*CLI, "analyze", tmp_path / "capture", "--json"]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, preexec_fn=limited(100)["preexec_fn"])
    assert result.returncode == 2
    assert result.stderr.startswith(b"kvforensics: cannot write the output: File too large")


def test_one_file_that_cannot_be_written_keeps_all_from_being_replaced(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").mkdir()
    with pytest.raises(BadInput, match="b: Is a directory; choose another place"):
        atomic_files.write({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert files(tmp_path) == {tmp_path / "a": b"old"}


def test_a_link_and_a_pipe_stay_what_they_are_and_a_file_becomes_private(tmp_path):
    link = tmp_path / "link"
    target = tmp_path / "target"
    pipe = tmp_path / "pipe"
    target.touch(0o644)
    link.symlink_to(target)
    os.mkfifo(pipe)
    heard = []
    listener = threading.Thread(target=lambda: heard.append(pipe.read_bytes()), daemon=True)
    listener.start()
    atomic_files.write({link: b"one", pipe: b"two"})
    listener.join(30)
    assert (link.is_symlink(), target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (True, b"one", 0o600)
    assert (pipe.is_fifo(), heard) == (True, [b"two"])
