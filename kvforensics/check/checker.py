"""The checker's entry point, and the life cycle of pools, requests and sources."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

from kvforensics.check import (
    claims,
    decode,
    fingerprints,
    gaps,
    loads,
    reads,
    repeated_reads,
    restore,
    saved_findings,
    transfers,
    writes,
)
from kvforensics.check.pool import ShadowPool
from kvforensics.check.results import CheckResults, Extent, PoolResult, RawGap, RawOutput, RequestResult
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.gap_reasons import read_gap
from kvforensics.events.model import (
    GOES_ON,
    MAX_SLOTS,
    SKIPPED_TENSORS,
    UNKNOWN,
    Event,
    Kind,
    is_store_load,
    received_fingerprints,
)
from kvforensics.events.runs import NO_RUNS, count

CUT_SHORT = "cut short"
GOES_ON_ELSEWHERE = "the recording went on in segments that are not here: they were rotated away, or left out"
COMPILED_FROM = 20_000  # events
_DECODE = int(Kind.DECODE)  # an enum's member is slow to look up
_NOT_FROM_THE_ENGINE = frozenset((Kind.CLOSE, Kind.DEVICE, Kind.BOUNDARY, Kind.OUTPUT))
# After a loss, the probe repeats the arrivals that fell into it before it reports the gap.
_MAY_DATE_FROM_A_GAP = frozenset((Kind.GAP, Kind.REQUEST))


class Checker:
    """Feed it events in order. It keeps the pools' shadow memory, the recent requests, and one result per request."""

    def __init__(self, compiled: bool = True) -> None:
        """With `compiled`, it stops once to load the compiled loops, for up to some seconds."""
        self.state = CheckerState()
        self._until_compiled = COMPILED_FROM if compiled else 0  # events

    def feed(self, event: Event) -> None:
        self._until_compiled -= 1
        if not self._until_compiled:
            self.load_kernels()
        state = self.state
        results = state.results
        if event.time > results.source_times.get(event.source, 0.0) and event.kind not in _NOT_FROM_THE_ENGINE:
            if event.time > results.last_time:
                results.last_time = event.time
            if event.kind not in _MAY_DATE_FROM_A_GAP:
                results.source_times[event.source] = event.time
        if event.kind == _DECODE:
            decode_step = repeated_reads.decode_step if state.bad_ranges else decode.decode
            for single in decode_step(state, event):
                _HANDLERS[single.kind](state, single)
                results.requests[single.request].last_event = event.seq
        else:
            if state.bad_ranges and event.kind in repeated_reads.CLAIM_KINDS:
                repeated_reads.before_claim(state, event)
            _HANDLERS[event.kind](state, event)
            if event.request:
                results.requests[event.request].last_event = event.seq

    def load_kernels(self) -> None:
        # Numba refuses a numpy that is newer than it. The results are the same without it.
        with contextlib.suppress(ImportError):
            from kvforensics.check import kernels

            self.state.kernels = kernels

    def results(self) -> CheckResults:
        self.state.flush_decodes()
        return self.state.results

    def cut_off(self, why: str, seq: int, sources: Collection[int] | None = None) -> None:
        """The events stop here although the sources did not."""
        _cut_off(self.state, why, seq, sources)

    def end_window(self, until: float, seq: int, sources: Collection[int] | None = None) -> None:
        """The events stop here because no later time was asked for."""
        _end_window(self.state, until, seq, sources)


def _pool(state: CheckerState, event: Event) -> None:
    if not 0 < event.info["slots"] <= MAX_SLOTS or event.info["page"] < 1:
        raise ValueError("a pool of an impossible size")
    state.results.pools[event.pool] = PoolResult(event.info, event.source, low=event.info["slots"])
    pool = ShadowPool(event.pool, state.results.pools[event.pool])
    state.pools[event.pool] = pool
    pool.make_room(state.highest_request)
    if "store" in event.info:
        state.on_store_pool(pool)
    if event.info.get("warm"):
        pool.context[:] = UNKNOWN
        pool.context_before_gap[:] = UNKNOWN
        gaps.forget_claims(state, pool, event.seq)
    if event.info.get("context_length", 0) > event.info.get("usable_slots", pool.size):
        state.hazard("pool-smaller-than-context", event.seq, event.pool, 0)


def _request(state: CheckerState, event: Event) -> None:
    number = event.request
    if number != len(state.results.requests) + 1 and not state.uses_fleet_numbers:
        raise ValueError("requests out of order")
    result = RequestResult(event.info, event.source, event.time, event.stop, first_event=event.seq)
    state.declare(number, result)
    result.in_gap = bool(event.info.get("after_gap"))
    state.sequences[number] = Sequence(number, result, known_since=0 if result.in_gap else event.seq)
    result.in_gap |= event.source in state.partly_observed


def _end(state: CheckerState, event: Event) -> None:
    result = state.results.requests[event.request]
    result.status = event.info["status"]
    result.ended = event.time
    state.retire(event.request)


def _receive(state: CheckerState, event: Event) -> None:
    if is_store_load(event):
        loads.load(state, event)
    else:
        transfers.receive(state, replace(event, digests=received_fingerprints(event)))


