"""Which requests had sent text whose KV could have been read unseen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from kvforensics.analysis.part import Part
from kvforensics.analysis.prefixes import context_ids
from kvforensics.analysis.ranks import Ranks
from kvforensics.events.runs import Array


def senders_of(
    groups: Sequence[Array], parts: Sequence[Part], ranks: Ranks, tenants: Mapping[int, str | None]
) -> dict[int, int]:
    """By request, a group of context ids in which it has one. Text that every tenant sent discloses nothing."""
    if not any(map(len, groups)):
        return {}
    ids, places = np.unique(np.concatenate(groups), return_index=True)
    group_of = np.searchsorted(np.cumsum([len(each) for each in groups]), places, side="right")
    deepest = _deepest_matches(ids, parts, ranks)
    # Equal ids mean equal text from the first token on, so if all sent the deepest, all sent those before it.
    common = _sent_by_all(np.unique(ids[list(deepest.values())]), parts, ranks, tenants)
    return {request: int(group_of[index]) for request, index in deepest.items() if ids.item(index) not in common}


def _indices(wanted: Array, values: Array) -> tuple[Array, Array]:
    """Where `values` has one of the sorted `wanted`, and which."""
    nearest = np.searchsorted(wanted, values).clip(max=len(wanted) - 1)
    hits = np.flatnonzero(wanted[nearest] == values)
    return hits, nearest[hits]


def _deepest_matches(ids: Array, parts: Sequence[Part], ranks: Ranks) -> dict[int, int]:
    best: dict[int, tuple[int, int]] = {}  # by request: position, and index in `ids`
    for requests, positions, values in context_ids(parts, None):
        hits, indices = _indices(ids, values)
        order = np.argsort(-positions[hits], kind="stable")
        numbers, firsts = np.unique(requests[hits[order]], return_index=True)
        for number, first in zip(numbers.tolist(), order[firsts].tolist(), strict=True):
            match = int(positions[hits[first]]), int(indices[first])
            lead = ranks.lead(number)
            best[lead] = max(best.get(lead, match), match)
    return {request: index for request, (_, index) in best.items()}


def _sent_by_all(ids: Array, parts: Sequence[Part], ranks: Ranks, tenants: Mapping[int, str | None]) -> set[int]:
    everyone = set(tenants.values()) - {None}
    if len(everyone) < 2 or not len(ids):
        return set()
    senders: dict[int, set[str | None]] = defaultdict(set)
    for requests, _, values in context_ids(parts, None):
        hits, _ = _indices(ids, values)
        for request, value in zip(requests[hits].tolist(), values[hits].tolist(), strict=True):
            senders[value].add(tenants.get(ranks.lead(request)))
    return {value for value, its in senders.items() if everyone <= its}
