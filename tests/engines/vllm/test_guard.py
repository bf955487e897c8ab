"""`--guard` with vLLM's offline `LLM`, judged by what the caller received."""

from dataclasses import asdict

import numpy as np
import pytest

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.conformance import cases
from tests.engines.conformance.driver import CONTEXT, STEP_TOKENS
from tests.engines.vllm.engine import LEGACY, NEW, NEWEST, OLD, script
from tests.engines.vllm.guarded import GUARD, STRICT, check_no_warning, check_only_stopped, guarded_script
from tests.engines.vllm.scenarios import words
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

# The most tokens that come before each one's wrong read. No hook sees the write of "corrupt-reader", so it is stopped
# only by the fingerprints of its release.
VICTIMS = {"stale-reader": 1, "hit-reader": 0, "stray-reader": 3, "corrupt-reader": 11, "double-reader": 59}
SIZES = {"blocks": cases.FAULTS.pages, "max_model_len": CONTEXT, "max_num_batched_tokens": STEP_TOKENS}
BATCH_TOKENS = 16  # vLLM's default
PLANTS = {f"faults.{name}": arguments for name, arguments in cases.FAULTS.faults.items()}


def with_retries():
    """Each victim asks again at once, but for the last, after which the allocator does not recover."""
    *rounds, last = asdict(cases.FAULTS)["rounds"]
    for [each] in rounds:
        yield [each]
        if each["name"] in VICTIMS:
            yield [request(f"{each['name']}-retry", each["prompt"], each["new"])]
    yield last


ROUNDS = list(with_retries())


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """With no fault and no guard."""
    return script(tmp_path_factory.mktemp("healthy"), NEW, ROUNDS, **SIZES).replies


@pytest.mark.parametrize(
    ("release", "plants", "options"),
    [
        (NEW, {}, {}),
        (NEWEST, {"stand_ins.late_device": {}}, {"in_process": False}),
        (LEGACY, {"stand_ins.late_device": {}}, {"async_scheduling": False}),
    ],
    ids=["in process", "own process, late results", "older runner, late results"],
)
def test_the_conformance_suites_faults_reach_no_caller(tmp_path, healthy, release, plants, options):
    served = guarded_script(tmp_path, release, ROUNDS, plants=PLANTS | plants, **SIZES, **options)
    check_only_stopped(served, ROUNDS, VICTIMS)
    for name, reply in served.replies.items():
        if name != "corrupt-reader":
            assert reply["tokens"] == healthy[name]["tokens"][: len(reply["tokens"])], name
    assert served.replies["hit-reader-retry"]["cached"] == 0
    assert found(served.capture) == cases.FINDINGS


def batch(name, method, *arguments):
    return {"batch": name, "method": method, "arguments": arguments}


@pytest.mark.core
def test_a_batch_returns_its_other_answers(tmp_path):
    """`LLM` numbers its requests. One gets a wrong hit, and a cached block of another is changed behind every hook."""
    prompts = [words(prompt(seed, 20)) for seed in range(5)]
    rounds = [batch("writer", "generate", prompts[:1])]
    rounds += [batch(name, "generate", prompts[1:]) for name in ("first", "retry")]
    plants = {
        "faults.wrong_hit": {"reader": "2", "writer": "0"},
        "faults.corrupt_bytes": {"reader": "3", "position": 5},
    }
    replies = guarded_script(tmp_path, NEW, rounds, blocks=30, plants=plants).replies
    before, *victims, after = replies["first"]
    assert victims == [{"answer": [], "error": ERROR_MESSAGE}] * 2
    assert [before, after] == replies["retry"][::3]
    assert [(len(each["answer"]), each["error"]) for each in replies["retry"]] == [(BATCH_TOKENS, None)] * 4


@pytest.mark.parametrize(("release", "in_process"), [(OLD, True), (NEWEST, False)])
def test_a_whole_answer_that_a_stop_string_ends_waits_for_its_release(tmp_path, release, in_process):
    """Every word has a "w". The second request's KV is changed behind every hook while it decodes."""
    prompts = [words(prompt(seed, 20)) for seed in range(3)]
    sampling = {"stop": ["w"], "min_tokens": 5, "max_tokens": 100}
    rounds = [batch(name, "generate", prompts) | {"sampling": sampling} for name in ("first", "retry")]
    rounds += [batch("at its limit", "generate", prompts) | {"sampling": sampling | {"max_tokens": 7}}]
    rounds += [[request("streamed", prompt(1, 20), 100, sampling=sampling)]]
    plants = {"faults.corrupt_bytes": {"reader": "1", "position": 5}}
    served = guarded_script(tmp_path, release, rounds, blocks=60, plants=plants, in_process=in_process)
    before, victim, after = served.replies["first"]
    assert victim == {"answer": [], "error": ERROR_MESSAGE}
    assert [before, after] == served.replies["retry"][::2]
    assert served.replies["retry"][1] == {"answer": served.replies["streamed"]["tokens"], "error": "w"}
    assert served.replies["at its limit"] == served.replies["retry"]
    check_no_warning(served)


@pytest.mark.parametrize("release", [OLD, NEWEST])
def test_batches_of_embeddings_and_scores_return_their_other_answers(tmp_path, release):
    """0.29.0 has no field for the error, so its answer is NaN."""
    prompts = [words(prompt(seed, 20)) for seed in range(7)]
    rounds = [batch("writer", "embed", prompts[:1])]
    rounds += [batch(name, "embed", prompts[1:4]) for name in ("embed", "embed again")]
    rounds += [batch(name, "score", prompts[0], prompts[4:]) for name in ("score", "score again")]
    plants = {"marked.wrong_hits": {"writer": "^0-", "readers": "^(2|9)-"}}
    options = {"runner": "pooling", "convert": "embed"}
    replies = guarded_script(tmp_path, release, rounds, blocks=30, plants=plants, **options).replies
    for name in ("embed", "score"):
        before, victim, after = replies[name]
        again = replies[f"{name} again"]
        assert np.isnan(victim["answer"]).all() if release == OLD else victim["error"] == ERROR_MESSAGE
        for first, second in zip((before, after), again[::2], strict=True):
            assert first["answer"] == pytest.approx(second["answer"], abs=1e-4)
        assert all(each["error"] is None and np.isfinite(each["answer"]).all() and each["answer"] for each in again)


@pytest.mark.parametrize(("release", "capture"), [(NEWEST, GUARD), (OLD, STRICT)], ids=["on", "strict"])
def test_streaming_input(tmp_path, release, capture):
    """Its later input is not recorded, so it is never verified. It must end, and give back its blocks, either way."""
    pieces = [prompt(seed, 10) for seed in range(3)]
    options = {"capture": capture, "plants": {"stand_ins.late_device": {}}, "in_process": False}
    replies = script(tmp_path, release, pieces, program="stream_input.py", **options).replies
    expected = (
        {"tokens": 0, "error": ERROR_MESSAGE} if capture == STRICT else {"tokens": 3 * len(pieces), "error": None}
    )
    assert replies == expected | {"blocks are free": True}
