"""What each decode CUDA graph was captured with. A replay runs no Python, and leaves the backend's metadata stale."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from kvforensics.engines.sglang.backends import BackendMetadata, UnreadableTable
from kvforensics.events.gap_reasons import GapReason

# By graph runner and batch size.
_captured: "weakref.WeakKeyDictionary[Any, dict[int, BackendMetadata]]" = weakref.WeakKeyDictionary()


def capture_one_shape(original: Callable[..., Any], runner: Any, size: int, *args: Any, **kwargs: Any) -> Any:
    """Graphs are captured before there is a session. This only takes references, once the capture is over."""
    result = original(runner, size, *args, **kwargs)
    with contextlib.suppress(Exception):  # its replays become a gap
        _captured.setdefault(runner, {}).pop(size, None)
        _captured[runner][size] = BackendMetadata(runner.attn_backend, runner.capture_forward_mode, for_replays=True)
    return result


def replayed_metadata(runner: Any) -> BackendMetadata:
    if runner.bs not in _captured.get(runner, ()):
        raise UnreadableTable(GapReason.DECODE_GRAPH_UNREAD.message())
    return _captured[runner][runner.bs]
