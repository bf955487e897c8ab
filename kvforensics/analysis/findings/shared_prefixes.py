"""One hazard for all the hits on one prefix. With a common system prompt, nearly every request has such a hit."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kvforensics.analysis.results import Hazard, SharedPrefix


class Occurrence(NamedTuple):
    hazard: Hazard
    prefix: int  # of a hit, the context id at which it starts; otherwise 0


def group_hits(occurrences: Iterable[Occurrence]) -> list[Hazard]:
    """In the order of each hazard's first occurrence."""
    hazards: list[Hazard | list[Hazard]] = []
    hits: dict[Hashable, list[Hazard]] = {}
    for hazard, prefix in occurrences:
        if not prefix:
            hazards.append(hazard)
            continue
        same_prefix = hits.setdefault((hazard.kind, prefix), [])
        if not same_prefix:
            hazards.append(same_prefix)
        same_prefix.append(hazard)
    return [SharedPrefix.of(item) if isinstance(item, list) else item for item in hazards]
