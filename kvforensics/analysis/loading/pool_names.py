"""Gives each pool of a capture a name that no other has."""

from collections import Counter
from collections.abc import Hashable, Sequence

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.store.joined import node_shares


def _identities(stream: CheckedStream) -> dict[int, Hashable]:
    """A pool keeps its number for all of its collector's run. A redacted copy has no run id, so the rank counts too."""
    results = stream.results
    ranks = {number: results.sources.get(pool.source, {}).get("rank") for number, pool in results.pools.items()}
    shares = node_shares(stream.stored, pools=stream.pool_names)
    return {pool: (share.run, ranks[pool], own_number) for share in shares for pool, own_number in share.pools.items()}


def name_pools(streams: Sequence[CheckedStream]) -> None:
    """A name that several streams use gets the stream's number. A findings file uses the name that its pool has."""
    recorded = [stream for stream in streams if not stream.has_only_findings]
    findings_files = [stream for stream in streams if stream.has_only_findings]
    uses = Counter(name for stream in recorded for name in stream.pool_names.values())
    names: dict[Hashable, str] = {}
    for number, stream in enumerate(recorded, 1):
        for pool, identity in _identities(stream).items():
            name = stream.pool_names[pool]
            stream.pool_names[pool] = f"{number}:{name}" if uses[name] > 1 else name
            names.setdefault(identity, stream.pool_names[pool])
    for number, stream in enumerate(findings_files, len(recorded) + 1):
        for pool, identity in _identities(stream).items():
            if identity not in names:
                name = stream.pool_names[pool]
                names[identity] = f"{number}:{name}" if uses[name] else name
                uses[name] += 1
            stream.pool_names[pool] = names[identity]
