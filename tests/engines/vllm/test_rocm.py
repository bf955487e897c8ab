"""The block tables and page layouts of ROCm's attention backends."""

import pytest

from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.planted import CONTEXT, USUAL, check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


@pytest.mark.parametrize(
    ("model", "kernels", "backends"),
    [
        ("tiny", "rocm.attention", {"ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"}),
        ("latent", "rocm.latent_attention", {"ROCM_AITER_MLA"}),
    ],
    ids=["attention", "latent attention"],
)
def test_a_stale_row_is_found_and_the_rest_is_verified(tmp_path, model, kernels, backends):
    """With a wrong idea of a page's layout, each write would seem to corrupt the tokens beside it."""
    plants = {kernels: {}, "faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 1}}
    rounds = [[request("writer", prompt(1, 20), 1)], [request("reader", prompt(2, 20), 2)], *healthy()]
    served = script(tmp_path, NEW, rounds, model, 9, plants=plants, dtype="bfloat16", max_model_len=CONTEXT)
    assert served.noted() >= USUAL | backends
    check_only_findings(served, [("foreign-read", "stale-pointer", "reader", "writer", [[0, 16]])], "kv")
