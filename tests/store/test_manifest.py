import json
import re
import shutil
import subprocess
import sys

import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.store import manifest
from tests.scenes import incident
from tests.support import cli, imported

SEGMENT = "segment-000001.h5"


@pytest.fixture
def folder(tmp_path):
    imported(tmp_path, incident())
    return tmp_path / "capture"


def verify(capsys, folder, *options):
    status = main(["verify", str(folder), "--json", *options])
    result = json.loads(capsys.readouterr().out)
    return status, {how: result[how] for how in ("changed", "removed", "added") if result[how]}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_what_was_changed_removed_or_added_is_named(folder, capsys):
    (folder / "notes.md").write_text("not evidence")
    assert verify(capsys, folder) == (0, {})
    flip_a_bit(folder / SEGMENT)
    assert verify(capsys, folder) == (1, {"changed": [SEGMENT]})
    (folder / SEGMENT).rename(folder / "other\x1b[2J.h5")
    assert verify(capsys, folder) == (1, {"removed": [SEGMENT], "added": ["other\x1b[2J.h5"]})
    assert main(["verify", str(folder)]) == 1
    assert "added: other\\x1b[2J.h5\n    not evidence, and never analysed: notes.md" in capsys.readouterr().out


def test_a_manifest_that_was_made_anew_or_removed_shows_only_against_its_digest(folder, capsys):
    noted = manifest.digest(folder / manifest.NAME)
    assert verify(capsys, folder, "--digest", noted.upper()) == (0, {})
    flip_a_bit(folder / SEGMENT)
    (folder / manifest.NAME).unlink()
    assert verify(capsys, folder) == (3, {})
    assert verify(capsys, folder, "--digest", noted) == (1, {"removed": [manifest.NAME]})
    subprocess.run(f"sha256sum *.h5 > {manifest.NAME}", shell=True, cwd=folder, check=True)
    assert verify(capsys, folder) == (0, {})
    assert verify(capsys, folder, "--digest", noted) == (1, {"changed": [manifest.NAME]})


@pytest.mark.parametrize(("text", "cause"), [("", "it is empty"), ("0" * 64 + "  ../outside.h5\n", "line 1 is not")])
def test_a_damaged_manifest_is_bad_input(folder, capsys, text, cause):
    (folder / manifest.NAME).write_text(text)
    assert main(["verify", str(folder)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_capture_prints_the_digest_of_a_manifest_that_sha256sum_accepts(tmp_path, capsys):
    process = cli("capture", "-o", tmp_path / "run", "--", sys.executable, "-c", "")
    [noted] = re.findall("[0-9a-f]{64}", process.stderr)
    assert verify(capsys, tmp_path / "run", "--digest", noted) == (0, {})
    assert subprocess.run(["sha256sum", "--check", "--status", manifest.NAME], cwd=tmp_path / "run").returncode == 0
    assert (tmp_path / "run" / manifest.NAME).stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_analysis_leaves_the_evidence_as_it_was(folder, tmp_path):
    before = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}
    capture = kvforensics.open(folder)
    assert (capture.explain("b").outcomes, len(capture.lineage("b")) > 0) == (["read-another"], True)
    assert main(["report", str(folder), "-o", str(tmp_path / "report.html")]) == 0
    (tmp_path / "link.md").symlink_to(folder / SEGMENT)
    with pytest.raises(kvforensics.BadInput, match="part of the capture"):
        kvforensics.export_tenant(capture, "acme", tmp_path / "link.md")
    assert {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("unshare"), reason="needs a mount namespace")
def test_a_copy_on_a_read_only_mount_is_analysed_and_verified(folder):
    """Permissions would not bind root."""
    script = 'mount --bind -o ro "$1" "$1" && ! touch "$1/new"'
    script += ' && "$0" -m kvforensics verify "$1" && "$0" -m kvforensics analyze "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, folder]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, re.findall("^[A-Z]{4,}", process.stdout, re.M)) == (1, ["INTACT", "LEAK"]), (
        process.stderr
    )
