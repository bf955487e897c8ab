"""Recording a recurrent state, such as Mamba's: one slot that covers all of a request's tokens so far.

A step is recorded as reading the state at the position before its first token, then writing it at its last position.

A state cannot be cut back to the drafts that were accepted, so an engine keeps one after each draft:

- vLLM keeps them in the pool (`draft_slots`), and its next step reads the one that the accepted drafts end at.
- SGLang keeps them in scratch memory, and then commits one to the pool. Its step is recorded at the commit, as
  ending at the draft that was committed (`is_commit`).

Either way a state that includes a rejected draft has that draft's context, so the step that reads it is a finding.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.model import DISCARDED, TOKENS_REPEATED, Event, Kind
from kvforensics.events.runs import Array, single, to_runs
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.transport.source import EventSource


class StateIndices(NamedTuple):
    """Device tensors with one value for each request. The step advances its state from `start` tokens to `stop`."""

    read_slots: Tensor
    write_slots: Tensor
    starts: Tensor
    stops: Tensor
    checkpoint_slots: Tensor  # where the step also saves a state for the prefix cache; the trash slot if it does not
    checkpoint_stops: Tensor  # how many tokens that state covers
    unchecked_rows: int  # in this many leading rows, the kernel starts a new request from whatever its slot holds
    # Column j has the slot that gets the state after `start + j + 1` tokens. Only columns before the row's last token
    # count, as that one's state goes to `write_slots`. A row without drafts, such as a prefill, has the trash slot.
    draft_slots: Tensor | None = None
    is_commit: bool = False  # the step had more tokens than `stop - start`
    # The slot that the convolution's state is read from, and how many tokens that slot's SSM state covers. It counts
    # where it is not the read slot, as vLLM keeps the convolution's state for all drafts in a request's first slot.
    conv_reads: tuple[Tensor, Tensor] | None = None


def state_pool(name: str, slots: int, parts: list[Tensor]) -> KVPool:
    """Each part is indexed by slot. They differ in dtype, so they are viewed as bytes. Slot 0 is for padding."""
    in_memory_order = [part.permute(0, *sorted(range(1, part.ndim), key=part.stride)[::-1]) for part in parts]
    kv = LayeredKV([[part.view(torch.uint8) for part in in_memory_order]], torch.uint8)
    return KVPool(name, slots, 1, 1, kv, trash=0, window=1, usable_slots=slots - 1, recurrent=True)


class RecurrentStateRecorder:
    def __init__(
        self, source: EventSource, fingerprinter: Fingerprinter, pool: KVPool, holds_checkpoints: bool
    ) -> None:
        """`holds_checkpoints`: the adapter itself reports the allocation and release of checkpoint slots."""
        self.pool = pool
        self._source = source
        self._fingerprinter = fingerprinter
        self._holds_checkpoints = holds_checkpoints
        self._losses = 0
        # By slot:
        self._is_zeroed = np.ones(pool.slots, np.bool_)
        self._last_request = np.zeros(pool.slots, np.int64)  # of the last step that wrote it, or 0
        self._last_stop = np.zeros(pool.slots, np.int64)

    def mark_overwritten(self, slots: Array) -> None:
        """Something other than a step has written these slots. Call from a callback of `d2h_queue`."""
        self._is_zeroed[slots] = False
        self._last_request[slots] = 0

    def clear(self, indices: Tensor) -> None:
        """The engine has zeroed these states."""

        def on_host(host_indices: Array) -> None:
            slots = self.pool.slots_at(host_indices)
            self._is_zeroed[slots] = True
            self._last_request[slots] = 0
            self._fingerprinter.forget_now(self.pool, slots)
            self._source.emit(Event(Kind.SCRUB, pool=self.pool.number, runs=to_runs(slots)))

        self._source.d2h_queue.submit([indices], on_host)

    def record(self, step: int, inputs: StepInputs, states: StateIndices) -> None:
        """Call after `Probe.step`, which records the step's tokens."""
        slots = [states.write_slots, states.checkpoint_slots]
        if states.draft_slots is not None:
            columns = torch.arange(states.draft_slots.shape[1], device=states.stops.device)
            is_unused = columns >= (states.stops - states.starts - 1)[:, None]
            slots.append(states.draft_slots.long().masked_fill(is_unused, self.pool.trash).flatten())
        written = torch.cat(slots)
        query_stops = inputs.query_start_loc[1 : len(inputs.requests) + 1].long()
        last_tokens = inputs.input_ids.take((query_stops - 1).clamp_(0, len(inputs.input_ids) - 1))
        tensors = [written, states.read_slots, states.starts, states.stops, states.checkpoint_stops, last_tokens]
        tensors += states.conv_reads or ()
        tensors += self._fingerprinter.start_writes(self.pool, written)
        on_host = partial(self._on_host, step, inputs, states.unchecked_rows, states.is_commit, bool(states.conv_reads))
        self._source.d2h_queue.submit(tensors, on_host)

    def record_saves(self, step: int, requests: list[int], src: Tensor, dst: Tensor, stops: Tensor) -> None:
        """After sampling, each request's state for `stop` tokens was saved in `dst`, unless that is the trash slot.

        This is no COPY, as the convolution's state comes from another slot, so that the bytes are new.
        """

        def on_host(src_indices: Array, dst_indices: Array, host_stops: Array, *fingerprints: Array) -> None:
            dst_slots = self.pool.slots_at(dst_indices)
            rows = np.flatnonzero(dst_slots != self.pool.trash)
            for row, src_slot in zip(rows.tolist(), self.pool.slots_at(src_indices[rows]).tolist(), strict=True):
                stop = int(host_stops[row])
                event = partial(Event, request=requests[row], pool=self.pool.number, at=stop - 1, step=step)
                self._source.emit(event(Kind.TABLE, runs=single(src_slot, src_slot + 1)))
                self._source.emit(event(Kind.READ, stop=stop))
                self._source.emit(event(Kind.WRITE, runs=to_runs(dst_slots[row : row + 1])))
            self.mark_overwritten(dst_slots)
            self._fingerprinter.finish_writes(self.pool, step, dst_slots, list(fingerprints))

        self._source.d2h_queue.submit([src, dst, stops, *self._fingerprinter.start_writes(self.pool, dst)], on_host)

    def _on_host(
        self, step: int, inputs: StepInputs, unchecked_rows: int, is_commit: bool, has_conv: bool, *columns: Array
    ) -> None:
        written_indices, read_indices, starts, stops, checkpoint_stops, last_tokens, *fingerprints = columns
        written = self.pool.slots_at(written_indices)
        write_slots, checkpoint_slots, draft_slots = np.split(written, [len(starts), 2 * len(starts)])
        draft_slots = draft_slots.reshape(len(starts), -1)
        read_slots = self.pool.slots_at(read_indices)
        conv_slots = read_slots
        if has_conv:
            conv_indices, conv_stops, *fingerprints = fingerprints
            conv_slots = self.pool.slots_at(conv_indices)
        requests = np.array(inputs.requests)
        if self._losses != self._source.losses:
            self._losses = self._source.losses
            self._last_request[:] = 0

        def emit(kind: Kind, request: int, slot: int | None = None, **fields: Any) -> None:
            if slot is not None:
                fields["runs"] = single(slot, slot + 1)
            self._source.emit(Event(kind, request, self.pool.number, step=step, **fields))

        # One DECODE covers the rows that advance, by one token, the state that their last step left in the same slot.
        is_decode = (self._last_request[write_slots] == requests) & (self._last_stop[write_slots] == starts)
        is_decode &= (stops == starts + 1) & (read_slots == write_slots) & (not is_commit)
        is_decode &= ~np.isin(requests, [*inputs.discarded, *inputs.warm_ups])
        for row in np.flatnonzero(~is_decode).tolist():
            request = inputs.requests[row]
            slot = int(write_slots[row])
            reads_state = starts[row] or (row < unchecked_rows and not self._is_zeroed[slot])
            if reads_state and request not in inputs.warm_ups:
                position = max(0, int(starts[row]) - 1)
                discarded = DISCARDED if request in inputs.discarded else 0
                if conv_slots[row] != read_slots[row] and conv_stops[row] > 0:
                    conv_stop = int(conv_stops[row])
                    emit(Kind.TABLE, request, int(conv_slots[row]), at=conv_stop - 1)
                    emit(Kind.READ, request, at=conv_stop - 1, stop=conv_stop, ref=discarded)
                emit(Kind.TABLE, request, int(read_slots[row]), at=position)
                emit(Kind.READ, request, at=position, stop=position + 1, ref=discarded)
            for column in np.flatnonzero(draft_slots[row] != self.pool.trash).tolist():
                emit(Kind.WRITE, request, int(draft_slots[row, column]), at=int(starts[row]) + column)
            if stops[row] > starts[row] or not is_commit:
                emit(Kind.WRITE, request, slot, at=int(stops[row]) - 1)
                emit(Kind.TABLE, request, slot, at=int(stops[row]) - 1)
        if is_decode.any():
            decodes = np.stack([requests, starts, starts - 1, write_slots, last_tokens], dtype=np.int64)[:, is_decode]
            emit(Kind.DECODE, 0, stop=decodes.shape[1], ref=TOKENS_REPEATED, numbers=decodes.ravel())

        for row in np.flatnonzero(checkpoint_slots != self.pool.trash).tolist():
            request = inputs.requests[row]
            if not self._holds_checkpoints:  # the request has the slot only to fill it; then it is the prefix cache's
                emit(Kind.ALLOC, request, checkpoint_slots[row])
            emit(Kind.WRITE, request, checkpoint_slots[row], at=int(checkpoint_stops[row]) - 1)
            if not self._holds_checkpoints:
                emit(Kind.RELEASE, request, checkpoint_slots[row])
        self.mark_overwritten(written)
        self._last_request[write_slots] = requests
        self._last_stop[write_slots] = stops
        self._fingerprinter.finish_writes(self.pool, step, written, fingerprints)
