"""What `export` says of the window that it copied."""

from pathlib import Path

import kvforensics
from kvforensics.cli.main import main

FORMATS = Path(__file__).parent / "formats"


def test_a_window_with_only_kept_findings_has_no_gap_and_clears_nobody(tmp_path, capsys):
    source = tmp_path / "source"
    source.mkdir()
    (source / "kept-000001.findings").write_bytes((FORMATS / "version-5.findings").read_bytes())
    assert main(["export", str(source), "-o", str(tmp_path / "copy"), "--since", "2020-01-01"]) == 0
    printed = capsys.readouterr().out
    assert "only their findings" in printed
    assert "gap in the copy" not in printed
    copy = kvforensics.open(tmp_path / "copy")
    assert copy.verdict == "leak"
    assert "ruled out" not in set(copy.tenants.status)
