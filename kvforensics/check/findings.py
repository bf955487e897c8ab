"""From the wrong positions of one read to findings: their kind, their cause and whose KV it was."""

import itertools

import numpy as np

from kvforensics.check import copy_route, witness
from kvforensics.check.pool import (
    BY_CACHE,
    BY_OWNER,
    BY_SHARER,
    CLAIMS_LOST,
    DOUBLED,
    GIVEN_TWICE,
    LATE,
    RIGHT_COPY,
    STRAY,
    UNFILLED,
    WRONG_COPY,
)
from kvforensics.check.results import (
    BLANK_READ,
    CAUSES,
    CORRUPT_READ,
    FOREIGN,
    KINDS,
    MISPLACED,
    TAINTED,
    RawFinding,
    TaintOrigin,
)
from kvforensics.check.sequences import NO_CLAIM, SHARED, Holding, Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK, CORRUPT, FIRST_DIGEST
from kvforensics.events.runs import Array, covers, to_runs, union


def _first_that_fits(names: tuple[str, ...], rules: list[tuple[str, Array]], otherwise: str) -> Array:
    """As `np.select`, which takes several times as long."""
    chosen = np.full(len(rules[0][1]), names.index(otherwise))
    for name, fits in reversed(rules):
        chosen[fits] = names.index(name)
    return chosen


def _kinds(sequence: Sequence, holding: Holding, slots: Array, right: Array) -> Array:
    pool = holding.pool
    held = pool.context[slots]
    # The reader's own text tells it nothing new, whoever computed the KV.
    own_text = sequence.contexts_at(pool.position[slots]) == held
    own = own_text | (pool.writer[slots] == holding.request)
    rules = [(TAINTED, right), (BLANK_READ, held == BLANK), (CORRUPT_READ, held == CORRUPT), (MISPLACED, own)]
    return _first_that_fits(KINDS, rules, FOREIGN)


def _causes(sequence: Sequence, holding: Holding, positions: Array, slots: Array, claims: Array) -> Array:
    pool, reader = holding.pool, holding.request
    how, marks = pool.how[slots], pool.marks[slots]
    written_for = np.where(how == RIGHT_COPY, pool.copied_for[slots], pool.writer[slots])
    rightly_written = ((how == BY_OWNER) | (how == RIGHT_COPY) | (how == BY_CACHE)) & (
        pool.context[slots] >= FIRST_DIGEST
    )
    shifted = pool.position[slots] != positions
    out_of_place = (how == RIGHT_COPY) & rightly_written & (written_for == reader) & shifted
    # What the cache loaded while the reader waited, it loaded for the reader.
    loaded = (how == BY_CACHE) & (pool.landed[slots] > sequence.known_since)
    claims_lost = (claims == NO_CLAIM) & (not sequence.claims_known(pool))
    route = copy_route.of(pool, slots)
    its_lookup = copy_route.looked_up_by(sequence, pool, slots, route)
    # What a wrong hit loaded can enter the prefix cache, and be hit there.
    hit_again = (route.fault == copy_route.LOOKUP) & (how == WRONG_COPY) & (claims == SHARED)
    wrong_key = (its_lookup | hit_again) & ~shifted
    rules = [
        ("cache-key", claims_lost & wrong_key),
        ("unknown", claims_lost),
        ("stale-pointer", claims == NO_CLAIM),
        ("unknown", marks & CLAIMS_LOST != 0),
        ("unfilled-page", how == UNFILLED),
        ("late-write", how == LATE),
        ("stray-write", how == STRAY),
        ("shared-write", how == BY_SHARER),
        # Two positions of one request have the same slot, so even a faithful copy overwrites one with the other.
        ("double-allocation", rightly_written & (marks & GIVEN_TWICE != 0) & shifted),
        ("cache-key", wrong_key),
        ("bad-transfer", (how == WRONG_COPY) | out_of_place | loaded | copy_route.is_faulty(route.fault)),
        ("double-allocation", rightly_written & (marks & DOUBLED != 0) & (written_for != reader)),
        ("cache-key", rightly_written & (claims == SHARED)),
    ]
    return _first_that_fits(CAUSES, rules, "unknown")


def record(
    state: CheckerState, sequence: Sequence, holding: Holding, positions: Array, right: Array, claims: Array
) -> int:
    """Record positions that are wrong, or right but tainted. Returns the origin of the first."""
    pool, reader, read = holding.pool, holding.request, holding.last_read
    slots = holding.table[positions]
    # Its own tainted KV is no news, and grows with each step after a bad read.
    news = ~right | (pool.writer[slots] != reader)
    news[0] = True
    positions, slots, right, claims = positions[news], slots[news], right[news], claims[news]
    kinds = _kinds(sequence, holding, slots, right)
    causes = np.where(right, 0, _causes(sequence, holding, positions, slots, claims))
    taints = np.where(right, pool.taint[slots], 0)
    keys = np.array([kinds, causes, pool.writer[slots], taints])
    starts = [0, *((keys[:, 1:] != keys[:, :-1]).any(axis=0).nonzero()[0] + 1).tolist()]
    groups: dict[tuple[int, ...], list[Array]] = {}
    for start, stop in itertools.pairwise([*starts, len(positions)]):
        groups.setdefault(tuple(keys[:, start].tolist()), []).append(positions[start:stop])

    for (kind, cause, writer, taint), parts in groups.items():
        members = np.concatenate(parts)
        origin = state.origins[taint - 1] if taint else None
        if origin and writer == reader:
            continue
        if read.discarded:
            state.hazard("discarded-read", read.seq, pool.number, reader, writer, holding.table[members])
            continue
        identity = KINDS[kind], origin.cause if origin else CAUSES[cause], pool.number, reader, writer
        finding = state.results.findings.setdefault(identity, RawFinding(*identity, first_seq=read.seq, origin=origin))
        _extend(state, finding, holding, members)
        if finding.kind == FOREIGN:
            read_slots = holding.table[members]
            slot = read_slots[pool.position[read_slots].argmax()]
            finding.deepest = max(finding.deepest or (0, 0), (pool.position.item(slot), pool.context.item(slot)))
    return int(taints[0]) or state.origin_number(TaintOrigin(CAUSES[causes[0]], reader, int(pool.writer[slots[0]])))


def _extend(state: CheckerState, finding: RawFinding, holding: Holding, positions: Array) -> None:
    if finding.last_seq != holding.last_read.seq:
        finding.last_seq = holding.last_read.seq
        finding.steps += 1
    slots = holding.table[positions]
    new = ~covers(finding.positions, positions) | ~covers(finding.slots, slots)
    if new.any():
        positions, slots = positions[new], slots[new]
        witness.add(state, finding, holding, positions, slots)
        finding.positions = union(finding.positions, to_runs(positions))
        finding.slots = union(finding.slots, to_runs(slots))
        if finding.writer:
            finding.writer_positions = union(finding.writer_positions, to_runs(holding.pool.position[slots]))
