"""Numpy in place of the Triton kernel that applies vLLM's staged writes, such as a step's new block ids.

On a GPU it is one launch. Interpreted, it takes half of the host's time, and the host would bound the step.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu import buffer_utils

from benchmarks.stubbed.meter import UNCOUNTED, meter


def _apply_writes(num_writes: int, output: Any, stride: int, *staged: Any, MULTI_GROUP: bool, **_: int) -> None:
    assert not MULTI_GROUP, "the stub model has one cache group"
    rows, starts, contents, cu_lens = (tensor.numpy() for tensor in staged[:4])
    cells = output.view(-1).numpy()
    begin = 0
    for row, start, end in zip(*(array[:num_writes].tolist() for array in (rows, starts, cu_lens)), strict=True):
        first = row * stride + start
        cells[first : first + end - begin] = contents[begin:end]
        begin = end


_launch = meter.metered(UNCOUNTED, _apply_writes)


class _Kernel:
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(_launch, grid[0])


def install() -> None:
    buffer_utils._apply_write_kernel = _Kernel()
