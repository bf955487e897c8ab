"""Speculative decoding, as the target model sees it. The draft model's own cache is not recorded.

A target-verify step is recorded as if all draft tokens were accepted, and the next step replaces those that were not.
"""

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder, StateIndices

_NO_TOKEN = -1  # bit-inverted, like the tokens past a tree's first branch


def flatten_trees(input_ids: Tensor, positions: Tensor, seq_lens: Tensor, num_drafts: int) -> tuple[Tensor, Tensor]:
    """Each request's draft tree as one sequence in slot order: its token ids and positions.

    Past the first branch that is not the tokens' real context, so their ids are bit-inverted, to match no request's.
    """
    num_tokens = len(seq_lens) * num_drafts
    linear_positions = seq_lens[:, None] + torch.arange(num_drafts, device=seq_lens.device)
    branched = (positions[:num_tokens].view_as(linear_positions) != linear_positions).cumsum(1).flatten() > 0
    return torch.where(branched, ~input_ids[:num_tokens], input_ids[:num_tokens]).long(), linear_positions.flatten()


class VerifiedTrees:
    """The step that has just verified draft trees. The engine then moves each accepted path to the front."""

    def __init__(self, probe: Probe, step: int, inputs: StepInputs) -> None:
        self._probe = probe
        self._step = step
        self._inputs = inputs
        self._holders: dict[tuple[KVPool, int], int] = {}  # by pool and slot
        self._accepted: tuple[Tensor, Tensor] | None = None  # the arguments of `accept`

    def accept(self, accept_lens: Tensor, accept_index: Tensor) -> None:
        """Row i of `accept_index` starts with `accept_lens[i]` indices into the step's tokens."""
        self._accepted = accept_lens, accept_index
        inputs = self._inputs
        slot_mappings = [metadata.written_indices(len(inputs.requests)) for metadata in inputs.attn_metadata]
        tensors = [accept_lens, accept_index, inputs.input_ids, inputs.positions, *slot_mappings]
        self._probe.source.d2h_queue.submit(tensors, self._on_host)

    def _on_host(
        self, accept_lens: Array, accept_index: Array, input_ids: Array, positions: Array, *slot_mappings: Array
    ) -> None:
        slots = dict(zip((metadata.pool for metadata in self._inputs.attn_metadata), slot_mappings, strict=True))
        num_drafts = len(input_ids) // len(self._inputs.requests)
        for row, request in enumerate(self._inputs.requests):
            path = accept_index[row, : accept_lens[row]]
            tree = slice(row * num_drafts, (row + 1) * num_drafts)
            if np.array_equal(path, np.arange(tree.start, tree.start + len(path))):
                continue
            self._holders |= {(pool, slot): request for pool in slots for slot in slots[pool][tree].tolist()}
            accepted = np.where(input_ids[path] < 0, ~input_ids[path], input_ids[path])
            written = {pool: slots[pool][path] for pool in slots}
            self._probe.accept_draft_tokens(request, self._step, int(positions[tree.start]), accepted, written)

    def depths(self, nodes: Tensor, starts: Tensor) -> Tensor:
        """For one node of each tree, its index in the accepted path. -1 stays -1. Call after `accept`.

        A node off that path is recorded as one more token after it, which matches no request's.
        """
        assert self._accepted is not None
        num_reqs = len(nodes)
        accept_lens, accept_index = (tensor[:num_reqs].long() for tensor in self._accepted)
        num_drafts = len(self._inputs.input_ids) // num_reqs
        roots = torch.arange(num_reqs, device=nodes.device) * num_drafts
        is_node = accept_index == (roots + nodes)[:, None]
        is_rejected = (nodes >= 0) & ~is_node.any(1)

        def on_host(rejected: Array, positions: Array) -> None:
            for row in np.flatnonzero(rejected).tolist():
                request = self._inputs.requests[row]
                self._probe.accept_draft_tokens(request, self._step, int(positions[row]), np.array([_NO_TOKEN]), {})

        self._probe.source.d2h_queue.submit([is_rejected.long(), starts + accept_lens], on_host)
        return torch.where(is_rejected, accept_lens, is_node.long().argmax(1)).masked_fill_(nodes < 0, -1)

    def move(self, pool: KVPool, src_loc: Tensor, tgt_loc: Tensor) -> None:
        self._probe.copies.record_move(pool, src_loc, tgt_loc, lambda slot: self._holders.get((pool, slot), 0))


class VerifiedStates:
    """The step that has just verified drafts, in a model with recurrent state.

    It has read each request's state, and left it as it was. The engine then commits the state after one of the drafts.
    """

    def __init__(self, recorder: RecurrentStateRecorder, step: int, inputs: StepInputs, read: StateIndices) -> None:
        self._recorder = recorder
        self._step = step
        self._inputs = inputs
        self._read = read

    def commit(
        self,
        slots: Tensor,
        drafts: Tensor,
        checkpoint_slots: Tensor | None,
        checkpoint_drafts: Tensor | None,
        trees: VerifiedTrees | None,
    ) -> None:
        """Each slot has just got the state after that draft of its request. The kernel skips negative values."""
        write_slots, stops = self._written(slots, drafts, trees)
        states = self._read._replace(write_slots=write_slots, stops=stops, is_commit=True)
        if checkpoint_slots is not None and checkpoint_drafts is not None:
            checkpoint_slots, checkpoint_stops = self._written(checkpoint_slots, checkpoint_drafts, trees)
            states = states._replace(checkpoint_slots=checkpoint_slots, checkpoint_stops=checkpoint_stops)
        self._recorder.record(self._step, self._inputs, states)

    def _written(self, slots: Tensor, drafts: Tensor, trees: VerifiedTrees | None) -> tuple[Tensor, Tensor]:
        """The slots, and how many tokens their states cover. A row that is skipped has the trash slot."""
        starts = self._read.starts
        slots = slots[: len(starts)].long()
        drafts = drafts[: len(starts)].long()
        is_skipped = (slots < 0) | (drafts < 0)
        drafts = drafts.masked_fill(is_skipped, -1)
        depths = trees.depths(drafts, starts) if trees else drafts
        return slots.masked_fill(is_skipped, self._recorder.pool.trash), starts + depths + 1
