"""Speculative decoding, as the target model sees it. The draft model's own cache is not watched.

A step that verifies drafts is recorded as if all were accepted, and the next step replaces those that were not.
"""

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recorder import StepInputs


def in_line(tokens: Tensor, positions: Tensor, starts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each request's tree of drafts as one sequence, in the order of its slots.

    Past the first branch that is a fiction, so those tokens are complemented: their context is then nobody's.
    """
    size = len(starts) * width
    places = starts[:, None] + torch.arange(width, device=starts.device)
    branched = (positions[:size].view_as(places) != places).cumsum(1).flatten() > 0
    return torch.where(branched, ~tokens[:size], tokens[:size]).long(), places.flatten()


class Tree:
    """The step that has just verified a tree. The engine then moves each accepted path to the front."""

    def __init__(self, probe: Probe, number: int, step: StepInputs) -> None:
        self._probe, self._number, self._step = probe, number, step
        self._holders: dict[tuple[KVPool, int], int] = {}

    def accept(self, counts: Tensor, paths: Tensor) -> None:
        """Row i of `paths` starts with `counts[i]` places among the step's tokens."""
        step = self._step
        writes = [tables.written(len(step.requests)) for tables in step.tables]
        self._probe.source.d2h_queue.submit([counts, paths, step.tokens, step.positions, *writes], self._landed)

    def _landed(self, counts: Array, paths: Array, tokens: Array, positions: Array, *writes: Array) -> None:
        slots = {tables.pool: written for tables, written in zip(self._step.tables, writes, strict=True)}
        width = len(tokens) // len(self._step.requests)
        for row, request in enumerate(self._step.requests):
            path, own = paths[row, : counts[row]], slice(row * width, (row + 1) * width)
            if np.array_equal(path, np.arange(own.start, own.start + len(path))):
                continue
            self._holders |= {(pool, slot): request for pool in slots for slot in slots[pool][own].tolist()}
            accepted = np.where(tokens[path] < 0, ~tokens[path], tokens[path])
            written = {pool: slots[pool][path] for pool in slots}
            self._probe.accept(request, self._number, int(positions[own.start]), accepted, written)

    def move(self, pool: KVPool, origins: Tensor, targets: Tensor) -> None:
        self._probe.copies.moved(pool, origins, targets, lambda slot: self._holders.get((pool, slot), 0))
