"""Under `audit`, makes a transfer, save or load late when the audit asks for it. A recording never loads this.

Only what already runs beside the engine's steps is held back: work on a background thread, and a NIXL transfer that the
engine polls. So each order of events that results can also occur with a slow network or disk.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from kvforensics.engines.common import wrap
from kvforensics.events import delays
from kvforensics.events.delays import LOAD, SAVE, TRANSFER

# By class: the methods that run on a background thread.
_ON_THREADS = {
    "MooncakeKVManager": {"send_kvcache": TRANSFER, "send_kvcache_slice": TRANSFER},
    "HiCacheController": {"_page_backup": SAVE, "_page_transfer": LOAD},
    "HybridCacheController": {"_page_backup": SAVE, "_page_transfer": LOAD},
    "MooncakeConnectorWorker": {"_send_blocks": TRANSFER},
    "KVCacheStoreSendingThread": {"_handle_request": SAVE},
    "KVCacheStoreRecvingThread": {"_handle_request": LOAD},
}
_POLL_SECONDS = 0.005


def _path(name: str) -> str:
    return os.path.join(os.environ[delays.VARIABLE], name)


def _claim(kind: str) -> float | None:
    """If this operation is to be late: the time until which it may be held."""
    try:
        os.rename(_path(kind), _path(delays.HELD))
    except OSError:
        return None
    return time.monotonic() + delays.MAX_SECONDS


def _is_held(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() < deadline and os.path.exists(_path(delays.HELD))


def _run_late(kind: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    deadline = _claim(kind)
    while _is_held(deadline):
        time.sleep(_POLL_SECONDS)
    return original(*args, **kwargs)


class _LateNixlTransfers:
    """A held transfer is reported as in progress, and is posted when the engine polls it after its release."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[float, Callable[[], str]]] = {}  # by the handle's id()

    def transfer(self, original: Callable[..., str], agent: Any, handle: Any, /, *args: Any, **kwargs: Any) -> str:
        post = partial(original, agent, handle, *args, **kwargs)
        if (deadline := _claim(TRANSFER)) is None:
            return post()
        self._held[id(handle)] = deadline, post
        return "PROC"

    def check_xfer_state(self, original: Callable[..., str], agent: Any, handle: Any, /) -> str:
        if held := self._held.get(id(handle)):
            deadline, post = held
            if _is_held(deadline):
                return "PROC"
            del self._held[id(handle)]
            return post()
        return original(agent, handle)

    def release_xfer_handle(self, original: Callable[..., None], agent: Any, handle: Any, /) -> None:
        self._held.pop(id(handle), None)  # NIXL cancels a transfer that it can
        original(agent, handle)


def install(module: ModuleType) -> None:
    for class_name, methods in _ON_THREADS.items():
        owner = getattr(module, class_name, None)
        for method, kind in methods.items():
            if hasattr(owner, method) and owner.__module__ == module.__name__:
                wrap(owner, method, partial(_run_late, kind))
    if hasattr(module, "nixl_agent"):
        late = _LateNixlTransfers()
        for method in ("transfer", "check_xfer_state", "release_xfer_handle"):
            wrap(module.nixl_agent, method, getattr(late, method))
