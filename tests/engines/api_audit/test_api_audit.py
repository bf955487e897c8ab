"""`kvforensics audit-api` on the real engines. With `-rP`, the tests print what it said."""

import pytest

from tests.engines.api_audit import endpoints
from tests.engines.audit.deployments import worded_model
from tests.engines.isolation import isolated
from tests.engines.vllm.engine import MODELS

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "engine", [pytest.param("sglang", marks=pytest.mark.sglang), pytest.param("vllm", marks=pytest.mark.vllm)]
)
def test_an_unfaulted_engine_shares_its_cache_and_honours_salts(tmp_path, engine):
    status, result, printed = isolated(endpoints.unfaulted, tmp_path, engine, worded_model(tmp_path))
    print(printed)
    assert (status, result["stopped"], result["hazards"]) == (3, None, ["cross-tenant-hit"])
    assert (result["server"]["request_format"]["api"], result["server"]["context_length"]) == ("chat", 512)
    hits = [result["measurements"][name]["hits"] for name in ("own_cache", "cross_tenant", "same_salt", "cross_salt")]
    assert hits == [3, 3, 3, 0]


@pytest.mark.vllm  # for its copy of the real model
def test_a_real_model_repeats_the_marker_that_a_wrong_hit_gave_it(tmp_path):
    before, after = isolated(endpoints.before_and_after_a_wrong_hit, tmp_path, MODELS / "real")
    print(before[2], after[2])
    assert (before[0], before[1]["stopped"], before[1]["server"]["accepts_salt"]) == (3, None, False)
    status, result, _ = after
    assert (status, result["verdict"]) == (1, "leak")
    roles = {each["id"]: each["role"] for each in result["log"]}
    # Only that request shares more than a page with a prompt whose marker is not its own.
    assert {roles[each["reader"]["id"]] for each in result["leaks"]} == {"diverging"}
