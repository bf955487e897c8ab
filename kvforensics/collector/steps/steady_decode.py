"""The fast path for most steps: the same batch as before, in which each request only adds one token.

Arrays are compared as bytes, which is quicker at these sizes.
"""

import functools

import numpy as np

from kvforensics.collector.steps.step import Step
from kvforensics.events.model import TOKENS_REPEATED, Event, Kind


@functools.lru_cache(maxsize=64)
def _decode_query_start_loc(num_reqs: int) -> bytes:
    return np.arange(num_reqs + 1, dtype=np.int64).tobytes()


def is_steady(step: Step, previous: Step) -> bool:
    """Whether `events` gives the same events as `StepEncoder` would."""
    num_reqs = len(step.requests)
    if step.previous_rows is not None or step.discarded or step.warm_ups:
        return False
    if step.query_start_loc.tobytes() != _decode_query_start_loc(num_reqs):
        return False
    if previous.has_tokens is not None and np.count_nonzero(previous.has_tokens) < num_reqs:
        return False
    positions = step.positions[:num_reqs]
    old_seq_lens = positions.tobytes()
    new_seq_lens = (positions + 1).tobytes()
    for now, before in zip(step.pools, previous.pools, strict=True):
        if now.edits or not now.reads_cache:
            return False
        if before.stops.tobytes() != old_seq_lens or now.stops.tobytes() != new_seq_lens:
            return False
        # Each request writes to the slot that its block table ends with.
        last = now.last_entries if now.tokens_per_entry == 1 else now.last_entries + positions % now.tokens_per_entry
        if last.tobytes() != now.slot_mapping[:num_reqs].tobytes():
            return False
        # No request writes to the trash slot, and all padding does.
        to_trash = now.written_slots == now.pool.trash
        num_padding = len(to_trash) - num_reqs
        if np.count_nonzero(to_trash) != num_padding or (num_padding and to_trash[:num_reqs].any()):
            return False
        # A sliding window may only move forward, and not past the new token.
        window_moved = now.firsts.tobytes() != before.firsts.tobytes()
        if window_moved and np.count_nonzero((now.firsts > positions) | (now.firsts < before.firsts)):
            return False
    return True


def events(step: Step) -> list[Event]:
    num_reqs = len(step.requests)
    positions = step.positions[:num_reqs]
    input_ids = step.input_ids[:num_reqs]
    decodes = []
    for index, attention in enumerate(step.pools):
        slots = attention.written_slots[:num_reqs]
        columns = np.concatenate((step.requests, positions, attention.firsts, slots, input_ids))
        event = Event(
            Kind.DECODE,
            pool=attention.pool.number,
            stop=num_reqs,
            step=step.number,
            ref=TOKENS_REPEATED if index else 0,
            time=step.time,
            numbers=columns,
        )
        decodes.append(event)
    return decodes
