"""Each test of a tensor operation runs with numpy, torch and Triton, on the CPU and on a GPU where there is one."""

import os

import pytest
import torch
from packaging.version import Version

from kvforensics.probe.device import buffers

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def mend_interpreter():
    """Before 3.7, Triton's interpreter takes `int()` of an array of one element, which new releases of numpy refuse."""
    import triton
    from triton.runtime import interpreter

    if Version(triton.__version__) >= Version("3.7"):
        return
    patch = interpreter._patch_lang_tensor

    def mended(tensor, *scope):
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = mended


if INTERPRETED:
    mend_interpreter()


@pytest.fixture(params=["cpu", "cpu-torch", "cpu-triton", "cuda-torch", "cuda-triton"])
def memory(request, monkeypatch, capsys):
    """A new `DeviceBuffers`, with the operations that the parameter names."""
    device, _, kernels = request.param.partition("-")
    if device == "cuda" and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if request.param == "cpu-triton" and not INTERPRETED:
        pytest.skip("test_kernels.py runs this under Triton's interpreter")
    monkeypatch.setenv(buffers.KERNELS_VARIABLE, kernels)
    monkeypatch.setenv(buffers.SHADOW_MIB_VARIABLE, "1")
    monkeypatch.setattr(buffers, "_buffers", {})
    memory = buffers.device_buffers(torch.device(device))
    assert hasattr(memory.ops, "working") == (kernels == "triton"), capsys.readouterr().err
    yield memory
    assert getattr(memory.ops, "working", True), capsys.readouterr().err
