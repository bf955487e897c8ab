"""A leak planted under CUDA graphs. On a CPU, the same plan runs with the padding and streams that graphs bring."""

import json

import pytest
import torch

import kvforensics
from tests.engines.transformers.plans import PAGE, command, request
from tests.support import cli, found

pytestmark = pytest.mark.engine

PROMPT = 21
ANSWER = 24
REQUESTS = [request("writer", 20, 3), request("bystander", 11, 40), request("reader", PROMPT, ANSWER, turn=8)]
# Only in the reader's last steps, by when the graph for them has long been captured and is only replayed.
STALE_ROW = {"writer": "writer", "reader": "reader", "pages": 2, "from_position": PROMPT + ANSWER - 6}
ON_CUDA = {"model": {"device": "cuda"}, "batching": {"use_cuda_graph": True, "use_async_batching": True}}
ON_CPU = {"stand_ins": ["padding", "streams", "slow_device"], "batching": {"use_async_batching": True}}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("set_up", [pytest.param(ON_CUDA, marks=needs_gpu, id="cuda"), pytest.param(ON_CPU, id="cpu")])
def test_a_stale_row_in_replayed_steps_is_found_and_nobody_else_is_named(tmp_path, set_up):
    plan = {"requests": REQUESTS, "faults": {"stale_row": STALE_ROW}, **set_up}
    done = cli("capture", "-o", tmp_path / "capture", "--", *command(tmp_path, plan))
    assert done.returncode == 0, done.stderr
    assert "Triton kernels cannot be used" not in done.stderr
    counts = json.loads(done.stdout)["counts"]
    assert counts["async step"] > ANSWER
    if set_up is ON_CUDA:
        assert counts["graph replay"] > ANSWER

    capture = kvforensics.open(tmp_path / "capture")
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 2 * PAGE]])]
    assert capture.coverage.gaps.sum() == 0
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)
