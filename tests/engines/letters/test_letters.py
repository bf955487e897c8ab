"""On real servers, each tenant's letter is true."""

import re

import pytest

import kvforensics
from tests.engines.audit import deployments
from tests.engines.isolation import isolated
from tests.engines.letters import on_call

pytestmark = pytest.mark.engine


def letters(folder):
    capture = kvforensics.open(folder, trace=False)
    headings = {}
    for tenant in capture.tenants.tenant.dropna():
        kvforensics.export_tenant(capture, tenant, letter := folder.with_name(f"{folder.name}-{tenant}.md"))
        headings[tenant] = re.findall(r"\*\*(.+?)\*\*", letter.read_text())[-1]  # of its own data
    return headings


@pytest.mark.parametrize(
    "engine", [pytest.param("sglang", marks=pytest.mark.sglang), pytest.param("vllm", marks=pytest.mark.vllm)]
)
def test_from_an_alert_to_letters_after_a_restart_rotation_and_a_full_disk(tmp_path, engine):
    ids = isolated(on_call.incident, tmp_path, engine, deployments.worded_model(tmp_path))
    assert (tmp_path / "victims").read_text().split() == ["48", "48"]

    assert letters(tmp_path / "first") == {"acme": "Exposed", **dict.fromkeys(("beta", "early", "steady"), "Ruled out")}
    first = kvforensics.open(tmp_path / "first", trace=False)
    assert first.gaps.empty
    outcomes = [first.explain(ids[tenant]).outcomes for tenant in ("acme", "beta", "early")]
    assert outcomes == [["was-read"], ["read-another"], ["clean"]]

    full = letters(tmp_path / "disk-full")
    assert (full["acme"], full["steady"]) == ("Exposed", "Possibly exposed")
    assert full.get("cedar") != "Ruled out"

    for name in ("recovered", "flight"):
        after = letters(tmp_path / name)
        assert {tenant for tenant, heading in after.items() if heading == "Exposed"} == {"acme", "cedar"}
        assert (after["late"], after["steady"]) == ("Ruled out", "Possibly exposed")
        assert "read-another" in kvforensics.open(tmp_path / name, trace=False).explain(ids["delta"]).outcomes
