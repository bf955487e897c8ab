"""`--guard` with vLLM's offline `LLM`, judged by what the caller received."""

from dataclasses import asdict

import pytest

from tests.engines.conformance import cases
from tests.engines.conformance.driver import CONTEXT, STEP_TOKENS
from tests.engines.vllm.engine import LEGACY, NEW, NEWEST, script
from tests.engines.vllm.guarded import check_only_stopped, guarded_script
from tests.engines.vllm.traffic import request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

# The most tokens that come before each one's wrong read. No hook sees the write of "corrupt-reader", so it is stopped
# only by the fingerprints of its release.
VICTIMS = {"stale-reader": 1, "hit-reader": 0, "stray-reader": 3, "corrupt-reader": 11, "double-reader": 59}
SIZES = {"blocks": cases.FAULTS.pages, "max_model_len": CONTEXT, "max_num_batched_tokens": STEP_TOKENS}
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
