"""The Triton kernels without a GPU: interpreted, and compiled for two."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_every_test_of_tensor_work_passes_with_the_kernels():
    """The interpreter is chosen when Triton is imported, so it needs a process of its own."""
    summary = python("pytest", "-q", "-x", "tests/probe", "-k", "cpu-triton", TRITON_INTERPRET="1")
    assert "passed" in summary and "skipped" not in summary


def test_they_compile_for_sm_80_and_sm_90_at_the_start_and_never_again(tmp_path):
    report = json.loads(python("tests.probe.compiling", "80", "90", TRITON_CACHE_DIR=str(tmp_path)))
    assert list(report) == ["80", "90"]
    for target, built in report.items():
        assert [name for name, _, _ in built["at start"]] == ["pack_rows", "diff_tables", *["fingerprint"] * 5]
        assert all(arch == int(target) and size for _, arch, size in built["at start"])
        assert built["later"] == []
        assert len(built["another release"]) == 1
