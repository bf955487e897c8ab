"""`--guard strict` stops no healthy request on vLLM, and changes no token."""

import itertools
import random

import pytest

from tests.engines.vllm import traffic
from tests.engines.vllm.engine import LEGACY, NEW, script
from tests.engines.vllm.guarded import STRICT, check_only_stopped
from tests.engines.vllm.test_features import ngrams
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

ROUNDS = 20
WIDTH = 500
ABORTED_EVERY = 50
WORDS = [20, 21]


def kind(name, own, new, **more):
    """Its first block is one of five."""
    return request(name, prompt(random.Random(name).randrange(5), 16) + own, new, **more)


SHORT = [kind(f"short-{index}", prompt(f"short {index}", 1 + index % 3), 1 + (index % 4 == 0)) for index in range(40)]
# Together these fill the pool, and then each needs another block.
CROWD = [kind(f"crowd-{index}", prompt(f"crowd {index}", 16), 2) for index in range(80)]
# These keep to two words, so n-grams can be drafted.
DRAFTED = [
    kind(f"drafted-{index}", random.Random(index).choices(WORDS, k=10), 8, sampling={"allowed_token_ids": WORDS})
    for index in range(20)
]


def many_rounds():
    """A request's name is that of its kind, and a number."""
    chance = random.Random(0)
    numbers = itertools.count()
    for index in range(ROUNDS):
        kinds = CROWD + DRAFTED if index % 5 == 0 else []
        shorts = chance.choices(SHORT, k=WIDTH - len(kinds))
        shorts[::ABORTED_EVERY] = [each | {"new": 12, "aborted_after": 1} for each in shorts[::ABORTED_EVERY]]
        yield [each | {"name": f"{each['name']}.{next(numbers)}"} for each in kinds + shorts]


def test_ten_thousand_requests(tmp_path):
    """The older runner prepares a step in numpy. The newer one's kernels are too slow in Triton's interpreter."""
    rounds = list(many_rounds())
    options = {"blocks": 80, "max_model_len": 96, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
    options |= {"speculative_config": ngrams("ngram"), "plants": {"marked.endings": {}}}
    options["env"] = {"NUMBA_NUM_THREADS": "1"}  # else the n-gram proposer gives torch threads that spin
    plain = script(tmp_path, LEGACY, [SHORT + CROWD + DRAFTED], name="plain", **options).replies
    served = script(tmp_path, LEGACY, rounds, capture=STRICT, **options)

    check_only_stopped(served, rounds, {})
    replies = served.replies
    assert len(replies) == ROUNDS * WIDTH
    for name, reply in replies.items():
        expected = plain[name.partition(".")[0]]["tokens"]
        assert reply["tokens"][: len(expected)] == expected[: len(reply["tokens"])], name
    for what in ("FINISHED_ABORTED", "preemption", "acceptance", "rejection", "local hit"):
        assert len(served.noted(what)) >= 30, what
    assert served.noted("FINISHED_ERROR") == []
    assert served.capture.verdict == "clean", served.capture


def test_pipeline_stages_and_sleep(tmp_path):
    """Results come late, and each stage is a process that takes no further step once the engine is idle."""
    first, second = traffic.mixed(rounds=2, width=4)
    rounds = [first, {"call": "sleep", "arguments": [0]}, {"call": "wake_up"}, second]
    options = {"pipeline_parallel_size": 2, "in_process": False, "plants": {"stand_ins.late_device": {}}}
    served = script(tmp_path, NEW, rounds, capture=STRICT, **options)
    check_only_stopped(served, rounds, {})
    assert served.noted() >= {"ahead", "local hit", "chunk"}
    assert served.capture.verdict == "clean", served.capture
