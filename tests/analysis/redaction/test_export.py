import shutil

import numpy as np
import pytest

import kvforensics
from kvforensics import export_redacted
from kvforensics.analysis.redaction.allowed import FIELDS
from kvforensics.cli.main import main
from kvforensics.events.model import FIRST_DIGEST, Event, Kind
from tests.analysis.redaction.rig import all_bytes, events_of, recorded, shape, shapes
from tests.analysis.reveal.rig import captured, leak, look
from tests.check.histories import History
from tests.collector.flight import Flight, roomy, traffic
from tests.scenes import A_HAS_LEFT, A, B, arrive, crowd, end, incident, pool, prefill, read
from tests.support import KEPT, ROOT, imported, kept


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT)
def test_a_kept_captures_copy_has_its_findings_and_none_of_its_names_or_digests(tmp_path, name):
    original = kept(name)
    whole = export_redacted(original, tmp_path / "whole", minimal=False)
    assert (shapes(kvforensics.open(whole)), kvforensics.open(whole).verdict) == (shapes(original), original.verdict)
    small = export_redacted(original, tmp_path / "small")
    assert shapes(kvforensics.open(small))[:1] == shapes(original)[:1]
    real = np.concatenate([event.digests for stream in original.analysis.streams for event in stream.stored.events()])
    for folder in (whole, small):
        assert kvforensics.verify(folder)["state"] == "intact"
        assert not [each for each in (b"acme", b"beta", b"cedar") if each in all_bytes(folder)]
        assert not np.isin(
            np.concatenate([each.digests for each in events_of(folder)]), real[real >= FIRST_DIGEST]
        ).any()
        assert max(each.time for each in events_of(folder)) < 1e9


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 16))])
def test_each_finding_of_a_random_history_survives_alone_and_none_is_made_up(tmp_path, seed):
    original = recorded(tmp_path / "original", History(seed, mischief=0.1).events)
    findings = original.to_dict()["findings"]
    known = {(each["kind"], each["cause"]) for each in findings}
    assert findings
    for finding in findings[:: max(1, len(findings) // 4)]:
        copy = kvforensics.open(export_redacted(original, tmp_path / finding["id"], [finding["id"]]))
        assert shape(finding) in shapes(copy)
        assert set(zip(copy.findings.kind, copy.findings.cause, strict=True)) <= known


@pytest.mark.slow
def test_a_minimal_copy_has_two_requests_of_hundreds_and_clears_nobody(tmp_path):
    original = imported(tmp_path, crowd(300, writers=20))
    copy = kvforensics.open(export_redacted(original, tmp_path / "copy", ["F77"]))
    assert shapes(copy) == [shapes(original)[76]]
    assert copy.requests.verdict.tolist() == ["inconclusive", "leak"]


@pytest.mark.parametrize("minimal", [True, False])
def test_no_free_text_survives_wherever_it_stood(tmp_path, minimal):
    labels = {"client_id": "SECRET-id", "context": "SECRET-adapter", "salt": "SECRET-salt"}
    history = [
        pool("SECRET-pool"),
        *prefill("SECRET-a", A, 0, "SECRET-tenant", pool="SECRET-pool"),
        arrive("SECRET-b", B, "SECRET-other", **labels),
        read("SECRET-b", 0, 4, pool="SECRET-pool"),
        Event(Kind.HAZARD, request=2, pool=1, info={"kind": "SECRET-hazard", "new field": "SECRET"}),
        end("SECRET-b"),
        {"event": "gap", "why": "cannot reach SECRET.internal"},
    ]
    device = {"uuid": "GPU-SECRET", "name": "NVIDIA H100", "driver": "SECRET"}
    about = {"command": ["--api-key", "SECRET"], "host": "SECRET", "origin": "SECRET", "devices": [device]}
    source = {"engine": "vllm", "version": "0.29.0+SECRET", "model": "/SECRET", "torch": "SECRET"}
    source |= {"server": "SECRET", "rank": 0, "ranks": 1}
    original = recorded(tmp_path / "original", history, about, source)
    assert all_bytes(tmp_path / "original").count(b"SECRET") > 15
    copy = export_redacted(original, tmp_path / "copy", minimal=minimal)
    assert b"SECRET" not in all_bytes(copy)
    assert b"0.29.0" in all_bytes(copy)
    assert b"NVIDIA H100" in all_bytes(copy)
    assert shapes(kvforensics.open(copy)) == shapes(original)


def test_tokens_and_raw_kv_are_left_out(tmp_path):
    secret = list(range(0x5EC0DE, 0x5EC0DE + 12))
    kv = np.random.default_rng(0).random((12, 2, 2, 4, 16), np.float32)
    original = captured(tmp_path / "original", leak(look(0, kv), secret=secret), tokens=True)
    assert any(secret[3] in each.numbers for each in events_of(tmp_path / "original"))
    copy = export_redacted(original, tmp_path / "copy", minimal=False)
    assert not any(secret[3] in each.numbers or each.blob for each in events_of(copy))
    assert kv[3].tobytes() in all_bytes(tmp_path / "original")
    assert kv[3].tobytes() not in all_bytes(copy)


def test_a_new_kind_of_event_needs_a_decision():
    assert set(Kind) - set(FIELDS) == {Kind.TENSOR, Kind.IDLE, Kind.LABEL, Kind.FENCE}


def test_the_copy_of_an_unclosed_capture_is_no_cleaner(tmp_path):
    original = recorded(tmp_path / "original", [pool(), *prefill("a", A, 0)], closed=False)
    assert kvforensics.open(export_redacted(original, tmp_path / "copy")).verdict == original.verdict == "inconclusive"


def test_from_the_command_line(tmp_path, capsys):
    imported(tmp_path, incident())
    assert main(["export", str(tmp_path / "capture"), "--redact", "-o", str(tmp_path / "copy")]) == 0
    assert "2 of 2 requests, 1 of 1 finding" in capsys.readouterr().out
    assert main(["analyze", str(tmp_path / "copy")]) == 1
    assert "request-2 (tenant-2) read 38 tokens of request-1 (tenant-1)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o new", "add --redact"),
        ("--redact -o capture/copy", "is evidence"),
        ("--redact -o capture", "ever overwritten"),
        ("--redact -o new --finding F2", "no finding 'F2'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    shutil.copytree(ROOT / "captures/demo-leak", tmp_path / "capture")
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    assert main(["export", "capture", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("minimal", [True, False])
def test_findings_that_outlived_the_segments_of_several_runs_are_copied(tmp_path, minimal):
    folder = tmp_path / "recorder"
    for reader in ("b", "c"):
        stale_read = [arrive(reader, B, "beta"), read(reader, 0, 4), end(reader)]
        Flight(folder, 1_000_000).feed([roomy(), *A_HAS_LEFT[1:], *stale_read]).close()
    Flight(folder, 1_000_000).feed([roomy(), *traffic(0, 2)]).close()
    for file in [*sorted(folder.glob("*.h5"))[:-1], folder / "MANIFEST.sha256"]:
        file.unlink()
    original = kvforensics.open(folder)
    assert original.findings.reader.tolist() == ["b", "c"]
    copy = export_redacted(original, tmp_path / "copy", ["F1", "F2"] if minimal else None, minimal)
    assert shapes(kvforensics.open(copy)) == shapes(original)
