"""The probe's functions that a GPU would run, and what the probe asks of the device."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.stubbed.meter import PROBE, TENSORS, meter
from kvforensics.probe.hashing import Hasher
from kvforensics.probe.tables import Comparison

counts = Counter[str]()
_SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "unique")


def install() -> None:
    meter.patch(TENSORS, Comparison, "changed")
    meter.patch(TENSORS, Hasher, "fingerprints")


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if meter.account in (PROBE, TENSORS) and not operator.is_view and "empty" not in name:
            counts["syncs" if name in _SYNCS else "launches"] += 1
            counts["bytes"] += result.nbytes if isinstance(result, torch.Tensor) else 0
        return result
