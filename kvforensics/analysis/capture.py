"""`kvforensics.open`: one object from which every answer is reached."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis, analyze
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.options import LoadOptions, Time
from kvforensics.analysis.requests import block_tables, context, explanation, lineage
from kvforensics.analysis.reveal import Revelation, reveal
from kvforensics.analysis.slots import health, history, tensors
from kvforensics.analysis.tenants import exposure, notification
from kvforensics.analysis.tenants.earlier_senders import possible_senders, senders_of_unseen
from kvforensics.analysis.views import display, frames, terminal
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array

PathLike = str | os.PathLike[str]


class Capture:
    """A checked capture. A request is named by its id or, where ids repeat, by its number in `requests`."""

    def __init__(
        self,
        *paths: PathLike,
        tenants: PathLike | None = None,
        columns: Mapping[str, str] | None = None,
        trace: bool = True,
        since: Time | None = None,
        until: Time | None = None,
        jobs: int | None = None,
        scheduler: str | None = None,
        _memo: Literal["keep", "recall"] | None = None,
    ) -> None:
        if not paths:
            raise BadInput("give at least one capture folder or .h5 file")
        options = LoadOptions(tenants, dict(columns or {}), trace, since, until, jobs, scheduler, _memo)
        self._adopt(analyze([Path(path).expanduser() for path in paths], options))

    @classmethod
    def of(cls, analysis: Analysis) -> "Capture":
        capture = cls.__new__(cls)
        capture._adopt(analysis)
        return capture

    def _adopt(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.paths = analysis.paths
        self._log, self._columns, self._options = analysis.options.log, analysis.options.columns, analysis.options.flags
        self._attribution, self._parts, self._files = analysis.attribution, analysis.streams, analysis.files
        self._recorded, self._ranks, self._responses = analysis.recorded_streams, analysis.index, analysis.index
        self._requests, self._coverage, self._doubts = analysis.requests, analysis.coverage, analysis.doubts
        self._clearing, self._devices, self._summary = analysis.clearing, analysis.gpus, analysis.summary

    @property
    def verdict(self) -> str:
        """`leak`, `corrupt`, `inconclusive` or `clean`."""
        return str(self._summary["verdict"])

    def to_dict(self) -> dict[str, Any]:
        """What `analyze --json` prints."""
        return self._summary.to_dict()

    def __repr__(self) -> str:
        return terminal.summary_text(self._summary)

    def _repr_html_(self) -> str:
        return display.summary_html(self._summary)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Each request's own verdict, the positions it rests on, and whether others read its KV (`exposed`)."""
        return frames.requests(self._requests)

    @cached_property
    def findings(self) -> pd.DataFrame:
        return frames.findings(self._summary)

    @cached_property
    def hazards(self) -> pd.DataFrame:
        return frames.hazards(self._summary)

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """For each pool, the witnesses that watched it and what they skipped."""
        return frames.coverage(self._summary)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        return frames.gaps(self._summary)

    @cached_property
    def devices(self) -> pd.DataFrame:
        """Samples of the GPUs, each true from `time` to `until`. What NVML did not tell is missing, never 0."""
        return frames.gpu_samples(self._devices)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        """The slots whose raw KV is stored, and when it was taken."""
        return frames.frame(
            (row for part in self._parts for row in tensors.stored(part)), "pool slots step time event dtype shape"
        )

    @cached_property
    def _exposures(self) -> list[dict[str, Any]]:
        return exposure.exposures(self._parts, self._ranks, self._requests, self._summary)

    @cached_property
    def _tenants(self) -> list[dict[str, Any]]:
        log = self._attribution
        tenant_of = log.tenant_of if log else None
        earlier = possible_senders(self._parts, self._summary["findings"], self._exposures, tenant_of)
        earlier |= senders_of_unseen(self._parts, *self._doubts.kv_in_doubt(), tenant_of)
        logged = log.tenants if log else ()
        return notification.tenants(self._requests, self._summary, self._clearing, self._exposures, earlier, logged)

    @cached_property
    def exposures(self) -> pd.DataFrame:
        """For each foreign read, each tenant that had sent some of the text."""
        return frames.exposures(self._exposures)

    @cached_property
    def tenants(self) -> pd.DataFrame:
        """Whom to notify: each tenant is exposed, possibly exposed, ruled out or unobserved."""
        return frames.tenants(self._tenants)

    @cached_property
    def _health(self) -> dict[str, health.PoolHealthHistory]:
        return {
            name: health.PoolHealthHistory(part, pool)
            for part in self._recorded
            for pool, name in part.pool_names.items()
        }

    @cached_property
    def health(self) -> pd.DataFrame:
        """For each pool: occupancy, hit ratio, time from release to reuse, and KV that no request holds."""
        return health.table(list(self._health.values()))

    def explain(self, request: str | int) -> explanation.Explanation:
        """For one request, by the engine's id or the gateway's: what it read, and whether its own text was read."""
        if not isinstance(request, str):
            request = str(self._responses.requests[self._number(request)]["request"])
        attempts = self._attribution.attempts(request) if self._attribution else []
        found = {each: self._responses.named(each) for each in attempts or [request]}
        return explanation.explain(request, found, self._summary, self._clearing, self._exposures_of)

    def _exposures_of(self, numbers: Collection[int]) -> list[dict[str, Any]]:
        if "_exposures" in vars(self):
            return self._exposures
        return exposure.exposures_of(numbers, self._parts, self._ranks, self._requests, self._summary)

    def reveal(self, finding: str, model: PathLike, case: PathLike) -> Revelation:
        """The text that a finding exposed. `model` is a folder or a hub name. The reveal is logged in `case`."""
        return reveal(self, finding, model, case)

    def witness(self, finding: str) -> pd.DataFrame:
        """The events that prove a finding, such as `"F1"`."""
        for each in self._summary["findings"]:
            if each["id"] == finding:
                return frames.witness(each)
        raise BadInput(f"there is no finding {finding!r}; `.findings` lists them")

    def lineage(self, request: str | int) -> pd.DataFrame:
        """Every run of slots that the request held, wrote or read, with who claimed it before and after."""
        lead = self._number(request)
        own = [each for each in self._summary["findings"] if lead in (each["reader_number"], each["writer_number"])]
        return pd.concat([lineage.lineage(*side, own) for side in self._sides(lead)], ignore_index=True)

    def context(self, request: str | int) -> pd.DataFrame:
        """Runs of the positions that the request read, with who wrote them and whether they were right."""
        return context.context(self._sides(self._number(request)), self._ranks, self._summary)

    def slot_history(self, slot: int, pool: str | None = None) -> pd.DataFrame:
        part, number = self._pool(pool)
        if not 0 <= slot < (size := part.results.pools[number].info["slots"]):
            raise BadInput(f"pool {part.pool_names[number]!r} has slots 0 to {size - 1}, not {slot}")
        return history.slot_history(part, number, slot)

    def block_table(self, request: str | int, step: int | None = None) -> pd.DataFrame:
        """The table that the kernel was given at the request's last step, or its last one up to `step`."""
        ranks = self._on_each_rank(self._number(request))
        return pd.concat([block_tables.block_table(*rank, step) for rank in ranks], ignore_index=True)

    def kv(self, slots: Iterable[int], pool: str | None = None, step: int | None = None) -> Array:
        """The slots' raw KV as last stored, up to `step`. It is as sensitive as the prompt."""
        return tensors.kv(*self._pool(pool), np.fromiter(slots, np.int64), step)

    def _on_each_rank(self, lead: int) -> list[tuple[CheckedStream, int]]:
        parts = {each: [part for part in self._parts if part.offset < each][-1] for each in self._ranks.records(lead)}
        return [(part, number - part.offset) for number, part in parts.items()]

    def _sides(self, lead: int) -> list[tuple[CheckedStream, int]]:
        """On each rank, and on both sides of a transfer."""
        ranks = self._on_each_rank(lead)
        senders = dict.fromkeys((part, part.results.requests[number].sender) for part, number in ranks)
        return [(part, number) for part, number in (*senders, *ranks) if number]

    def _number(self, request: str | int) -> int:
        if isinstance(request, str):
            named = self._responses.named(request)
            matches = [[each["number"] for each in named if each[key] == request] for key in ("request", "sequence")]
            if not any(matches):
                matches = [[each["number"] for each in named]]
        else:
            matches = [[request] if request in self._responses.requests else []]
        # A request that crossed from one engine to another is known by its receiving side.
        senders = {number for numbers in matches for number in numbers if self._responses.is_sender(number)}
        # One that is only remembered from before a checkpoint, or from another node, may be here in full as well.
        senders |= {
            number + part.offset
            for part in self._parts
            for number, each in part.results.requests.items()
            if each.carried and not each.reads
        }
        matches = [[each for each in numbers if each not in senders] or numbers for numbers in matches]
        number = next((numbers[0] for numbers in matches if len(numbers) == 1), None)
        if number is not None:
            return int(number)
        if several := next(filter(None, matches), None):
            raise BadInput(
                f"{len(several)} requests have the id {request!r}; give one of their numbers: {several[:10]}"
            )
        raise BadInput(f"there is no request {request!r}; `.requests` lists their ids, and their numbers as its index")

    def _pool(self, pool: str | None) -> tuple[CheckedStream, int]:
        pools = {name: (part, number) for part in self._recorded for number, name in part.pool_names.items()}
        if pool is None and len(pools) == 1:
            return next(iter(pools.values()))
        if pool is None or pool not in pools:
            raise BadInput(f"give one of these as the pool: {list(pools)}" if pools else "this capture has no pool")
        return pools[pool]


def open(
    *paths: PathLike,
    tenants: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    trace: bool = True,
    since: Time | None = None,
    until: Time | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Capture:
    """Check one or more captures, each a folder or one .h5 file. `tenants` is a gateway's request log.

    Without `trace` it takes less time and memory, and the first picture reads the capture again. With `since` or
    `until`, only the segments of that time are read. Many nodes are checked in `jobs` processes (by default, one for
    each core), or on the Dask cluster whose `scheduler` has that address.
    """
    return Capture(
        *paths, tenants=tenants, columns=columns, trace=trace, since=since, until=until, jobs=jobs, scheduler=scheduler
    )
