"""`kvforensics.first_hour`, and its answer as the terminal and a notebook show it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kvforensics.analysis.capture import PathLike
from kvforensics.analysis.views.scope import table_lines
from kvforensics.events.model import Record
from kvforensics.no_capture.estimate import Engine, FirstHourEstimate, SuspectLeak, estimate
from kvforensics.text import counted, printable

LABEL = "ESTIMATE"


class Item(NamedTuple):
    title: str
    lines: list[str]


Block = str | Item | pd.DataFrame


class FirstHour(FirstHourEstimate):
    """What `kvforensics.first_hour` returns. It has no text of any request."""

    @property
    def headline(self) -> str:
        parts = []
        if self.version:
            parts.append(f"{counted(len(self.leaks), 'published leak')} may apply to {self.engine} {self.version}")
        if self.answers:
            repeating = counted(self.echoes["row"].nunique(), "answer")
            parts.append(f"{repeating} of {self.answers:,} repeated rare text that only another tenant had sent")
        if len(self.widespread):
            parts.append(f"{self.widespread['row'].nunique():,} repeated such text that many tenants got")
        return f"{'; '.join(parts) or 'nothing could be examined'}. None of this is proved, and it clears nobody."

    def blocks(self) -> Iterator[Block]:
        """Lines of text and tables, below the headline."""
        if not self.version:
            yield "Which published leaks apply is not known: give the engine's version, with --vllm or --sglang."
        for suspect in self.leaks:
            yield from _leak_blocks(suspect)
        if len(self.echoes):
            yield "These answers repeat another tenant's prompt. Read each from character `start` to `stop`."
            yield self.echoes
        if len(self.widespread):
            yield "These repeat text that one tenant had sent and three or more got: a stock phrase, or a wide leak."
            yield self.widespread
        if not self.answers:
            yield "No answers were compared: that needs a log with texts. Name them with --column prompt= and answer=."
        elif self.echoes.empty and self.widespread.empty:
            yield "No answer repeats, word for word, text that only one other tenant had sent."
            yield "A paraphrase, a short secret or text that was first in another answer would not be seen."
        yield from (f"Note: {note}." for note in self.notes)
        yield "To prove it or rule it out, restart the engine under the recorder. Add --guard to stop leaks too:"

    def to_dict(self) -> Record:
        """What `first-hour --json` prints."""
        leaks = [
            vars(each)
            | {"leak": vars(each.leak), "responses": None if each.responses is None else _records(each.responses)}
            for each in self.leaks
        ]
        tables = {"echoes": _records(self.echoes), "widespread": _records(self.widespread)}
        return {"schema": 1, **vars(self), "leaks": leaks, **tables}

    def __repr__(self) -> str:
        lines = [f"{LABEL}  {self.headline}", ""]
        for block in self.blocks():
            if isinstance(block, Item):
                lines += [block.title, *(f"    {line}" for line in block.lines)]
            else:
                lines += [block] if isinstance(block, str) else [*table_lines(block), ""]
        return "\n".join(map(printable, [*lines, f"    {self.command}"]))


def _records(table: pd.DataFrame) -> list[Record]:
    records: list[Record] = json.loads(table.to_json(orient="records", date_format="iso"))
    return records


def _leak_blocks(suspect: SuspectLeak) -> Iterator[Block]:
    leak = suspect.leak
    condition = "" if suspect.is_certain else f"with {leak.needs}, "
    lines = [f"Fixed by {leak.fixed_in}: {leak.remedy}.", *_who_met_it(suspect)]
    yield Item(f"Published leak: {condition}{leak.title} ({leak.source}).", lines)
    if suspect.responses is not None and len(suspect.responses):
        yield suspect.responses


def _who_met_it(suspect: SuspectLeak) -> Iterator[str]:
    if suspect.responses is None:
        yield f"Any response may have met it, as {suspect.trigger}."
        return
    undecided = f"; for {suspect.undecided:,} more, the log does not say" if suspect.undecided else ""
    yield f"{counted(len(suspect.responses), 'response')} met its trigger ({suspect.trigger}){undecided}."
    if len(suspect.responses):
        yield "They may have read the data of any tenant that was served since the engine started."


def first_hour(
    gateway_log: PathLike | None = None,
    *,
    sglang: str | None = None,
    vllm: str | None = None,
    flags: str = "",
    log: PathLike | None = None,
    pool_size: int | None = None,
    columns: Mapping[str, str] | None = None,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> FirstHour:
    """What can be said with no capture. `sglang` or `vllm` is the engine's version, and `log` its start-up log."""
    engine = Engine(sglang, vllm, flags, Path(log).expanduser() if log else None, pool_size)
    path = Path(gateway_log) if gateway_log else None
    return FirstHour(**vars(estimate(engine, path, columns, time_zone, date_order)))
