"""`make gpu-check` passes only if its parts really ran on a GPU."""

import os
import sys

import pytest

from tests.gpu_check import check
from tests.support import ROOT, run

SKIPPED = 'import pytest\ndef test_one(): pass\ndef test_other(): pytest.skip("needs a GPU")\n'


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails():
    done = run("make", "gpu-check", f"PYTHON={sys.executable}", cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode != 0
    assert "NO GPU" in done.stderr
    assert "passed" not in done.stdout


def test_without_wheels_it_names_the_target_that_fetches_them(tmp_path):
    done = run(sys.executable, check.__file__, tmp_path, "--rehearse")
    assert done.returncode == check.CANNOT_RUN
    assert "make gpu-wheels" in done.stderr


@pytest.mark.slow
def test_a_test_that_is_skipped_for_want_of_a_gpu_fails_the_check(tmp_path):
    (tmp_path / "test_some.py").write_text(SKIPPED)
    part = check.Part("", "pytest", [str(tmp_path / "test_some.py")], 1)
    assert check.check(part, dict(os.environ), 300, tmp_path / "report.xml", on_gpu=True) == "1 tests found no GPU"


def test_a_part_that_fails_or_hangs_is_reported():
    assert check.run(["sh", "-c", "exit 3"], dict(os.environ), 300) == "exit status 3"
    assert check.run(["sleep", "300"], dict(os.environ), 0) == "out of time"
