"""The guard on the real engine, judged by what clients received. The truth is a run with no fault and no capture."""

import itertools
import json
import os
import signal
import sys
from typing import NamedTuple

import pytest

import kvforensics
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.transformers.plans import PAGE, RIG, prompt, request, traffic
from tests.engines.transformers.test_legal import ASYNC, OFFLOAD, SAMPLES, SCENARIOS, TIGHT
from tests.support import CLI, cli, collector_of, run, started, wait_for

pytestmark = pytest.mark.engine


class Case(NamedTuple):
    plan: dict
    victims: dict  # each one's number of tokens before the wrong read


def stale_row(victims=None, from_position=0, writes=3, **more):
    reader = request("reader", 21, 40, turn=8, retry="retry")
    fault = {"writer": "writer", "reader": "reader", "pages": 2, "from_position": from_position}
    requests = [request("writer", 20, writes), request("bystander", 11, 30), reader]
    return Case({"requests": requests, "faults": {"stale_row": fault}} | more, victims or {"reader": 0})


def two_live(faults, tokens_before, retry="reader", **more):
    requests = [request("writer", 20, 20), request("reader", 27, 20, turn=1, retry=retry)]
    return Case({"requests": requests, "faults": faults} | more, {"reader": tokens_before})


LATE_ASYNC = {"stand_ins": ["streams", "slow_device"], "batching": ASYNC}
COLLIDING = prompt("writer", 20)[:3] + prompt("reader", 17)
COPY = {"step": 4, "writer": "writer", "writer_page": 0, "reader": "reader", "reader_page": 1}
CROWD = [request(f"crowd-{index}", 9 + index, 50, turn=8) for index in range(4)]

