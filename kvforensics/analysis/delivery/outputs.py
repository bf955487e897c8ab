"""Lists the requests that the guard stopped, and the tokens that it let through unchecked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kvforensics.analysis.delivery.names import RequestsByName
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.analysis.results import GuardedOutput, GuardSummary
from kvforensics.events import guard

_WITHHELD = "the reason is not on record"


def summarize_guard(streams: Sequence[CheckedStream], index: RequestIndex) -> GuardSummary | None:
    """None if no engine was started with a guard."""
    sources = (source for stream in streams for source in stream.results.sources.values())
    policies = sorted({source["guard"] for source in sources if source.get("guard")})
    raw = [output for stream in streams for output in stream.results.outputs]
    if not policies and not raw:
        return None
    outputs = sorted(_described(streams, index), key=lambda output: output.time or 0.0)
    return GuardSummary(
        policies=policies,
        stopped=_first_stops(output for output in outputs if output.outcome == guard.STOPPED),
        unchecked=_joined(output for output in outputs if output.outcome == guard.UNCHECKED),
        unguarded=list(dict.fromkeys(output.why or _WITHHELD for output in raw if output.reason == guard.UNGUARDED)),
    )


def _described(streams: Sequence[CheckedStream], index: RequestIndex) -> Iterator[GuardedOutput]:
    for stream in streams:
        names = RequestsByName([stream])
        for raw in stream.results.outputs:
            records = names.arrived_before(raw.name, raw.time) if raw.name is not None else []
            record = raw.request + stream.offset if raw.request else max(records[-1:], default=0)
            what = raw.outcome, raw.reason, [raw.start, raw.stop], raw.time or None, raw.contained is False
            if record:
                request = index.requests[index.canonical(record)]
                yield GuardedOutput(request.request, request.tenant, request.number, *what)
            elif raw.name is not None:
                yield GuardedOutput(raw.name, None, None, *what)


def _first_stops(stops: Iterable[GuardedOutput]) -> list[GuardedOutput]:
    """Each rank orders a stop of its own. The client's error came with the first."""
    firsts: dict[int | str, GuardedOutput] = {}
    for stop in stops:
        key = stop.number or stop.request
        first = firsts.setdefault(key, stop)
        if stop.too_late:
            firsts[key] = replace(first, too_late=True)
    return list(firsts.values())


def _joined(stretches: Iterable[GuardedOutput]) -> list[GuardedOutput]:
    """The guard reports a long stretch in pieces."""
    joined: list[GuardedOutput] = []
    latest: dict[tuple[int | str, str], int] = {}  # by request and reason, an index into `joined`
    for stretch in stretches:
        key = stretch.number or stretch.request, stretch.reason
        start, stop = stretch.tokens
        last = joined[latest[key]] if key in latest else None
        if last and last.tokens[0] <= start <= last.tokens[1]:
            joined[latest[key]] = replace(last, tokens=[last.tokens[0], max(stop, last.tokens[1])])
        else:
            latest[key] = len(joined)
            joined.append(stretch)
    return joined
