"""A bar on standard error for work that turns out to be long. Only a terminal or a notebook gets one."""

import sys
import threading
from typing import Any

from tqdm import tqdm

DELAY_SECONDS = 1.5


class _Bar(tqdm):  # type: ignore[type-arg]
    """Without tqdm's monitor thread, or its multiprocessing lock, which a killed worker would leak."""

    monitor_interval = 0
    _lock = threading.RLock()


def bar(what: str, total: int | None, unit: str, shown: bool = True) -> "tqdm[Any]":
    interactive = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return _Bar(
        desc=what,
        total=total,
        unit=unit,
        unit_scale=total is None or total > 10_000,
        delay=DELAY_SECONDS,
        mininterval=0.25,
        leave=False,
        disable=not (shown and interactive),
    )
