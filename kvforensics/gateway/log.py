"""A gateway's request log, as it was read."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from kvforensics.errors import BadInput
from kvforensics.gateway.columns import is_request_id, quote_all
from kvforensics.gateway.lifetimes import Lifetimes, lifetimes

ID_COLUMNS = ("request", "gateway_id")
_MIN_ID_LENGTH = 8  # a shorter one could be in an unrelated column by chance


@dataclass(frozen=True, repr=False, eq=False)
class GatewayLog:
    rows: pd.DataFrame  # our columns, then the log's others as text under their own headers; empty is NA
    headers: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the header of each of our columns
    chosen: dict[str, str] = field(default_factory=dict)  # the headers that the user named
    problems: dict[str, str] = field(default_factory=dict)  # why one of our columns was left out
    notes: list[str] = field(default_factory=list)  # what was assumed or skipped
    time_notes: list[str] = field(default_factory=list)  # the same, for those who use the times
    zoneless: dict[str, pd.Index] = field(default_factory=dict)  # by column, the rows that were taken as UTC
    time_may_be_end: bool = False  # `ended` was made from a duration and a time that may itself be the end

    @property
    def all_notes(self) -> list[str]:
        zone_notes = [
            f"times in column {header!r} name no zone, and were taken as UTC; if not, give --time-zone"
            for name, header in self.sources.items()
            if name in self.zoneless
        ]
        return [*self.notes, *self.time_notes, *zone_notes, *self.problems.values()]

    @property
    def has_ids(self) -> bool:
        return any(name in self.rows for name in ID_COLUMNS)

    @cached_property
    def lifetimes(self) -> Lifetimes:
        return lifetimes(self.rows, self.time_may_be_end)

    def with_rows(self, rows: pd.DataFrame) -> "GatewayLog":
        return replace(self, rows=rows)

    def in_zone(self, offset: int) -> "GatewayLog":
        """With the times that name no zone taken to be so many seconds ahead of UTC."""
        moved = {
            name: self.rows[name].mask(self.rows.index.isin(rows), self.rows[name] - pd.Timedelta(seconds=offset))
            for name, rows in self.zoneless.items()
        }
        return replace(self, rows=self.rows.assign(**moved), zoneless={})

    def shared_ids(self, known: set[str]) -> pd.Series:
        """The engine's id of each row that has one of the `known`. A gateway's id counts if the row has no other."""
        both = self.rows.reindex(columns=ID_COLUMNS).astype("string[pyarrow]")
        ids = both["request"].fillna(both["gateway_id"])
        return ids[ids.isin(known)]

    @property
    def other_id_headers(self) -> list[str]:
        """The further columns that name a request, such as `litellm_call_id`."""
        return [header for header in self.rows.columns if header not in ID_COLUMNS and is_request_id(header)]

    def with_engine_ids(self, known: set[str]) -> "GatewayLog":
        """If `request` has none of the `known` ids and another column has, it was really the gateway's own id."""
        rows = self.rows
        if "request" in self.chosen or len(self.shared_ids(known)):
            return self
        distinctive = {name for name in known if len(name) >= _MIN_ID_LENGTH}
        counts = {header: rows[header].isin(distinctive).sum() for header in self.other_id_headers}
        if "gateway_id" in rows:
            counts["gateway_id"] = rows["gateway_id"].isin(known).sum()
        if not any(counts.values()):
            return self
        best = max(counts, key=counts.__getitem__)
        moved = {"request": rows[best]}
        if "request" in rows:
            moved["gateway_id" if best == "gateway_id" or "gateway_id" not in rows else "log.id"] = rows["request"]
        note = f"the engine's ids are taken from column {self.sources.get(best, best)!r}, which has the capture's"
        return replace(self, rows=rows.assign(**moved), notes=[*self.notes, note])

    def require(self, *names: str) -> None:
        """Refuse a log that has none of these columns, saying why and what to do."""
        if not any(name in self.rows for name in names):
            self.refuse_unreadable(*names)
            raise BadInput(self.lack_of(*names))

    def lack_of(self, *names: str) -> str:
        return (
            f"the log has no column for {' or '.join(names)}; its headers are {quote_all(self.headers)}. "
            f"Name one with --column {names[0]}=HEADER"
        )

    def refuse_unreadable(self, *names: str) -> None:
        """Raise if the log has one of these optional columns, but it is ambiguous or cannot be parsed."""
        for name in names:
            if name in self.problems:
                raise BadInput(self.problems[name])
