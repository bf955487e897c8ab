"""Each test of tensor work runs in every version of it, on the CPU and on a GPU where there is one."""

import os

import pytest
import torch

from kvforensics.probe import reserve

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu", "cpu-torch", "cpu-triton", "cuda-torch", "cuda-triton"])
def memory(request, monkeypatch, capsys):
    """The process's reserve, taken anew."""
    device, _, kernels = request.param.partition("-")
    if device == "cuda" and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if request.param == "cpu-triton" and not INTERPRETED:
        pytest.skip("test_kernels.py runs this under Triton's interpreter")
    monkeypatch.setenv(reserve.KERNELS, kernels)
    monkeypatch.setenv(reserve.SHADOW_MIB, "1")
    monkeypatch.setattr(reserve, "_reserves", {})
    memory = reserve.reserve(torch.device(device))
    assert hasattr(memory.work, "working") == (kernels == "triton"), capsys.readouterr().err
    yield memory
    assert getattr(memory.work, "working", True), capsys.readouterr().err
