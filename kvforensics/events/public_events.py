"""The public events of `import` and `Recorder` (docs/other-runtimes.md), translated into internal `Event`s."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from kvforensics.errors import BadInput
from kvforensics.events.fields import Fields
from kvforensics.events.model import DISCARDED, MAX_POSITION, MAX_SLOTS, Event, Kind
from kvforensics.events.runs import count

STATUSES = ("finished", "aborted", "rejected")
MAX_ROW = 1 << 24
MAX_STEP = 1 << 62


def _hint(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


class PublicEventParser:
    """One source's events, in order. A refused event changes nothing."""

    def __init__(self) -> None:
        self.pools: dict[str, tuple[int, int]] = {}  # by name: number and slots
        self.requests: dict[str, int] = {}  # by name: number
        self._translators: dict[str, Callable[[Fields], list[Event]]] = {
            "pool": self._new_pool,
            "request": self._new_request,
            "tokens": self._tokens,
            "alloc": partial(self._on_request_slots, Kind.ALLOC),
            "share": partial(self._on_request_slots, Kind.SHARE),
            "release": partial(self._on_request_slots, Kind.RELEASE),
            "write": self._write,
            "read": self._read,
            "copy": self._copy,
            "scrub": lambda fields: [self._on_slots(Kind.SCRUB, fields)],
            "nan": lambda fields: [self._on_slots(Kind.NAN, fields)],
            "fingerprint": self._fingerprint,
            "transfer_start": self._transfer_start,
            "transfer_end": lambda fields: [Event(Kind.TRANSFER_END, info={"transfer": fields.name("transfer")})],
            "end": self._end,
            "gap": self._gap,
        }

    def translate(self, values: Mapping[str, Any]) -> list[Event]:
        fields = Fields(values)
        name = fields.name("event")
        if name not in self._translators:
            known = ", ".join(self._translators)
            raise BadInput(f"there is no event {name[:40]!r}{_hint(name, self._translators)}; the events are {known}")
        time = fields.time()
        step = fields.number("step", 1, MAX_STEP, default=0)
        events = self._translators[name](fields)
        for event in events:
            event.time = time
            event.step = step
        return events

    def _pool(self, fields: Fields, field: str = "pool") -> tuple[int, int]:
        name = fields.name(field)
        if name not in self.pools:
            raise BadInput(f'pool {name!r} is not declared{_hint(name, self.pools)}; put a "pool" event before this')
        return self.pools[name]

    def _request(self, fields: Fields) -> int:
        name = fields.name("request")
        if name not in self.requests:
            raise BadInput(f'request {name!r} is not declared; put a "request" event before this')
        return self.requests[name]

    def _on_slots(self, kind: Kind, fields: Fields) -> Event:
        pool, size = self._pool(fields)
        return Event(kind, pool=pool, runs=fields.runs("slots", size))

    def _on_request_slots(self, kind: Kind, fields: Fields) -> list[Event]:
        event = self._on_slots(kind, fields)
        event.request = self._request(fields)
        return [event]

    def _positioned(self, kind: Kind, fields: Fields) -> Event:
        [event] = self._on_request_slots(kind, fields)
        event.at = fields.number("at", 0, MAX_POSITION - count(event.runs))
        return event

    def _new_pool(self, fields: Fields) -> list[Event]:
        name = fields.name("pool")
        slots = fields.number("slots", 1, MAX_SLOTS)
        if name in self.pools:
            raise BadInput(f"pool {name!r} is declared twice; give each pool its own name")
        info = {
            "name": name,
            "slots": slots,
            "page": fields.number("page", 1, MAX_SLOTS, default=1),
            "context_length": fields.number("context_length", 0, 2**40, default=0),
            "warm": fields.flag("warm"),
        }
        if fields.flag("recurrent"):
            if info["page"] != 1:
                raise BadInput('a recurrent pool has one state in each slot; give it a "page" of 1')
            info |= {"recurrent": True, "ring": True}  # as in a ring, a step reads before it writes
        self.pools[name] = (len(self.pools) + 1, slots)
        return [Event(Kind.POOL, pool=len(self.pools), info=info)]

    def _new_request(self, fields: Fields) -> list[Event]:
        name = fields.name("request")
        tokens = fields.tokens(0)
        if name in self.requests:
            raise BadInput(f'request {name!r} is declared twice; name each sequence once, and repeat "client_id"')
        info = {key: fields.optional_name(key) for key in ("client_id", "tenant", "context", "salt")}
        info["context"] = info["context"] or ""
        number = len(self.requests) + 1
        self.requests[name] = number
        return [
            Event(Kind.REQUEST, number, stop=len(tokens), info={"name": name, **info}),
            Event(Kind.TOKENS, number, numbers=tokens),
        ]

    def _tokens(self, fields: Fields) -> list[Event]:
        at = fields.number("at", 0, MAX_POSITION)
        return [Event(Kind.TOKENS, self._request(fields), at=at, numbers=fields.tokens(at))]

    def _write(self, fields: Fields) -> list[Event]:
        return [self._positioned(Kind.WRITE, fields) if "request" in fields else self._on_slots(Kind.WRITE, fields)]

    def _read(self, fields: Fields) -> list[Event]:
        table = self._positioned(Kind.TABLE, fields)
        table.ref = fields.number("row", 0, MAX_ROW, default=-1) + 1
        discarded = DISCARDED if fields.flag("discarded") else 0
        read = Event(Kind.READ, table.request, table.pool, table.at, table.at + count(table.runs), ref=discarded)
        return [table, read]

    def _copy(self, fields: Fields) -> list[Event]:
        event = self._on_slots(Kind.COPY, fields)
        event.request = self._request(fields) if "request" in fields else 0
        event.ref, size = self._pool(fields, "from_pool")
        sources = fields.runs("from_slots", size)
        if count(sources) != count(event.runs):
            raise BadInput(f'"from_slots" has {count(sources)} slots and "slots" has {count(event.runs)}; match them')
        event.numbers = sources.ravel()
        return [event]

    def _fingerprint(self, fields: Fields) -> list[Event]:
        event = self._on_slots(Kind.FINGERPRINT, fields)
        event.digests = fields.hashes("values", count(event.runs))
        return [event]

    def _transfer_start(self, fields: Fields) -> list[Event]:
        [event] = self._on_request_slots(Kind.TRANSFER_START, fields)
        event.info = {"transfer": fields.name("transfer")}
        return [event]

    def _end(self, fields: Fields) -> list[Event]:
        status = fields.name("status")
        if status not in STATUSES:
            raise BadInput(f'"status" must be one of {", ".join(STATUSES)}{_hint(status, STATUSES)}')
        return [Event(Kind.END, self._request(fields), info={"status": status})]

    def _gap(self, fields: Fields) -> list[Event]:
        if "slots" in fields:
            event = self._on_slots(Kind.GAP, fields)
        else:
            event = Event(Kind.GAP, pool=self._pool(fields)[0] if "pool" in fields else 0)
        event.info = {"why": fields.name("why")}
        return [event]