FAULTS = {
    "stale-row": stale_row(),
    "stale-row-whole": stale_row(streaming=False),
    "stale-row-while-decoding": stale_row({"reader": 4}, from_position=24),
    "stale-row-last-token": stale_row({"reader": 39}, from_position=59),
    "stale-row-block-table": stale_row(stand_ins=["flash_kernel"]),
    "stale-row-async": stale_row({"reader": 4}, from_position=24, **LATE_ASYNC),
    "stale-row-latent": stale_row(model={"kind": "latent"}),
    "stale-row-hybrid": stale_row(model={"kind": "hybrid"}, writes=20),
    "stale-row-handlers": stale_row(through="handlers"),
    "generate-batch": Case(
        {
            "through": "generate_batch",
            "requests": [request(name, 20, 8) for name in "abc"],
            "faults": {"stale_row": {"writer": "req_0", "reader": "req_1", "pages": 2, "from_position": 22}},
        },
        {"req_1": 0},
    ),
    "other-table": two_live({"other_table": {"reader": "reader"}}, 2, "retry", stand_ins=["flash_kernel"]),
    "stray-write": Case(
        {
            "stand_ins": ["padding"],
            "requests": [request("reader", 27, 20, retry="retry")],
            "faults": {"stray_write": {"reader": "reader", "position": 13}},
        },
        {"reader": 2},
    ),
    "unfilled": Case(
        {
            "batching": {"num_blocks": 4, "allow_block_sharing": False, "max_batch_tokens": 8},
            "requests": [request("writer", 31, 2), request("reader", 20, 4, turn=10, retry="retry")],
            "faults": {"unfilled": {"reader": "reader", "start": 3, "stop": 13}},
        },
        {"reader": 0},
    ),
    # This fault stays, so the retry succeeds only if the writer's entry and the reader's own are evicted.
    "short-key": Case(
        {
            "requests": [
                request("writer", 20, 2),
                request("reader", 20, 20, 5, retry="reader") | {"tokens": COLLIDING},
            ],
            "faults": {"short_key": {"tokens": 3}},
        },
        {"reader": 0},
    ),
    "short-key-async": Case(
        {
            "requests": [
                request("writer", 20, 2),
                request("reader", 20, 20, 8, retry="reader") | {"tokens": COLLIDING},
            ],
            "faults": {"short_key": {"tokens": 3}},
            **LATE_ASYNC,
        },
        {"reader": 0},
    ),
    # The writer still holds the entry when it is evicted.
    "wrong-hit": Case(
        {
            "requests": [request("writer", 20, 100), request("reader", 20, 4, turn=5, retry="retry")],
            "faults": {"wrong_hit": {"reader": "reader", "tokens": prompt("writer", 20)[:PAGE]}},
        },
        {"reader": 0},
    ),
    "freed-twice": Case(
        {
            "requests": [request("freed", 4, 1), request("reader", 5, 4, turn=3), request("writer", 4, 1, turn=5)],
            "faults": {"freed_twice": {"request": "freed"}},
        },
        {"reader": 2},
    ),
    "double-free": Case(
        {
            "requests": [request("reader", 20, 30), request("writer", 6, 1, turn=4)],
            "faults": {"double_free": {"reader": "reader", "writer": "writer", "page": 1}},
        },
        {"reader": 4},
    ),
    # No hook sees these writes. The fingerprints show them by the request's end, so a whole answer never leaves.
    "copied-page": two_live({"copied_page": COPY}, 0, streaming=False),
    "corrupt-bytes": two_live({"corrupt_bytes": {"reader": "reader", "position": 13}}, 0, "retry", streaming=False),
    "corrupt-in-the-last-step": two_live(
        {"corrupt_bytes_at_step": {"step": 20, "reader": "reader", "position": 13}}, 19
    ),
    "corrupt-at-the-end-async": two_live(
        {"corrupt_bytes_at_step": {"step": 19, "reader": "reader", "position": 13}}, 0, streaming=False, **LATE_ASYNC
    ),
    "forks": Case(
        {
            "generation": SAMPLES | {"top_k": 1},
            "requests": [request("writer", 20, 3), request("bystander", 11, 30), request("reader", 21, 30, turn=8)],
            "faults": {"stale_row": {"writer": "writer", "reader": "reader", "pages": 2}},
        },
        {"reader": 0, "reader__child#0": 0, "reader__child#1": 0},
    ),
    # The reader's prompt takes 100 steps, so it is most likely stopped before its children exist.
    "unborn-forks": Case(
        {
            "generation": SAMPLES | {"top_k": 1},
            "batching": {"max_batch_tokens": 1},
            "requests": [request("writer", 20, 1), request("reader", 100, 2, turn=40)],
            "faults": {"stale_row": {"writer": "writer", "reader": "reader", "pages": 2, "from_position": 16}},
        },
        {"reader": 0, "reader__child#0": 0, "reader__child#1": 0},
    ),
    **{
        name: Case(
            {
                "batching": {"num_blocks": 14, "safety_margin": 0.0} | batching,
                "stand_ins": ["pinned_memory"],
                "requests": [*CROWD, request("reader", 21, 50, turn=8, retry="retry")],
                "faults": {"unfilled": {"reader": "reader", "start": 23, "stop": 24}},
            },
            {"reader": 3},
        )
        for name, batching in {"preemption": {}, "offload": OFFLOAD}.items()
    },
}
# The guard then gets a step's output only after the next launch.
LONG_STEPS = {"stand_ins": ["pinned_memory", "slow_device", "long_steps"]}
FAULTS |= {
    f"{name}-long-steps": Case(FAULTS[name].plan | LONG_STEPS, FAULTS[name].victims)
    for name in ("stale-row-last-token", "short-key", "corrupt-bytes")
}

LEGAL = {
    name: plan
    | {
        "requests": traffic(30, cancelled=0 if "async" in name else 0.12),
        "batching": TIGHT | {"num_blocks": 16} | plan.get("batching", {}),
    }
    for name, (plan, *_) in SCENARIOS.items()
    if name in ("sharing", "forks", "offload", "async-offload", "hybrid-forks-offload", "block-table")
} | {
    "late-results": {"requests": traffic(20, cancelled=0), "streaming": False, **LATE_ASYNC},
    "rejected": {"requests": [request("a", 20, 3), request("long", 100, 3)], "batching": {"num_blocks": 4}},
    "hard-stop": {"requests": [request("a", 20, 50), request("b", 9, 50)], "hard_stop": 10},
    "pause": {
        "requests": [request("a", 20, 20)],
        "stand_ins": ["pinned_memory", "slow_device"],
        "faults": {"weight_update": {"step": 5}},
    },
}
LEGAL |= {f"{name}-long-steps": LEGAL[name] | LONG_STEPS for name in ("sharing", "hard-stop", "pause")}


