"""From paths to checked parts."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from kvforensics.analysis.fleet import checking, intake, memo
from kvforensics.errors import BadInput
from kvforensics.gateway.values import moment_or_ago

Time = str | float | datetime


class Reading(NamedTuple):
    trace: bool = True
    since: Time | None = None
    until: Time | None = None
    jobs: int | None = None
    scheduler: str | None = None
    memo: Literal["keep", "recall"] | None = None  # what is recalled is kept too


def window(since: Time | None, until: Time | None) -> tuple[float, float]:
    first = -math.inf if since is None else moment_or_ago(since)
    last = math.inf if until is None else moment_or_ago(until)
    if first > last:
        raise BadInput("--since is later than --until; swap them")
    return first, last


def read(paths: Sequence[Path], how: Reading) -> checking.Checked:
    if how.jobs is not None and (how.jobs < 1 or how.scheduler):
        raise BadInput("--jobs is a number of processes on this machine, from 1; give it or --scheduler, not both")
    taken = intake.take(paths, *window(how.since, how.until))
    if not taken.segments:
        raise taken.refusals[0]
    place = memo.place(taken) if how.memo else None
    if place and how.memo == "recall" and (recalled := memo.recall(place)):
        return recalled
    checked = checking.check(taken, how.trace, how.jobs, how.scheduler)
    damage = next((each.damage for each in taken.segments if each.damage), None)
    if damage and not any(request.reads for part in checked.parts for request in part.results.requests.values()):
        raise damage  # nothing could be analysed
    if place:
        memo.keep(place, checked)
    return checked
