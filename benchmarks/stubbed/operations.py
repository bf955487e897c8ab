"""The probe's torch calls outside its kernels: which of them would be a launch on a GPU, and which a sync."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.stubbed.meter import PROBE, meter

_READS = ("tolist", "numpy", "cpu", "__array__")
_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2")


def _memory(values: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


class Operations:
    def __init__(self) -> None:
        # Inputs and results are kept, so that no two share an address.
        self._seen: list[tuple[str, Any, Any]] = []

    @contextmanager
    def watched(self) -> Iterator[None]:
        seen = self._seen

        class Methods(TorchFunctionMode):
            """Those that do nothing on a CPU, and so reach no operator."""

            def __torch_function__(self, method: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if meter.account == PROBE and method.__name__ in _READS:
                    seen.append(("syncs", args[0], None))
                elif meter.account == PROBE and method is Tensor.to and isinstance((*args, None)[1], torch.device):
                    seen.append(("launches", None, None))
                return method(*args, **kwargs or {})

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **kwargs or {})
                name = operator.overloadpacket.__name__
                # In inference mode, an operator that may return its input arrives undecomposed.
                idle = not operator._schema.is_mutable and _memory(result) & _memory(args)
                if meter.account == PROBE and not idle and "empty" not in name:
                    waits = name in (*_WAITS, "item") or (name == "index" and any(map(_is_mask, args[1])))
                    seen.append(("syncs" if waits else "launches", args, result))
                return result

        with Methods(), Operators():
            yield

    def take(self, on_host: Iterable[Tensor]) -> Counter[str]:
        """Any tensor is taken to be the device's, but for these and what is computed from them alone."""
        host = _memory(list(on_host))
        counts = Counter[str]()
        for kind, inputs, result in self._seen:
            if (used := _memory(inputs)) and used <= host:
                host |= _memory(result)
            else:
                counts[kind] += 1
        self._seen.clear()
        return counts
