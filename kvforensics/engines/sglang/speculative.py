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

    def accept(self, accept_lens: Tensor, accept_index: Tensor) -> None:
        """Row i of `accept_index` starts with `accept_lens[i]` indices into the step's tokens."""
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

    def move(self, pool: KVPool, src_loc: Tensor, tgt_loc: Tensor) -> None:
        self._probe.copies.record_move(pool, src_loc, tgt_loc, lambda slot: self._holders.get((pool, slot), 0))
