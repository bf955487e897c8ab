"""Turns the wrong positions of one read into findings: their kind, their cause and whose KV it was."""

import itertools

import numpy as np

from kvforensics.check.bad_ranges import BadRange, BadRanges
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
from kvforensics.check.sequences import FirstBadRead, Holding, Sequence
from kvforensics.check.state import CheckerState
from kvforensics.check.witness import MAX_ENTRIES, WitnessBuilder
from kvforensics.events.model import BLANK, CORRUPT
from kvforensics.events.runs import Array, covers, expand, to_runs, union


def record(
    state: CheckerState, sequence: Sequence, holding: Holding, positions: Array, right: Array, claims: Array
) -> list[BadRange]:
    """Record positions that are wrong, or `right` but tainted."""
    pool = holding.pool
    reader = holding.request
    read = holding.last_read
    slots = holding.table[positions]
    keys = np.zeros((4, len(positions)), np.int64)
    kinds, codes, writers, taints = keys
    kinds[:] = KINDS.index(TAINTED)
    writers[:] = pool.writer[slots]
    taints[right] = pool.taint[slots[right]]
    if len(wrong := np.flatnonzero(~right)):
        kinds[wrong] = _kinds(sequence, holding, slots[wrong])
        codes[wrong] = diagnose(WrongReads(sequence, holding, positions[wrong], slots[wrong], claims[wrong]))

    ranges = []
    for (kind, code, writer, taint), runs in _group(positions, keys).items():
        origin = state.origins[taint - 1] if taint else None
        cause = origin.cause if origin else CAUSES_BY_CODE[code].name
        key = None
        if origin and writer == reader:
            pass  # the reader's own tainted KV grows with each step after a bad read, and is no new finding
        elif read.discarded:
            state.hazard("discarded-read", read.seq, pool.number, reader, writer, holding.table[expand(np.array(runs))])
        else:
            key = KINDS[kind], cause, pool.number, reader, writer
            finding = state.results.findings.setdefault(key, RawFinding(*key, first_seq=read.seq, origin=origin))
            _extend(state, finding, holding, expand(np.array(runs)))
        number = taint or state.origin_number(TaintOrigin(cause, reader, writer))
        ranges += [BadRange(start, stop, key, number) for start, stop in runs]
    return sorted(ranges, key=lambda bad: bad.start)


def repeat(state: CheckerState, known: BadRanges, seq: int, step: int) -> FirstBadRead | None:
    """The read at event `seq` has met all these ranges."""
    for key in known.findings:
        _count_read(state.results.findings[key], seq)
    return FirstBadRead(known.ranges[0].start, known.ranges[0].origin, step) if known.ranges else None


def _count_read(finding: RawFinding, seq: int) -> None:
    if finding.last_seq != seq:
        if not finding.steps:  # the collector sets them to 0 once an earlier segment has counted its reads so far
            finding.first_seq = seq
        finding.last_seq = seq
        finding.steps += 1


def _kinds(sequence: Sequence, holding: Holding, slots: Array) -> Array:
    """Indices into KINDS. A later line overrides an earlier one."""
    pool = holding.pool
    contexts = pool.context[slots]
    # The reader's own text tells it nothing new, whoever computed the KV.
    own_text = sequence.contexts_at(pool.position[slots]) == contexts
    kinds = np.full(len(slots), KINDS.index(FOREIGN))
    kinds[own_text | (pool.writer[slots] == holding.request)] = KINDS.index(MISPLACED)
    kinds[contexts == CORRUPT] = KINDS.index(CORRUPT_READ)
    kinds[contexts == BLANK] = KINDS.index(BLANK_READ)
    return kinds


def _group(positions: Array, keys: Array) -> dict[tuple[int, ...], list[tuple[int, int]]]:
    """Runs of the positions by their column of `keys`, in the order of first appearance."""
    [changes] = ((keys[:, 1:] != keys[:, :-1]).any(axis=0) | (positions[1:] != positions[:-1] + 1)).nonzero()
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for start, stop in itertools.pairwise([0, *(changes + 1).tolist(), len(positions)]):
        run = positions.item(start), positions.item(stop - 1) + 1
        groups.setdefault(tuple(keys[:, start].tolist()), []).append(run)
    return groups


def _extend(state: CheckerState, finding: RawFinding, holding: Holding, positions: Array) -> None:
    pool = holding.pool
    slots = holding.table[positions]
    _count_read(finding, holding.last_read.seq)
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