def serve(folder, plans, *guard):
    """Under the given guard, or with no capture at all."""
    (folder / "plans.json").write_text(json.dumps(plans))
    command = [sys.executable, RIG / "clients.py", folder / "plans.json"]
    capture = ["capture", "-o", folder / "capture", *guard, "--guard-wait", "120", "--"]
    process = cli(*capture, *command) if guard else run(*command)
    assert process.returncode == 0, process.stderr
    return dict(map(json.loads, process.stdout.splitlines()))


def guarded_and_healthy(folder, cases):
    healthy = {name: case.plan | {"faults": {}} for name, case in cases.items()}
    return serve(folder, {name: case.plan for name, case in cases.items()}, "--guard"), serve(folder, healthy)


def assert_begins(output, answer):
    """Batches differ once a request is aborted, and logprobs with them, in their last digits."""
    tokens, logprobs, *_ = output
    assert tokens == answer[0][: len(tokens)]
    assert logprobs == pytest.approx(answer[1][: len(tokens)], abs=1e-3)


def assert_contained(case, guarded, healthy):
    received = dict(guarded["received"])
    retries = {each["id"]: each["retry"] for each in case.plan["requests"] if "retry" in each}
    for name, healthy_outputs in healthy["received"].items():
        answer = healthy_outputs[-1]
        outputs = received.pop(name)
        if name in case.victims:
            end = next(index for index, (*_, status, _) in enumerate(outputs) if status != "DECODING")
            assert outputs[end][2:] == ["FAILED", ERROR_MESSAGE]
            for output in outputs[: end + 1]:
                assert len(output[0]) <= case.victims[name]
                assert_begins(output, answer)
            outputs = outputs[end + 1 :]
            if name not in retries:
                assert outputs == []
                continue
            outputs = outputs or received.pop(retries[name])
        assert [(tokens, *rest) for tokens, _, *rest in outputs] == [
            (tokens, *rest) for tokens, _, *rest in healthy_outputs
        ]
        assert answer[2:] == ["FINISHED", None]
        assert_begins(outputs[-1], answer)
    assert received == {}
    assert not guarded.get("held_blocks")


@pytest.mark.core
def test_a_colliding_key_fails_one_request_and_its_retry_is_right(tmp_path):
    case = FAULTS["short-key"]
    plans = {"faulty": case.plan, "healthy": case.plan | {"faults": {}}}
    served = serve(tmp_path, plans, "--guard")
    assert_contained(case, served["faulty"], served["healthy"])
    findings = kvforensics.open(tmp_path / "capture").findings
    assert findings[["reader", "contained"]].values.tolist() == [["reader", True]]


def test_a_retry_gets_through_while_another_prompt_keeps_filling_the_key(tmp_path):
    requests = []
    for attempt in range(3):
        requests.append(request(f"writer-{attempt}", 20, 2) | {"tokens": prompt("writer", 20)})
        requests.append(request(f"reader-{attempt}", 20, 20) | {"tokens": COLLIDING})
        # Its answer follows the reader's last evictions, which could otherwise hit the next writer's blocks.
        requests.append(request(f"between-{attempt}", 3, 2))
    for earlier, later in itertools.pairwise(requests):
        later |= {"turn": -1, "after": earlier["id"]}
    plan = {"requests": requests, "streaming": False}
    served = serve(tmp_path, {"faulty": plan | {"faults": {"short_key": {"tokens": 3}}}, "healthy": plan}, "--guard")
    faulty, healthy = (served[name]["received"] for name in ("faulty", "healthy"))
    assert {name for name, outputs in faulty.items() if outputs[-1][3]} == {"reader-0", "reader-1"}
    assert faulty["reader-2"][-1][0] == healthy["reader-2"][-1][0]


