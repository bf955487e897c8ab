"""What each CUDA graph was captured with. A replay runs no Python, and leaves the backend's metadata stale."""

import contextlib
import functools
import weakref
from typing import Any

from kvforensics.engines.sglang.backends import Prepared, Unread

_captured: "weakref.WeakKeyDictionary[Any, dict[int, Prepared]]" = weakref.WeakKeyDictionary()


def watch_captures(runner_class: Any) -> None:
    """Graphs are captured before there is a session. Only references are taken, and outside the capture."""
    capture_one_shape = runner_class.capture_one_shape

    @functools.wraps(capture_one_shape)
    def watched(runner: Any, size: int, *args: Any, **kwargs: Any) -> Any:
        result = capture_one_shape(runner, size, *args, **kwargs)
        with contextlib.suppress(Exception):  # its replays become a gap
            _captured.setdefault(runner, {}).pop(size, None)
            _captured[runner][size] = Prepared(runner.attn_backend, runner.capture_forward_mode, for_replays=True)
        return result

    runner_class.capture_one_shape = watched


def replayed(runner: Any) -> Prepared:
    if runner.bs not in _captured.get(runner, ()):
        raise Unread("a CUDA graph was captured unseen, so its block table is not read")
    return _captured[runner][runner.bs]
