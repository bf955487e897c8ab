import json

import pandas as pd
import pytest

import kvforensics
from tests.analysis.redaction.rig import all_bytes
from tests.gpu_scenes import GIB, NAME, START, eventful, failure, hazard, recorded, sample, uuid
from tests.support import Page, kept


def summary(capture):
    return capture.to_dict()["devices"]


def test_samples_hold_until_the_next(tmp_path):
    capture = eventful(tmp_path / "capture")
    table = capture.devices
    assert (table.until - table.time).dt.total_seconds().tolist() == [20, 20, 10, 10, 20, 10, 10, 0]
    assert (table.memory_used // GIB).tolist() == [40, 70, 40, 40, 40, pd.NA, 20, 20]
    stretch = {"uuid": uuid(0), "since": START + 80, "until": START + 90, "why": "GPU is lost"}
    assert json.loads(json.dumps(summary(capture)))["unsampled"] == [stretch]


def test_an_old_capture_has_the_same_columns_and_no_rows(tmp_path):
    old = kept("demo-leak")
    assert (summary(old), len(old.devices)) == ({"gpus": [], "unsampled": []}, 0)
    assert list(old.devices) == list(eventful(tmp_path / "capture").devices)


def test_a_sample_does_not_hold_across_missing_segments_and_a_reset_is_no_error(tmp_path):
    samples = [sample(0), sample(10), sample(500, ecc_uncorrected=0), sample(510, ecc_uncorrected=1)]
    samples += [sample(520, ecc_counter="aggregate", ecc_uncorrected=50)]
    devices = summary(recorded(tmp_path / "capture", samples))
    assert devices["unsampled"] == [{"uuid": uuid(0), "since": START + 10, "until": START + 500, "why": "not recorded"}]
    assert devices["gpus"][0]["new_ecc_uncorrected"] == 1


def test_a_gpu_that_was_lost_before_it_was_named_is_one_stretch(tmp_path):
    samples = [*(failure(second, None) for second in (0, 60, 100)), *(sample(second) for second in (0, 30, 60, 100))]
    [stretch] = summary(recorded(tmp_path / "capture", samples))["unsampled"]
    assert (stretch["uuid"], stretch["since"], stretch["until"]) == (None, START, START + 100)


def test_a_gpu_that_two_collectors_sampled_is_listed_once(tmp_path):
    bystander = {"sampler": "two", "other_processes": None}
    recorded(tmp_path / "a", [sample(second, ecc_corrected=5 + (second > 20), **bystander) for second in (0, 21, 80)])
    recorded(tmp_path / "b", [sample(second, ecc_corrected=5 + (second > 20)) for second in (10, 22, 50)])
    both = kvforensics.open(tmp_path / "a", tmp_path / "b")
    assert [(each["uuid"], each["new_ecc_corrected"]) for each in summary(both)["gpus"]] == [(uuid(0), 1)]
    assert both.devices.other_processes.tolist() == [pd.NA, 0, 0, 0, pd.NA, pd.NA]
    assert summary(both)["unsampled"] == []


@pytest.mark.parametrize(("second", "gpu", "said"), [(10, 0, True), (52, 0, True), (90, 0, False), (10, 1, False)])
def test_a_corrupt_read_names_an_ecc_error_that_can_explain_it(tmp_path, second, gpu, said):
    capture = recorded(tmp_path / "capture", [hazard(second, "uncorrected-ecc", gpu)], gpus=2, corrupt_at=50)
    [finding] = capture.to_dict()["findings"]
    assert (finding["kind"], bool(finding["ecc_error"])) == ("corrupt-read", said)
    assert ("Faulty memory may explain it" in repr(capture)) == said


@pytest.mark.slow
@pytest.mark.parametrize("minimal", [True, False])
def test_a_redacted_copy_keeps_the_samples_and_names_no_gpu_or_process(tmp_path, minimal):
    original = eventful(tmp_path / "capture", gpus=2)
    copy = kvforensics.export_redacted(original, tmp_path / "copy", minimal=minimal)
    for secret in (b"5ec0de", b"424242"):
        assert secret in all_bytes(tmp_path / "capture")
        assert secret not in all_bytes(copy)
    redacted = kvforensics.open(copy)
    renamed = zip(summary(original)["gpus"], ("gpu-1", "gpu-2"), strict=True)
    assert summary(redacted)["gpus"] == [each | {"uuid": name, "other_pids": []} for each, name in renamed]
    assert {"shared-gpu", "uncorrected-ecc"} <= set(redacted.hazards.kind)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "redact"), [("report.html", False), ("report.md", True)])
def test_the_report(tmp_path, name, redact):
    kvforensics.postmortem(eventful(tmp_path / "capture", gpus=2), tmp_path / name, redact=redact)
    text = Page((tmp_path / name).read_text()).text
    for said in ("70.0 of 80.0", "at least 1", "noticed 3.0 s before this read", "for 10.0 s from", "GPU is lost"):
        assert said in text
    assert text.count(NAME) == 1
    assert ("5ec0de" in text, "424242" in text) == (not redact, not redact)
