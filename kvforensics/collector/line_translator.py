"""Turns an event file's lines into stored events: the routine ones as arrays, and the others one at a time."""

from pathlib import Path

import numpy as np

from kvforensics.collector.event_file import EventLine, LineBatch
from kvforensics.collector.line_columns import LineColumns, parse_columns
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.errors import BadInput
from kvforensics.events.model import DISCARDED, Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.runs import Array, gather_items
from kvforensics.events.settings import Settings
from kvforensics.store.column_writer import ColumnWriter
from kvforensics.store.layout import ROW, packed_runs

_MIN_LINES_FOR_COLUMNS = 64
_MIN_CHARACTERS_FOR_COLUMNS = 1 << 20  # a shorter file takes less time line by line than Arrow takes to load
_PARTS = 8  # of a batch with a line that Arrow cannot parse, such as a pool's, whose "slots" is no list


class LineTranslator:
    """The file is the capture's only source, so the parser's numbers for requests and pools are the capture's."""

    def __init__(self, path: Path, writer: ColumnWriter, tokens: bool) -> None:
        self.event_count = 0
        self._is_long = False
        self._path = path
        self._writer = writer
        self._keeps_tokens = tokens
        self._parser = PublicEventParser()
        self._ingested: list[Event] = []
        ingest = Ingest(Settings(tensors="none", tokens=tokens), self._ingested.append)
        ingest.start({"origin": "import"})
        self._source = SourceIngest(ingest, {"engine": "import"})
        self._write_ingested()

    def feed(self, batch: LineBatch) -> None:
        self._is_long = self._is_long or sum(map(len, batch.texts)) >= _MIN_CHARACTERS_FOR_COLUMNS
        if not self._is_long or len(batch.texts) < _MIN_LINES_FOR_COLUMNS:
            for line in map(EventLine, *batch):
                self._feed_line(line)
        elif columns := parse_columns(batch.texts):
            self._feed_columns(batch, columns)
        else:
            for part in batch.split(-(-len(batch.texts) // _PARTS)):
                self.feed(part)

    def close(self, truncation: str | None) -> None:
        self._source.close(truncation, timed=False)
        self._write_ingested()

    def _write_ingested(self) -> None:
        for event in self._ingested:
            self._writer.append(event)
        self._ingested.clear()

    def _feed_line(self, line: EventLine) -> None:
        try:
            events = self._parser.translate(line.parse())
        except BadInput as error:
            raise BadInput(f"{self._path}, line {line.number}: {error}") from None
        for event in events:
            self._source.feed(event)
        self._write_ingested()
        self.event_count += 1

    def _feed_columns(self, batch: LineBatch, columns: LineColumns) -> None:
        numbers = columns.requests.look_up(self._parser.requests)
        pool_sizes = columns.pools.look_up({name: size for name, (_, size) in self._parser.pools.items()})
        is_routine = columns.is_routine & ((numbers > 0) | _follows(columns, Kind.REQUEST))
        is_routine &= (columns.kinds == Kind.TOKENS) | (columns.highest_stop <= pool_sizes)
        has_ended = _follows(columns, Kind.END) | ((numbers > 0) & ~np.isin(numbers, list(self._source.in_flight)))
        appends = _TokenAppends(columns, is_routine, has_ended)

        appended = np.zeros(len(is_routine), np.int64)  # by line, how many events the writer had been given singly
        appended[0] = self._writer.events
        for line in sorted([*np.flatnonzero(~is_routine).tolist(), *appends.spans]):
            if span := appends.spans.get(line):
                name = columns.requests.names[columns.requests.indices[line]] or ""
                at = int(columns.at[line])
                self._source.feed(Event(Kind.TOKENS, self._parser.requests[name], at=at, numbers=appends.tokens[span]))
                appends.digests[span] = self._ingested.pop().digests
            else:
                self._feed_line(batch.line(line))
                appended[line] = self._writer.events

        routine = np.flatnonzero(is_routine)
        self.event_count += len(routine)
        lines, rows = self._rows(columns, routine)
        on_slots = routine[columns.kinds[routine] != Kind.TOKENS]
        datasets = {
            "events": rows,
            "runs": gather_items(packed_runs(columns.runs.ravel()), columns.run_counts, on_slots),
            "digests": appends.in_file_order(appends.digests),
        }
        if self._keeps_tokens:
            datasets["numbers"] = appends.in_file_order(appends.tokens)
        self._writer.insert(datasets, np.maximum.accumulate(appended)[lines])

    def _rows(self, columns: LineColumns, routine: Array) -> tuple[Array, Array]:
        """The line and the row of each event that these lines give. A "read" gives a TABLE and then a READ."""
        lines = routine.repeat(1 + (columns.kinds[routine] == Kind.READ))
        kinds = columns.kinds[lines]
        kinds[:-1][lines[:-1] == lines[1:]] = Kind.TABLE
        is_tokens = kinds == Kind.TOKENS
        is_read = kinds == Kind.READ
        pools = columns.pools.look_up({name: number for name, (number, _) in self._parser.pools.items()})
        rows = np.zeros(len(lines), ROW)
        rows["kind"] = kinds
        rows["request"] = columns.requests.look_up(self._parser.requests)[lines]
        rows["pool"] = np.where(is_tokens, 0, pools[lines])
        rows["at"] = columns.at[lines]
        rows["stop"] = np.where(is_read, (columns.at + columns.slot_counts)[lines], 0)
        rows["step"] = columns.step[lines]
        rows["ref"] = np.select(
            [is_read, kinds == Kind.TABLE], [columns.discarded[lines] * DISCARDED, columns.row[lines] + 1]
        )
        rows["time"] = columns.time[lines]
        rows["source"] = self._source.number
        rows["runs_end"] = np.where(is_tokens | is_read, 0, columns.run_counts[lines])
        rows["digests_end"] = np.where(is_tokens, columns.token_counts[lines], 0)
        if self._keeps_tokens:
            rows["numbers_end"] = rows["digests_end"]
        return lines, rows


def _follows(columns: LineColumns, kind: Kind) -> Array:
    """Whether an earlier line of the batch is of this kind, and names the same request."""
    lines = np.arange(len(columns.kinds))
    requests = columns.requests
    firsts = np.full(len(requests.names), len(lines))
    np.minimum.at(firsts, requests.indices[columns.kinds == kind], lines[columns.kinds == kind])
    if None in requests.names:
        firsts[requests.names.index(None)] = len(lines)
    follows: Array = lines > firsts[requests.indices]
    return follows


class _TokenAppends:
    """The routine "tokens" lines by request, joined where each goes on from the last, to be digested in one call."""

    def __init__(self, columns: LineColumns, is_routine: Array, has_ended: Array) -> None:
        # Any line that is not routine may change the request's tokens, and those of an ended one may be forgotten.
        lines = np.flatnonzero((columns.kinds == Kind.TOKENS) | ~is_routine)
        lines = lines[np.argsort(columns.requests.indices[lines], kind="stable")]
        earlier = lines[:-1]
        later = lines[1:]
        goes_on = np.zeros(len(is_routine), np.bool_)
        goes_on[later] = (
            (columns.requests.indices[earlier] == columns.requests.indices[later])
            & (columns.at[earlier] + columns.token_counts[earlier] == columns.at[later])
            & is_routine[earlier]
            & ~has_ended[later]
        )
        self._lines = lines[is_routine[lines]]
        self._counts = columns.token_counts[self._lines]
        self.tokens = gather_items(columns.tokens, columns.token_counts, self._lines)
        self.digests = np.empty(len(self.tokens), np.uint64)
        is_first = ~goes_on[self._lines]
        starts = (self._counts.cumsum() - self._counts)[is_first].tolist()
        spans = map(slice, starts, [*starts[1:], len(self.tokens)])
        self.spans = dict(zip(self._lines[is_first].tolist(), spans, strict=True))  # of `tokens`, by first line

    def in_file_order(self, values: Array) -> Array:
        """`values` has an entry for each of `tokens`."""
        return gather_items(values, self._counts, np.argsort(self._lines))