@pytest.fixture(scope="module")
def faults_served(tmp_path_factory):
    return guarded_and_healthy(tmp_path_factory.mktemp("faults"), FAULTS)


@pytest.mark.parametrize("name", FAULTS)
def test_no_token_of_a_wrong_read_reaches_a_client(faults_served, name):
    guarded, healthy = faults_served
    assert_contained(FAULTS[name], guarded[name], healthy[name])
    if name in ("preemption", "offload"):
        assert guarded[name]["counts"][name]


def test_strict_changes_nothing_for_healthy_traffic(tmp_path):
    unguarded = serve(tmp_path, LEGAL)
    guarded = serve(tmp_path, LEGAL, "--guard", "strict")
    for name in LEGAL:
        assert guarded[name] == unguarded[name], name
    done = {feature for engine in guarded.values() for feature, times in engine["counts"].items() if times}
    assert done >= {"prefix hit", "de-duplication", "fork", "cancellation", "preemption", "offload", "async step"}
    assert kvforensics.open(tmp_path / "capture").verdict == "clean"


def test_what_the_guard_cannot_check_in_time_leaves_and_the_capture_says_so(tmp_path):
    plans = {
        "gap": {"requests": [request("a", 20, 20)], "faults": {"unreadable_inputs": {"step": 3}}},
        "crash": {"requests": [request("b", 20, 20)], "faults": {"crashing_step": {"step": 3}}},
        # Only the fingerprints of the release show this, and the step before the last has read it.
        "unseen-write": two_live({"corrupt_bytes_at_step": {"step": 19, "reader": "reader", "position": 13}}, 18).plan,
    }
    gap, crash, unseen = (each["received"] for each in serve(tmp_path, plans, "--guard").values())
    assert [(len(tokens), status) for tokens, _, status, _ in (gap["a"][-1], crash["b"][-1])] == [
        (20, "FINISHED"),
        (3, "FAILED"),
    ]
    [failed] = [tokens for tokens, *_, error in unseen["reader"] if error]
    assert len(failed) < 20
    [is_contained] = kvforensics.open(tmp_path / "capture").findings.contained
    assert len(failed) <= 18 or not is_contained


def test_strict_fails_what_a_dead_collector_missed_and_goes_on_with_the_next(tmp_path):
    flag = tmp_path / "held"
    plan = stale_row().plan
    plan["requests"] = [request("early", 20, 8), *(each | {"turn": each["turn"] + 30} for each in plan["requests"])]
    plan["requests"].append(request(7, 20, 3, turn=60))  # an id need not be a string
    plan["faults"]["held_up"] = {"step": 3, "flag": str(flag)}
    (tmp_path / "plans.json").write_text(json.dumps({"plan": plan}))
    options = ["-o", tmp_path / "capture", "--keep", "1GB", "--guard", "strict", "--guard-wait", "120"]
    with started(
        *CLI, "capture", *options, "--", sys.executable, RIG / "clients.py", tmp_path / "plans.json"
    ) as process:
        wait_for(lambda: flag.exists() or process.poll() is not None)
        assert flag.exists(), process.communicate()[1]
        os.kill(collector_of(process.pid), signal.SIGKILL)
        wait_for(lambda: len(list((tmp_path / "capture").glob("segment-*.h5"))) > 1)
        wait_for(lambda: cli("status", tmp_path / "capture").returncode == 0)
        flag.unlink()
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    last = {name: outputs[-1] for name, outputs in json.loads(output)[1]["received"].items()}
    assert {name for name, (*_, error) in last.items() if error} == {"early", "reader"}
    assert len(last["early"][0]) <= 3
    assert [len(last[name][0]) for name in ("writer", "bystander", "reader", "retry", "7")] == [3, 30, 0, 40, 3]
