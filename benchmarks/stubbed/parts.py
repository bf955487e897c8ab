"""Where the probe's host time goes, and what any call costs once the engine's step has emptied the caches."""

import contextlib
import pickle
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch

from benchmarks.stubbed.meter import ENCODING, LAUNCHING, meter
from kvforensics.probe.device.buffers import DeviceBuffers
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.step.recorder import StepRecorder
from kvforensics.probe.transport.source import EventSource

_TENSOR = torch.arange(256, device="cpu")


@contextlib.contextmanager
def metered_apart() -> Iterator[None]:
    """What is left to the probe's own account is then its hooks and adapter."""
    from kvforensics.probe.device.kernels.triton_ops import TritonOps

    parts = {
        LAUNCHING: [(StepRecorder, "record"), (DeviceBuffers, "download"), (TritonOps, "pack_rows")],
        ENCODING: [(DeviceToHostQueue, "poll"), (EventSource, "_send")],
    }
    with contextlib.ExitStack() as patches:
        for account, methods in parts.items():
            for owner, name in methods:
                patches.enter_context(mock.patch.object(owner, name, meter.metered(account, getattr(owner, name))))
        yield


def _ten_calls() -> float:
    """Of the plainest that the probe makes, on one number a request. Returns microseconds."""
    started = time.perf_counter_ns()
    _TENSOR.data_ptr()
    _TENSOR.stride()
    values = _TENSOR.numpy().copy()
    np.count_nonzero(values + 1 != values)
    pickle.dumps(np.concatenate([values, values]).tobytes())
    return (time.perf_counter_ns() - started) / 1000


def time_reference_calls() -> dict[str, float]:
    return {"cold": _ten_calls(), "warm": min(_ten_calls() for _ in range(3))}
