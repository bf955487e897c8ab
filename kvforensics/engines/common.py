"""What the adapters share. Each names a request by the number that `Probe.add_request` gave it."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.settings import Settings
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.hook_points import HookedRelease
from kvforensics.probe.transport.client import cannot_guard as cannot_guard
from kvforensics.probe.transport.client import report_unrecorded
from kvforensics.probe.transport.refusal import GuardRefused

_LRU_ENTRIES = 1 << 16


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method with `wrapper(original, *args, **kwargs)`. Unlike a hook, it must catch its own errors.

    Make `original` and the instance positional-only in `wrapper`, so that no keyword of the engine's clashes with them.
    """
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, method, wrapped)


def try_start(release: HookedRelease, start: Callable[[Any], str | None], target: Any) -> None:
    """Call `start(target)`, which returns why the engine cannot be recorded, or None.

    The engine goes on either way, except under `--guard strict`.
    """
    try:
        why = start(target)
    except GuardRefused:
        raise
    except Exception as error:
        why = GapReason.SETUP_UNKNOWN.message(engine=f"{release.title} {release.version}", error=describe_error(error))
    if why:
        report_unrecorded(release.title.lower(), why)


def recording_settings() -> Settings | None:
    """For a front end. None on standby, where nothing is hashed."""
    try:
        address = Settings.from_environment()
        settings = address.published() if address else None
    except (OSError, ValueError, TypeError):
        return None
    return settings if settings and settings.recording else None


def source_info(engine: str, version: str) -> dict[str, Any]:
    return {"engine": engine, "version": version, "torch": torch.__version__}


def host_pool(device_pool: KVPool, slots: int) -> KVPool:
    """Offloaded KV is not fingerprinted. A wrong byte shows when it is loaded back to the device."""
    page = device_pool.page
    return KVPool(f"{device_pool.name}-host", slots, page, stride=page, recurrent=device_pool.recurrent)


def describe_memory(*tensors: torch.Tensor) -> list[object]:
    """Equal for views of the same memory. Engines make new views in every step, so the objects cannot be compared."""
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def lru_put(cache: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _LRU_ENTRIES:
        cache.popitem(last=False)
