"""The Triton kernels, under the interpreter, on real engines and their caches."""

import pytest

import kvforensics
from tests.engines.sglang import features
from tests.engines.sglang import servers as sglang
from tests.engines.sglang.test_features import STALE_COPY, check
from tests.engines.sglang.test_incident import both_sides
from tests.engines.transformers.plans import PAGE, command
from tests.engines.transformers.test_faults import STALE_ROW
from tests.engines.vllm import engine as vllm
from tests.support import ROOT, cli, found, run

pytestmark = pytest.mark.engine
KERNELS = {"KVFORENSICS_KERNELS": "triton", "TRITON_INTERPRET": "1"}
NO_KERNELS = "Triton kernels cannot be used"


def test_a_stale_row_in_transformers(tmp_path):
    plan = STALE_ROW | {"stand_ins": ["flash_kernel", "slow_device"]}
    process = cli("capture", "-o", tmp_path / "capture", "--", *command(tmp_path, plan), env=KERNELS)
    assert process.returncode == 0 and NO_KERNELS not in process.stderr, process.stderr
    capture = kvforensics.open(tmp_path / "capture")
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 2 * PAGE]])]
    assert capture.gaps.empty
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)


@pytest.mark.parametrize(
    ("rig", "release", "script", "caches"),
    [
        pytest.param(sglang, "1.0.1", "cache_classes.py", 5, marks=pytest.mark.sglang, id="sglang"),
        pytest.param(vllm, vllm.NEW, "cache_layouts.py", 48, marks=pytest.mark.vllm, id="vllm"),
    ],
)
def test_the_kernel_agrees_with_torch_on_the_engines_own_caches(rig, release, script, caches):
    settings = rig.environment(release)
    settings["PYTHONPATH"] += f":{ROOT}"
    process = run(rig.RIG / "bin/python", "-m", "tests.engines.both_hashers", rig.SOURCES / script, env=settings)
    assert process.stdout.endswith(f"\n{caches} of {caches}\n"), process.stdout + process.stderr


@pytest.mark.sglang
def test_a_stale_copy_under_a_graph_with_glms_layout_in_sglang(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFORENSICS_KERNELS", "triton")
    sglang.isolated(features.traffic, tmp_path, "1.0.1", "sparse dsa graphs late", None, 0)
    check(both_sides(tmp_path), STALE_COPY)
    assert NO_KERNELS not in (tmp_path / "server.log").read_text()
