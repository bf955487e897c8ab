"""Real engines, recorded by the Triton kernels under the interpreter. Each has a fault for them to find."""

import pytest

import kvforensics
from tests.engines.sglang.test_features import STALE_COPY, check, served
from tests.engines.transformers.plans import PAGE, command
from tests.engines.transformers.test_faults import STALE_ROW
from tests.support import cli, found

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


@pytest.mark.sglang
def test_a_stale_copy_under_a_graph_with_glms_layout_in_sglang(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFORENSICS_KERNELS", "triton")
    check(served(tmp_path, "1.0.1", "sparse dsa graphs late")[0], STALE_COPY)
    assert NO_KERNELS not in (tmp_path / "server.log").read_text()
