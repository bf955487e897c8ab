"""Findings and hazards with names in place of the checker's numbers. Alerts and analyses share these types."""

from dataclasses import dataclass, field
from typing import Any

from kvforensics.check.results import CheckResults, RawFinding
from kvforensics.events.runs import count

Runs = list[list[int]]  # of [start, stop)


class JsonFields:
    """For a dataclass whose fields, in their order, are the keys of a public JSON object."""

    def to_dict(self) -> dict[str, Any]:
        fields = {}
        for name, value in vars(self).items():
            if name == "when":  # its keys are merged into this object's
                fields.update(value.to_dict())
            else:
                fields[name] = _to_json(value)
        return fields


def _to_json(value: Any) -> Any:
    if isinstance(value, JsonFields):
        return value.to_dict()
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value


@dataclass(frozen=True)
class Party(JsonFields):
    """A request, by the id that its client saw."""

    request: str
    tenant: str | None


@dataclass(frozen=True)
class Moment(JsonFields):
    event: int  # its number; 0 if there is no such event
    time: float | None = None  # Unix seconds
    step: int | None = None


@dataclass(frozen=True)
class WitnessEvent(JsonFields):
    """One of the events that prove a finding."""

    role: str
    by: Party | None
    is_copy: bool
    from_pool: str | None  # of a copy
    when: Moment
    slots: Runs

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if not fields.pop("is_copy"):
            del fields["from_pool"]
        return fields


@dataclass(frozen=True)
class OriginalRead(JsonFields):
    """The wrong read from which a taint descends."""

    reader: Party
    writer: Party | None


@dataclass(frozen=True)
class EccError(JsonFields):
    pool: str
    when: Moment


@dataclass(kw_only=True)
class Finding(JsonFields):
    """A request's wrong reads of one kind and cause, from one writer. docs/reference.md describes the fields.

    Those with a default need the whole capture, so an alert has none of them.
    """

    id: str = ""
    kind: str
    cause: str
    pool: str
    reader: Party
    writer: Party | None
    positions: Runs
    recurrent: bool
    token_count: int
    writer_positions: Runs
    slots: Runs
    steps: int
    first_read: Moment
    last_read: Moment
    reader_number: int = 0
    writer_number: int | None = None
    left_by: Party | None
    row: int | None
    origin: OriginalRead | None
    witness: list[WitnessEvent] = field(default_factory=list)
    segment_gone: bool = False
    pools: list[str] = field(default_factory=list)
    ecc_error: EccError | None = None
    response: int = 0
    node: str | None = None
    contained: bool = False  # the guard kept all that was computed from it from every client
    why_delivered: str | None = None  # unless it is contained: a code from `delivery.containment`
    # Not in the JSON:
    rank_count: int = 1  # fewer than `pools` if one rank's pool is on both sides of a hole in the recording
    repeated_steps: int = 0  # as in `RawFinding`

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        del fields["rank_count"], fields["repeated_steps"]
        if not self.segment_gone:
            del fields["segment_gone"]
        return fields


@dataclass(frozen=True)
class Hazard(JsonFields):
    kind: str
    pool: str | None
    request: Party | None
    other: Party | None
    slots: Runs
    when: Moment

    def occurrences(self) -> list["Hazard"]:
        return [self]

    def parties(self) -> list[Party]:
        """The distinct requests that it occurred to."""
        return list(dict.fromkeys(each.request for each in self.occurrences() if each.request))


@dataclass(frozen=True)
class SharedPrefix(Hazard):
    """All hits of one kind on one prefix. The fields of a `Hazard` are those of the first."""

    request_count: int
    tenant_count: int  # of those requests
    hits: list[Hazard]

    @classmethod
    def of(cls, hits: list[Hazard]) -> "SharedPrefix":
        readers = {hit.request for hit in hits if hit.request}
        tenants = {reader.tenant for reader in readers} - {None}
        return cls(**vars(hits[0]), request_count=len(readers), tenant_count=len(tenants), hits=hits)

    def occurrences(self) -> list[Hazard]:
        return self.hits


def party(results: CheckResults, request: int) -> Party:
    info = results.requests[request].info
    return Party(request=info.get("client_id", info["name"]), tenant=info.get("tenant"))


def optional_party(results: CheckResults, request: int) -> Party | None:
    """Request 0 is nobody."""
    return party(results, request) if request else None


def describe_finding(results: CheckResults, raw: RawFinding) -> Finding:
    """As much of a finding as the checker's results tell, without reading any event."""
    pool = results.pools[raw.pool].info
    origin = None
    if raw.origin:
        origin = OriginalRead(party(results, raw.origin.reader), optional_party(results, raw.origin.writer))
    return Finding(
        kind=raw.kind,
        cause=raw.cause,
        pool=pool["name"],
        reader=party(results, raw.reader),
        writer=optional_party(results, raw.writer),
        positions=raw.positions.tolist(),
        recurrent=bool(pool.get("recurrent")),
        token_count=count(raw.positions),
        writer_positions=raw.writer_positions.tolist(),
        slots=raw.slots.tolist(),
        steps=raw.steps,
        repeated_steps=raw.repeated_steps,
        first_read=Moment(raw.first_seq),
        last_read=Moment(raw.last_seq),
        left_by=optional_party(results, raw.left_by),
        row=raw.row,
        origin=origin,
    )