def _hazard(state: CheckerState, event: Event) -> None:
    state.hazard(event.info["kind"], event.seq, state.declared_pool(event), event.request)


def _output(state: CheckerState, event: Event) -> None:
    info = event.info
    what = info.get("name"), info["outcome"], info["reason"]
    if event.stop < event.at or (event.request and event.request not in state.results.requests):
        raise ValueError("an impossible range of tokens, or an unknown request")
    output = RawOutput(event.request, *what, event.at, event.stop, event.time, info.get("contained"), info.get("why"))
    state.results.outputs.append(output)


def _cut_off(state: CheckerState, why: str, seq: int, sources: Collection[int] | None = None) -> None:
    state.results.gaps.append(RawGap(why, seq, 0, NO_RUNS))
    for sequence in gaps.stop_observing(state, seq, Extent.REST, sources):
        sequence.result.status = CUT_SHORT


def _close(state: CheckerState, event: Event) -> None:
    if "why" in event.info:
        _cut_off(state, read_gap(event.info), event.seq, [event.source])
    elif event.info.get("left_running"):
        gaps.stop_observing(state, event.seq, Extent.EDGE, [event.source])
    state.flush_decodes()
    for pool in state.pools.values():
        pool.recent_writes.pass_on()
    state.closed_sources.add(event.source)
    state.transfers = {key: start for key, start in state.transfers.items() if key[0] != event.source}
    state.pools = {number: pool for number, pool in state.pools.items() if pool.source != event.source}
    for number in list(state.sequences):  # one at a time, as a packed request takes memory when it is asked for
        if state.results.requests[number].source == event.source:
            sequence = state.sequences[number]
            del state.sequences[number]
            state.bad_ranges.pop(number, None)
            if state.senders:
                state.senders.add(sequence)


def _boundary(state: CheckerState, event: Event) -> None:
    if event.ref == GOES_ON:
        _cut_off(state, GOES_ON_ELSEWHERE, event.seq)
    else:
        _end_window(state, event.time, event.seq)


def _end_window(state: CheckerState, until: float, seq: int, sources: Collection[int] | None = None) -> None:
    state.results.until = max(state.results.until, until)
    state.results.cuts[seq] = until
    gaps.stop_observing(state, seq, Extent.EDGE, sources)


def _skipped(state: CheckerState, event: Event) -> None:
    result = state.results.pools[event.pool]
    if event.ref == SKIPPED_TENSORS:
        result.tensors_skipped += event.stop
    else:
        result.fingerprints_skipped += event.stop


def _tensor(state: CheckerState, event: Event) -> None:
    state.results.pools[event.pool].tensors += count(event.runs)


_HANDLERS: dict[int, Callable[[CheckerState, Event], object]] = {
    Kind.CAPTURE: lambda state, event: state.results.capture.update(event.info),
    Kind.SOURCE: lambda state, event: state.results.sources.update({event.source: event.info}),
    Kind.LABEL: lambda state, event: state.results.labels.append((event.source, event.info)),
    Kind.DEVICE: lambda state, event: state.results.devices.append((event.seq, event.time, event.info)),
    Kind.POOL: _pool,
    Kind.REQUEST: _request,
    Kind.TOKENS: writes.tokens,
    Kind.ALLOC: claims.alloc,
    Kind.SHARE: claims.share,
    Kind.RELEASE: claims.release,
    Kind.FREE: claims.free,
    Kind.WRITE: writes.write,
    Kind.TABLE: reads.table,
    Kind.READ: reads.read,
    Kind.COPY: writes.copy,
    Kind.SCRUB: writes.scrub,
    Kind.OVERLAY: writes.overlay,
    Kind.FINGERPRINT: fingerprints.fingerprint,
    Kind.NAN: fingerprints.nan,
    Kind.SKIPPED: _skipped,
    Kind.TENSOR: _tensor,
    Kind.TRANSFER_START: transfers.start,
    Kind.TRANSFER_END: transfers.end,
    Kind.SEND: transfers.send,
    Kind.RECEIVE: _receive,
    Kind.SAVED: loads.saved,
    Kind.REJECT: transfers.reject,
    Kind.GROW: claims.grow,
    Kind.HAZARD: _hazard,
    Kind.OUTPUT: _output,
    Kind.END: _end,
    Kind.GAP: gaps.gap,
    Kind.CLOSE: _close,
    Kind.BOUNDARY: _boundary,
    Kind.CHECKPOINT: restore.checkpoint,
    Kind.PAST: restore.past,
    Kind.ORIGIN: restore.origin,
    Kind.CARRIED: restore.carry,
    Kind.COLUMN: restore.column,
    Kind.HOLDING: restore.holding,
    Kind.ROW: restore.row,
    Kind.PARCEL: restore.pending_transfer,
    Kind.FINDING: saved_findings.restore,
    Kind.EXPOSED: saved_findings.validate_exposed,
    Kind.SENDERS: restore.senders,
    Kind.REGAINED: restore.regained,
}
