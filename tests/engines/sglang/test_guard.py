"""`--guard` on one SGLang server, judged by what its clients received."""

import json
from collections import Counter
from dataclasses import replace

import pytest

import kvforensics
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.conformance import cases
from tests.engines.sglang import conformance, guarded
from tests.engines.sglang.servers import isolated

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

LATE = {"stand_ins.late_device": {}}
# How many tokens each computed before its wrong read.
VICTIMS = {
    "b-stream": 1,
    "b-whole": 1,
    "b-turn": 1,
    "b-session": 1,
    "b-batch": 1,
    "b-corrupt": 2,
    "b-hit": 0,
    "b-score": 0,
    "b-chunked": 0,
}


def was_stopped(reply):
    if reply.get("status") == 503:
        return ERROR_MESSAGE in json.dumps(reply)
    reason = reply.get("meta_info", {}).get("finish_reason", {})
    return (reason.get("type"), reason.get("status_code"), reason.get("message")) == ("abort", 503, ERROR_MESSAGE)


def stopped(replies):
    return {name for name, reply in replies.items() if was_stopped(reply)}


def logprobs(reply, kind):
    return [logprob for logprob, *_ in reply.get("meta_info", {}).get(f"{kind}_token_logprobs", ())]


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    return isolated(guarded.faults, tmp_path_factory.mktemp("unguarded"), "1.0.1", [], {}, "")


@pytest.mark.parametrize(
    ("release", "flags", "stand_ins", "policy"),
    [
        pytest.param("1.0.1", "", LATE, "strict", marks=pytest.mark.core, id="late"),
        pytest.param("0.5.19", "", {}, "on", id="python-tree"),
        pytest.param("0.5.22", "--tp-size 2 --disable-overlap-schedule", LATE, "on", id="two-ranks"),
    ],
)
def test_no_token_from_a_wrong_read_reaches_its_client(tmp_path, unguarded, release, flags, stand_ins, policy):
    replies = isolated(guarded.faults, tmp_path, release, flags.split(), stand_ins, policy)

    assert was_stopped(replies.pop("next turn")), "its prompt's logprobs would show the tokens that were withheld"
    assert was_stopped(replies.pop("next live turn"))
    assert stopped(replies) == set(VICTIMS)
    for name, sound_tokens in VICTIMS.items():
        tokens = replies[name].get("output_ids", [])
        assert tokens == unguarded[name]["output_ids"][: len(tokens)]
        assert max(len(tokens), len(logprobs(replies[name], "output"))) <= sound_tokens

    long = replies.pop("a-long")
    assert long["meta_info"]["finish_reason"]["type"] == "abort", "it was to run until its client aborted it"
    assert long["output_ids"][:8] == unguarded["a-again"]["output_ids"]
    for name in replies.keys() - VICTIMS.keys():
        for field in ("output_ids", "text"):
            assert replies[name][field] == unguarded[name][field], name
        for kind in ("input", "output"):
            assert logprobs(replies[name], kind) == pytest.approx(logprobs(unguarded[name], kind), abs=1e-3), name

    hits = {name: replies[name]["meta_info"]["cached_tokens"] for name in ("retry", "a-again", "a-later", "a-last")}
    assert hits["retry"] <= 8, "its page with position 9 was to be evicted"
    assert (hits["a-again"], hits["a-last"]) == (0, 28), "locked nodes were to be passed over, and later cached anew"
    findings = kvforensics.open(tmp_path / "server").findings
    # That turn may take one step, on the row that its session kept, before it is aborted.
    assert set(findings.reader) - {"next live turn"} == set(VICTIMS)
    assert findings.contained.all()
    assert "please report this" not in (tmp_path / "server.log").read_text()


def test_an_offline_batch_keeps_its_other_answers(tmp_path, unguarded):
    replies = isolated(guarded.offline, tmp_path, "0.5.22", ["--enable-return-hidden-states"])

    assert stopped(replies) == {"b-hit"}
    victim = replies.pop("b-hit")
    assert (victim["output_ids"], victim["text"], victim["meta_info"].get("hidden_states")) == ([], "", None)
    for name, reply in replies.items():
        assert reply["output_ids"] == unguarded[name]["output_ids"][:8]
        assert len(reply["meta_info"]["hidden_states"]) == 8


def test_an_embedding_from_a_wrong_read_is_withheld(tmp_path):
    replies = isolated(guarded.offline, tmp_path, "1.0.1", ["--is-embedding"])

    assert stopped(replies) == {"b-hit"}
    assert {name for name, reply in replies.items() if "embedding" in reply} == replies.keys() - {"b-hit"}
    assert replies["a-again"]["embedding"] == pytest.approx(replies["a-long"]["embedding"], abs=1e-4)


def test_each_conformance_fault_stops_its_reader_alone(tmp_path):
    served = conformance.serve(tmp_path, replace(cases.FAULTS, options=["--guard", "on", *guarded.PATIENT]))

    assert set(served.aborted) == {reader for _, _, reader, _, _ in cases.FINDINGS}
    others = [each for requests in cases.FAULTS.rounds for each in requests if each.name not in served.aborted]
    assert {name: len(answer) for name, answer in served.answers.items()} == {each.name: each.new for each in others}


def test_none_of_ten_thousand_healthy_requests_is_stopped(tmp_path, unguarded):
    answers = isolated(guarded.healthy, tmp_path, "1.0.1", 10_000)

    assert all(tokens == unguarded["short"][kind]["output_ids"] for kind, tokens, _ in answers if kind != "aborted")
    endings = Counter((reason["type"], reason.get("status_code")) for _, _, reason in answers)
    assert endings == {("length", None): 9900, ("abort", None): 100}
    counts = json.loads((tmp_path / "counts").read_text())
    assert (counts["requests"], counts["aborts"]) == (10_000, 100)
    assert counts["retractions"] and counts["accepted drafts"] and counts["prefix hits"] > 5000, counts
    assert kvforensics.open(tmp_path / "server").verdict == "clean"
