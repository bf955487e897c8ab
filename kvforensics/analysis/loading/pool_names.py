"""One name for each pool of a capture."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.store.joined import JoinedStream


def _in_their_runs(part: CheckedStream) -> Iterator[tuple[int, Hashable]]:
    """A pool keeps its number for all of its collector's run."""
    if isinstance(part.stored, JoinedStream):
        for member in part.stored.members:
            yield from ((ours, (member.stream.info.get("run"), own)) for own, ours in member.pools.items() if own)
    else:
        yield from ((number, (part.stored.info.get("run"), number)) for number in part.pool_names)


def name_pools(parts: Sequence[CheckedStream]) -> None:
    """A name that several parts use gets the part's number. A findings file uses the name that its pool has already."""
    recorded = [part for part in parts if not part.has_only_findings]
    uses = Counter(name for part in recorded for name in part.pool_names.values())
    names: dict[Hashable, str] = {}
    for index, part in enumerate(recorded, 1):
        part.pool_names = {
            pool: f"{index}:{name}" if uses[name] > 1 else name for pool, name in part.pool_names.items()
        }
        names = {place: part.pool_names[pool] for pool, place in _in_their_runs(part)} | names
    for index, part in enumerate((each for each in parts if each.has_only_findings), len(recorded) + 1):
        for pool, place in _in_their_runs(part):
            if place not in names:
                name = part.pool_names[pool]
                names[place] = f"{index}:{name}" if uses[name] else name
                uses[name] += 1
            part.pool_names[pool] = names[place]
