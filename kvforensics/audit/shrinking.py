"""From a failure among many requests to the few that it needs. Each try has new ids and new text."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.views.wording import counted
from kvforensics.audit.captures import AuditCaptures
from kvforensics.audit.driver import Stopped, TrafficDriver
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import match_requests
from kvforensics.audit.requests import (
    SERVED,
    TENANTS,
    AuditReply,
    AuditRequest,
    IdGenerator,
    Play,
    PromptPiece,
    all_requests,
    id_in,
    tenant_of,
)
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.errors import warn
from kvforensics.events.model import Record

_RECENT_ROUNDS = (1, 3, 8)
_SETTLE_SECONDS = 4.0
_MAX_FILLERS = 16
_PLAIN: Record = {"follows": None, "joins_after_chunks": None, "salt": None, "samples": 1, "adapter": None}
_UNABORTED: Record = {"abort_after_seconds": None, "abort_after_chunks": None, "new": 4}


class Failure(NamedTuple):
    mechanism: str
    finding: Record
    reader: str  # an ask's id
    writer: str | None

    @property
    def leaks(self) -> bool:
        return bool(self.finding["kind"] == FOREIGN)


class Sighting(NamedTuple):
    rounds: list[list[AuditReply]]
    failure: Failure


def gravest(findings: list[Record]) -> Record:
    """A read of another tenant's KV says more than one of the engine's warm-up, or of the same tenant's."""

    def crosses(finding: Record) -> bool:
        reader, writer = (id_in((finding[role] or {}).get("request")) for role in ("reader", "writer"))
        return bool(reader and writer and tenant_of(reader) != tenant_of(writer))

    return mechanisms.lead_of([each for each in findings if each["kind"] == FOREIGN and crosses(each)] or findings)


def failure(capture: Capture, replies: list[AuditReply], mechanism: str | None = None) -> Failure | None:
    """The gravest wrong read by one of these asks. What only read tainted KV is no start for a reproducer."""
    ids = match_requests(capture, replies)
    for group in mechanisms.grouped(capture._summary["findings"]):
        own = [each for each in group.findings if each["reader_number"] in ids and each["kind"] != TAINTED]
        if own and mechanism in (None, group.mechanism):
            lead = gravest(own)
            return Failure(group.mechanism, lead, ids[lead["reader_number"]], ids.get(lead["writer_number"]))
    return None


def history(rounds: list[list[AuditReply]], reader: str) -> Play:
    """All that was asked, up to the reader's round."""
    last = max(index for index, each in enumerate(rounds) if any(reply.ask.id == reader for reply in each))
    return [[reply.ask for reply in each] for each in rounds[: last + 1]]


def _only(play: Play, kept: list[AuditRequest]) -> Play:
    identities = set(map(id, kept))
    return list(filter(None, ([ask for ask in each if id(ask) in identities] for each in play)))


class Shrinker:
    def __init__(
        self, driver: TrafficDriver, evidence: AuditCaptures, names: IdGenerator, found: Failure, seconds: float
    ) -> None:
        self._driver, self._evidence, self._names, self._found = driver, evidence, names, found
        self._deadline = time.monotonic() + seconds
        self.best: Play | None = None
        self.seen: Sighting | None = None

    def shrink(self) -> Play | None:
        """None if no part of the traffic brought the failure about again."""
        past = history(self._driver.rounds, self._found.reader)
        # A warm engine has some victim's KV anyway. One that has just started needs the writer.
        parties = [ask for ask in all_requests(past) if ask.id in (self._found.reader, self._found.writer)]
        starts = [_only(past, parties), *(_only(past, parties + all_requests(past[-n:])) for n in _RECENT_ROUNDS)]
        starts = [each for index, each in enumerate(starts) if each not in starts[:index]]
        try:
            if any(map(self._fails, starts * 2)):  # twice, as a race may miss
                self._drop_asks(parties)
                self._simplify()
        except (Stopped, TimeoutError):
            pass
        return self.best

    def _fails(self, play: Play) -> bool:
        rounds = []
        for asks in self._names.afresh(play):
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            rounds.append(self._driver.send(asks, left))
        replies = [reply for each in rounds for reply in each]
        capture = self._evidence.settled((each.ask.id for each in replies if each.outcome == SERVED), _SETTLE_SECONDS)
        if again := failure(capture, replies, self._found.mechanism):
            if len(all_requests(play)) != len(all_requests(self.best or [])):
                warn(f"it fails again with {counted(len(all_requests(play)), 'request')}")
            self.best, self.seen = play, Sighting(rounds, again)
        return again is not None

    def _drop_asks(self, parties: list[AuditRequest]) -> None:
        """Halves, then quarters, and so on."""
        assert self.best is not None
        others = [ask for ask in all_requests(self.best) if ask not in parties]
        size = len(others)
        while size > 1:
            size, start = (size + 1) // 2, 0
            while start < len(others):
                rest = others[:start] + others[start + size :]
                if rest and self._fails(_only(self.best, parties + rest)):
                    others = rest
                else:
                    start += size

    def _simplify(self) -> None:
        assert self.best is not None
        for row, column, changes in list(_simplifications(self.best)):
            play = [list(each) for each in self.best]
            play[row][column] = replace(play[row][column], **changes)
            self._fails(play)


def _simplifications(play: Play) -> Iterator[tuple[int, int, Record]]:
    for row, asks in enumerate(play):
        for column, ask in enumerate(asks):
            yield from ((row, column, {name: value}) for name, value in _PLAIN.items() if getattr(ask, name) != value)
            if ask.aborts or ask.new > _UNABORTED["new"]:
                yield row, column, _UNABORTED


def with_fillers(play: Play, found: Failure, limits: EngineLimits, names: IdGenerator) -> Play | None:
    """A new engine hands out slots that nobody has used. Long prompts use those up, and can stand in for the writer."""
    asks = all_requests(play)
    seeds = Counter(piece.seed for ask in asks for piece in ask.pieces)

    def is_needed(ask: AuditRequest) -> bool:
        return (
            ask.id != found.writer
            or ask.id == found.reader
            or ask.aborts
            or any(seeds[each.seed] > 1 for each in ask.pieces)
        )

    needed = list(filter(is_needed, asks))
    length = limits.room - 2
    count = max(
        1, math.ceil((limits.pools[-1] + 2 * limits.pages[-1] + 8 - sum(ask.length for ask in needed)) / length)
    )
    tenant = next(each for each in TENANTS if each != tenant_of(found.reader))
    fillers = [
        [AuditRequest(names.id(tenant), 2, (PromptPiece(names.seed(), length, tenant),))]
        for _ in range(min(count, _MAX_FILLERS))
    ]
    return fillers + _only(play, needed) if count <= _MAX_FILLERS else None
