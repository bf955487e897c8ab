"""What a capture of the real engine holds: tables and tensors that can be read back, and no text unless asked for."""

import h5py
import ml_dtypes
import numpy as np
import pytest

import kvforensics
from tests.engines.transformers.plans import PAGE, captured, request, traffic
from tests.engines.transformers.test_faults import STALE_ROW
from tests.support import stored_bytes

pytestmark = pytest.mark.engine


def engine_kv(path, dtype):
    """Slot, layer, keys or values, head, dimension."""
    return np.fromfile(path, dtype).reshape(-1, 4, 2, 2, 16)


@pytest.mark.parametrize("stand_ins", [[], ["flash_kernel"]], ids=["read-index", "block-table"])
def test_the_block_table_of_every_request_at_every_step(tmp_path, stand_ins):
    plan = {"requests": traffic(12), "batching": {"num_blocks": 16}, "tables": True, "stand_ins": stand_ins}
    capture, engine = captured(tmp_path, plan)
    compared = 0
    for step, tables in enumerate(engine["tables"], 1):
        for name, pages in tables.items():
            try:
                table = capture.block_table(name, step)
            except kvforensics.BadInput:
                continue  # allocated, and not yet run
            if table.step[0] == step:
                assert table.position.tolist() == list(range(len(table)))
                assert table.slot.tolist() == [pages[at // PAGE] * PAGE + at % PAGE for at in table.position]
                compared += 1
    assert compared >= sum(len(tokens) for _, tokens, *_ in engine["results"])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_all_tensors_come_back_bit_for_bit_in_their_own_dtype(tmp_path, dtype):
    plan = {"model": {"dtype": np.dtype(dtype).name}, "requests": traffic(8), "dump_kv": str(tmp_path / "kv")}
    capture, _ = captured(tmp_path, plan, "--tensors", "all")
    slots = sorted({slot for runs in capture.tensors.slots for run in runs for slot in range(*run)})
    stored = capture.kv(slots)
    assert len(slots) > 100
    assert stored.dtype == dtype
    assert stored.tobytes() == engine_kv(tmp_path / "kv", dtype)[slots].tobytes()


def test_a_reused_slot_gives_the_tensor_of_the_step_asked_for(tmp_path):
    batching = {"num_blocks": 2, "allow_block_sharing": False, "max_batch_tokens": 16}
    first = request("first", 15, 1)
    second = request("second", 15, 1, turn=3)
    alone = {"batching": batching, "requests": [first], "dump_kv": str(tmp_path / "kv")}
    captured(tmp_path / "alone", alone)
    capture, _ = captured(tmp_path, {"batching": batching, "requests": [first, second]}, "--tensors", "all")
    slots = capture.block_table("first").slot[:7]
    assert np.array_equal(capture.kv(slots, step=1), engine_kv(tmp_path / "kv", np.float32)[slots])
    assert not np.array_equal(capture.kv(slots), capture.kv(slots, step=1))


def test_findings_mode_stores_the_slots_in_a_finding_and_no_others(tmp_path):
    capture, _ = captured(tmp_path, STALE_ROW | {"dump_kv": str(tmp_path / "kv")}, "--tensors", "findings")
    slots = [slot for run in capture.findings.slots["F1"] for slot in range(*run)]
    assert sorted(slot for runs in capture.tensors.slots for run in runs for slot in range(*run)) == slots
    assert np.array_equal(capture.kv(slots), engine_kv(tmp_path / "kv", np.float32)[slots])


def test_the_budget_holds_back_the_sweep_and_no_write(tmp_path):
    plan = {"requests": [request("a", 30, 20)]}
    taken = []
    for name, options in (("tiny", ["--fingerprint-mib", "0.000001"]), ("default", [])):
        capture, _ = captured(tmp_path / name, plan, *options)
        assert capture.verdict == "clean"
        assert capture.coverage.fingerprints_skipped["full-attention"] == 0
        taken.append(capture.coverage.fingerprints["full-attention"])
    # Each slot is looked at when it is written and when it is released.
    assert 2 * 49 <= taken[0] < taken[1]


@pytest.mark.core
def test_a_default_capture_holds_no_tokens_no_tensors_and_no_digest_that_can_be_made_again(tmp_path):
    plan = {"requests": [request("a", 30, 8), request("b", 20, 8, turn=2)]}
    runs = {"first": [], "second": [], "asked": ["--tokens"]}
    captures = {name: captured(tmp_path / name, plan, *options) for name, options in runs.items()}
    tokens = {token for each in plan["requests"] for token in each["tokens"]}
    tokens |= {token for _, answer, *_ in captures["first"][1]["results"] for token in answer if token > 1000}

    def tokens_in(name):
        data = stored_bytes(tmp_path / name / "capture", but=["digests"])
        spellings = {token: (token.to_bytes(8, "little"), b"%d," % token) for token in tokens}
        return {token for token in tokens if any(each in data for each in spellings[token])}

    def digests(name):
        with h5py.File(tmp_path / name / "capture" / "segment-000001.h5") as file:
            assert not len(file["blob"])
            return set(file["digests"][:].tolist())

    assert len(tokens_in("asked")) >= len(tokens) - 2  # a request's last token never reaches a kernel
    assert tokens_in("first") == set()
    assert len(digests("first")) > 100
    assert not digests("first") & digests("second")
