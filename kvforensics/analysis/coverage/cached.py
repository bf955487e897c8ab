"""Which requests had sent text whose KV could have been read unseen."""

from collections.abc import Sequence

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.tenants.prefixes import context_ids, not_sent_by_all, places_in
from kvforensics.events.runs import Array


def senders_of(groups: Sequence[Array], parts: Sequence[CheckedStream], ranks: Ranks) -> dict[int, int]:
    """By request, a group of context ids in which it has one. Text that every tenant sent discloses nothing."""
    if not any(map(len, groups)):
        return {}
    ids, places = np.unique(np.concatenate(groups), return_index=True)
    group_of = np.searchsorted(np.cumsum([len(each) for each in groups]), places, side="right")
    deepest = _deepest_matches(ids, parts, ranks)
    # Equal ids mean equal text from the first token on, so if all sent the deepest, all sent those before it.
    if not deepest:
        return {}
    private = set(not_sent_by_all(np.unique(ids[list(deepest.values())]), parts).tolist())
    return {request: int(group_of[index]) for request, index in deepest.items() if ids.item(index) in private}


def _deepest_matches(ids: Array, parts: Sequence[CheckedStream], ranks: Ranks) -> dict[int, int]:
    best: dict[int, tuple[int, int]] = {}  # by request: position, and index in `ids`
    for requests, positions, values in context_ids(parts, None):
        places = places_in(ids, values)
        hits = np.flatnonzero(places >= 0)
        order = np.argsort(-positions[hits], kind="stable")
        numbers, firsts = np.unique(requests[hits[order]], return_index=True)
        for number, first in zip(numbers.tolist(), order[firsts].tolist(), strict=True):
            match = int(positions[hits[first]]), int(places[hits[first]])
            lead = ranks.canonical(number)
            best[lead] = max(best.get(lead, match), match)
    return {request: index for request, (_, index) in best.items()}
