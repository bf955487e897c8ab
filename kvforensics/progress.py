"""A bar on standard error for work that turns out to be long. Only a terminal or a notebook gets one."""

import sys
from typing import Any

from tqdm import tqdm

DELAY_SECONDS = 1.5


def bar(what: str, total: int | None, unit: str, shown: bool = True) -> "tqdm[Any]":
    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return tqdm(
        desc=what,
        total=total,
        unit=unit,
        unit_scale=total is None or total > 10_000,
        delay=DELAY_SECONDS,
        mininterval=0.25,
        leave=False,
        disable=not (shown and watched),
    )


tqdm.monitor_interval = 0  # else it leaves a thread behind
