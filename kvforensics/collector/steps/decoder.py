"""Follows one probe's steps, lane by lane. A step that cannot be read becomes a gap."""

from dataclasses import dataclass

import numpy as np

from kvforensics.collector.steps import sharded_writes, steady_decode
from kvforensics.collector.steps.encoder import StepEncoder
from kvforensics.collector.steps.shadow_copy import apply_log
from kvforensics.collector.steps.step import PoolStep, Step
from kvforensics.errors import describe_error, warn
from kvforensics.events import raw_step
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import NO_NUMBERS, Event, Kind
from kvforensics.events.raw_step import StepLayout, StepResults
from kvforensics.events.runs import Array, to_runs
from kvforensics.events.wire import Decoded, run_for_each

_GAP = Kind.GAP  # looking up an enum's member is slow


@dataclass
class _Lane:
    layout: StepLayout
    is_repeat: bool = False  # a step with this layout has been read
    next_serial: int = -1  # -1 while the copy of the shadow table has missed a log
    previous: Step | None = None


class StepDecoder:
    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._shadow: Array = NO_NUMBERS
        self._last_loss: str = GapReason.COLLECTOR_BEHIND.message()
        self._warned = False

    def events(self, frame: list[Decoded]) -> list[Event]:
        events = []
        for item in frame:
            if isinstance(item, Event):
                if item.kind == _GAP and item.info.get("lost"):
                    self._note_loss(item.info["why"])
                events.append(item)
            elif isinstance(item, StepResults):
                events += self._step_events(item)
            else:
                self._take_layout(item)
        return events

    def _note_loss(self, why: str) -> None:
        """The checker forgets all block tables at such a gap, so each lane's next step is recorded whole."""
        self._last_loss = why
        for lane in self._lanes.values():
            lane.previous = None

    def _gap(self, why: str, results: StepResults) -> list[Event]:
        self._note_loss(why)
        return [Event(Kind.GAP, time=results.time, info=gap_info(why, lost=True))]

    def _take_layout(self, layout: StepLayout) -> None:
        if not len(self._shadow):
            self._shadow = np.zeros(layout.shadow_entries, np.int32)  # only the pages that are touched take memory
        lane = self._lanes.setdefault(layout.lane, _Lane(layout))
        lane.layout = layout
        lane.is_repeat = False

    def _step_events(self, results: StepResults) -> list[Event]:
        lane = self._lanes.get(results.lane)
        if lane is None:
            return self._gap(self._last_loss, results)
        is_repeat = lane.is_repeat
        lane.is_repeat = True
        if results.serial != lane.next_serial and (is_repeat or not lane.layout.is_reset):
            lane.next_serial = -1  # the probe knows of the loss, and a reset is on its way
            return self._gap(self._last_loss, results)
        lane.next_serial = results.serial + 1
        try:
            step = self._read(lane.layout, is_repeat, results)
            fingerprints = [event for attention in step.pools for event in _fingerprints(step, attention)]
            sharded_writes.add_other_ranks(step)
            events = _allocations(lane.layout, results)
            if lane.previous and steady_decode.is_steady(step, lane.previous):
                events += steady_decode.events(step)
            else:
                events += StepEncoder(step, lane.previous).events()
        except Exception as error:  # the engine's tensors may hold anything
            why = GapReason.STEP_UNREADABLE.message(error=describe_error(error))
            if not self._warned:
                warn(f"{why}; the capture has a gap")
            self._warned = True
            return self._gap(why, results)
        lane.previous = step
        return events + fingerprints

    def _read(self, layout: StepLayout, is_repeat: bool, results: StepResults) -> Step:
        words = results.words
        # Every log is applied before anything that may raise, so that later steps can still be read.
        edits = []
        logs = words[layout.sections[-1].stop :]
        for section, moves in zip(layout.sections, layout.moves, strict=True):
            log = logs
            if len(logs):
                log = raw_step.unpack_log(logs[1 : 1 + logs[0]])
                logs = logs[1 + logs[0] :]
            edits.append(apply_log(self._shadow, section.columns(words), [] if is_repeat else moves, log))

        pools = []
        for pool, section, pool_edits in zip(layout.pools, layout.sections, edits, strict=True):
            offsets, _, _, firsts, stops, last_entries, _ = section.columns(words)
            slot_mapping = section.slot_mapping(words)
            pools.append(
                PoolStep(
                    pool,
                    section.tokens_per_entry,
                    section.reads_cache,
                    self._shadow,
                    offsets,
                    firsts,
                    stops,
                    last_entries,
                    pool_edits,
                    slot_mapping,
                    pool.slots_at(slot_mapping),
                    section.digests(words),
                    section.nans(words),
                )
            )
        first = layout.sections[0]
        return Step(
            results.step,
            results.time,
            layout.requests,
            None if is_repeat else layout.previous_rows,
            layout.table_rows,
            layout.discarded,
            layout.warm_ups,
            first.input_ids(words),
            first.positions(words),
            first.query_start_loc(words),
            pools,
        )


def _allocations(layout: StepLayout, results: StepResults) -> list[Event]:
    """The pages that the batch got just before the step. A slot within a page is not a new allocation."""
    pool = layout.pools[0]
    slots = layout.sections[0].allocated(results.words)
    requests = layout.requests
    if len(slots) and pool.page > 1:
        starts_page = slots % pool.page == 0
        slots = slots[starts_page]
        requests = requests[starts_page]
    if not len(slots):
        return []
    runs = run_for_each(slots, pool.page)
    return [Event(Kind.GROW, pool=pool.number, step=results.step - 1, time=results.time, runs=runs, numbers=requests)]


def _fingerprints(step: Step, attention: PoolStep) -> list[Event]:
    slots = attention.written_slots
    digests = attention.digests
    nans = attention.nans
    if not len(digests):
        return []
    kept = slots != attention.pool.trash
    if np.count_nonzero(kept) < len(slots):
        slots = slots[kept]
        digests = digests[kept]
        nans = nans[kept]
    if not len(slots):
        return []
    pool = attention.pool.number
    event = Event(Kind.FINGERPRINT, pool=pool, step=step.number, time=step.time, runs=to_runs(slots))
    event.digests = digests.view(np.uint64)
    if not np.count_nonzero(nans):
        return [event]
    return [event, Event(Kind.NAN, pool=pool, step=step.number, time=step.time, runs=to_runs(slots[nans != 0]))]
