"""Turns the wrong positions of one read into findings: their kind, their cause and whose KV it was."""

import itertools

import numpy as np

from kvforensics.check.causes import CAUSES, CAUSES_BY_CODE, WrongReads, diagnose
from kvforensics.check.results import (
    BLANK_READ,
    CORRUPT_READ,
    FOREIGN,
    KINDS,
    MISPLACED,
    TAINTED,
    RawFinding,
    TaintOrigin,
)
from kvforensics.check.sequences import Holding, Sequence
from kvforensics.check.state import CheckerState
from kvforensics.check.witness import MAX_ENTRIES, WitnessBuilder
from kvforensics.events.model import BLANK, CORRUPT
from kvforensics.events.runs import Array, covers, to_runs, union


def record(
    state: CheckerState, sequence: Sequence, holding: Holding, positions: Array, right: Array, claims: Array
) -> int:
    """Record positions that are wrong, or `right` but tainted. Returns the number of the first one's taint origin."""
    pool = holding.pool
    reader = holding.request
    read = holding.last_read
    # The reader's own tainted KV grows with each step after a bad read, and is no new finding.
    relevant = ~right | (pool.writer[holding.table[positions]] != reader)
    relevant[0] = True
    positions = positions[relevant]
    right = right[relevant]
    slots = holding.table[positions]
    kinds = _kinds(sequence, holding, slots, right)
    codes = np.where(right, 0, diagnose(WrongReads(sequence, holding, positions, slots, claims[relevant])))
    taints = np.where(right, pool.taint[slots], 0)

    groups = _group(positions, np.array([kinds, codes, pool.writer[slots], taints]))
    for (kind, code, writer, taint), members in groups.items():
        origin = state.origins[taint - 1] if taint else None
        if origin and writer == reader:
            continue
        if read.discarded:
            state.hazard("discarded-read", read.seq, pool.number, reader, writer, holding.table[members])
            continue
        cause = origin.cause if origin else CAUSES_BY_CODE[code].name
        key = KINDS[kind], cause, pool.number, reader, writer
        finding = state.results.findings.setdefault(key, RawFinding(*key, first_seq=read.seq, origin=origin))
        _extend(state, finding, holding, members)
    if taints[0]:
        return int(taints[0])
    return state.origin_number(TaintOrigin(CAUSES_BY_CODE[codes.item(0)].name, reader, pool.writer.item(slots[0])))


def _kinds(sequence: Sequence, holding: Holding, slots: Array, right: Array) -> Array:
    """Indices into KINDS. A later line overrides an earlier one."""
    pool = holding.pool
    contexts = pool.context[slots]
    # The reader's own text tells it nothing new, whoever computed the KV.
    own_text = sequence.contexts_at(pool.position[slots]) == contexts
    kinds = np.full(len(slots), KINDS.index(FOREIGN))
    kinds[own_text | (pool.writer[slots] == holding.request)] = KINDS.index(MISPLACED)
    kinds[contexts == CORRUPT] = KINDS.index(CORRUPT_READ)
    kinds[contexts == BLANK] = KINDS.index(BLANK_READ)
    kinds[right] = KINDS.index(TAINTED)
    return kinds


def _group(positions: Array, keys: Array) -> dict[tuple[int, ...], Array]:
    """The positions by their column of `keys`, in the order of first appearance."""
    [changes] = (keys[:, 1:] != keys[:, :-1]).any(axis=0).nonzero()
    groups: dict[tuple[int, ...], list[Array]] = {}
    for start, stop in itertools.pairwise([0, *(changes + 1).tolist(), len(positions)]):
        groups.setdefault(tuple(keys[:, start].tolist()), []).append(positions[start:stop])
    return {key: np.concatenate(parts) for key, parts in groups.items()}


def _extend(state: CheckerState, finding: RawFinding, holding: Holding, positions: Array) -> None:
    pool = holding.pool
    slots = holding.table[positions]
    if finding.last_seq != holding.last_read.seq:
        finding.last_seq = holding.last_read.seq
        finding.steps += 1
    if finding.kind == FOREIGN:
        slot = slots[pool.position[slots].argmax()]
        finding.deepest = max(finding.deepest or (0, 0), (pool.position.item(slot), pool.context.item(slot)))
    new = ~covers(finding.positions, positions) | ~covers(finding.slots, slots)
    if not new.any():
        return
    positions = positions[new]
    slots = slots[new]
    if len(finding.witness) < MAX_ENTRIES:
        witness = WitnessBuilder(state, finding, holding, positions, slots)
        witness.add_writes()
        witness.add_claims()
        for add_for_cause in CAUSES[finding.cause].witness:
            add_for_cause(witness)
        witness.add_read()
    finding.positions = union(finding.positions, to_runs(positions))
    finding.slots = union(finding.slots, to_runs(slots))
    if finding.writer:
        finding.writer_positions = union(finding.writer_positions, to_runs(pool.position[slots]))
