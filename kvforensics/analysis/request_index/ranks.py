"""Finds the records that are one request, and the pools that are one pool.

The parallel ranks of a server each record the same requests. And where segments between two streams of a run are
missing, the later stream's checkpoint names requests of the earlier one, as does a findings file.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.rank_key import RankKey, pool_indexes, rank_key
from kvforensics.events.model import Record
from kvforensics.store.joined import node_shares


class _Process(NamedTuple):
    """An engine's process, named alike in all streams of its collector's run."""

    run: Hashable
    source: int


class _Server(NamedTuple):
    name: str
    start: int  # a server that is started again has the same name


class PoolShare(NamedTuple):
    """One rank's share of a pool."""

    pool_index: int
    rank: int | None


class _Origins(NamedTuple):
    processes: dict[int, _Process]  # by source
    clocks: dict[int, tuple[object, float]]  # by request: its run, and what was added to its times


def _origins(stream: CheckedStream) -> _Origins:
    origins = _Origins({}, {})
    for share in node_shares(stream.stored, stream.results.sources, requests=stream.results.requests):
        for source, own_number in share.sources.items():
            origins.processes[source] = _Process(share.run or share.stream, own_number)
        origins.clocks.update(dict.fromkeys(share.requests, (share.run, share.clock_offset)))
    return origins


def _find_repeats(streams: Sequence[CheckedStream], origins: list[_Origins]) -> dict[int, int]:
    """For a request that an earlier stream has too, its number there. Ids are used again, but not at one instant."""
    requests = (request for stream in streams for request in stream.results.requests.values())
    several = len(streams) > 1
    carried_ids = {
        request.info["name"] for request in requests if (several and request.carried) or "run" in request.info
    }
    if not carried_ids:
        return {}
    firsts: dict[Hashable, tuple[int, bool]] = {}
    repeats = {}
    for stream, origin in zip(streams, origins, strict=True):
        seen: Counter[Hashable] = Counter()
        for local, request in stream.results.requests.items():
            if request.info["name"] not in carried_ids:
                continue
            run, clock_offset = origin.clocks[local]
            # A request that ran on another node has no arrival time here.
            if not request.arrived and not (run and request.info.get("remote")):
                continue
            rank = stream.results.sources.get(request.source, {}).get("rank")
            arrived = round(request.arrived - clock_offset, 4) if request.arrived else 0.0
            first_run = request.info.get("run", run) if run else None  # a redacted copy's segments name no run
            key = (first_run, rank, request.info["name"], arrived)
            # The writer of regained KV names its first run, and is declared again in each segment that needs it.
            seen[key] = max(seen[key], 1) if "run" in request.info else seen[key] + 1
            number = local + stream.offset
            first, first_is_carried = firsts.setdefault((key, seen[key]), (number, request.carried))
            if first != number and (first_is_carried or request.carried):
                repeats[number] = first
    return repeats


def _share_labels(infos: list[Record]) -> None:
    """Only the HTTP server's own capture knows the tenant, and the client's id without what the engine adds."""
    for field in ("client_id", "tenant", "response"):
        if known := [info[field] for info in infos if field in info]:
            for info in infos:
                info[field] = min(known, key=len)
    if aliases := list(dict.fromkeys(alias for info in infos for alias in info.get("aliases") or ())):
        for info in infos:
            info["aliases"] = aliases


class RankMatcher:
    """Also copies each request's labels to all of its records."""

    def __init__(self, streams: Sequence[CheckedStream]) -> None:
        origins = [_origins(stream) for stream in streams]
        self.repeats = _find_repeats(streams, origins)
        self.canonical: dict[int, int] = {}  # only of requests that may have several records
        self.rank_counts: dict[int, int] = {}  # by request, how many ranks its server has
        self.pool_keys: dict[str, Hashable] = {}
        self.pool_shares: dict[str, PoolShare] = {}
        self._streams = streams
        self._starts: Counter[Hashable] = Counter()
        self._server_of_process: dict[_Process, _Server] = {}
        self._server_sizes: dict[_Server, int] = {}
        self._ranks_recorded: dict[_Server, set[int]] = defaultdict(set)
        self._uses: Counter[Hashable] = Counter()  # of an id, by one process
        self._firsts: dict[Hashable, int] = {}  # by `_key`
        self._labels: dict[int, list[Record]] = defaultdict(list)  # by canonical number

        labels_of_unrecorded = []
        for stream, (processes, _) in zip(streams, origins, strict=True):
            servers = self._add_servers(stream, processes)
            self._add_pools(stream, processes, servers)
            self._add_requests(stream, processes, servers)
            for source, label in stream.results.labels:
                if source in servers:
                    key = RankKey(servers[source].name, 0, (label["name"],))
                    labels_of_unrecorded.append((self._key(processes[source], key), label))
        for use, label in labels_of_unrecorded:
            if use in self._firsts:
                self._labels[self._firsts[use]].append(dict(label))
        for infos in self._labels.values():
            _share_labels(infos)

    def missing_ranks(self) -> list[str]:
        """A sentence for each server of which some rank was not recorded."""
        return [
            f"only {len(recorded)} of a server's {size} ranks were recorded; add any other host's capture"
            for server, recorded in self._ranks_recorded.items()
            if len(recorded) < (size := self._server_sizes[server])
        ]

    def _key(self, process: _Process, key: RankKey | None) -> Hashable:
        """Count one more use of an id by this process. The result is equal for the same use on each rank."""
        self._uses[process, key] += 1
        return self._server_of_process[process], key, self._uses[process, key]

    def _add_servers(self, stream: CheckedStream, processes: dict[int, _Process]) -> dict[int, _Server]:
        """Returns each source's server."""
        servers = {}
        for source, info in stream.results.sources.items():
            if "server" not in info:
                continue
            process = processes[source]
            if process not in self._server_of_process:
                place = (info["server"], info.get("rank"))
                self._starts[place] += 1
                self._server_of_process[process] = _Server(info["server"], self._starts[place])
            server = self._server_of_process[process]
            servers[source] = server
            self._server_sizes[server] = info["ranks"]
            # A findings file clears nobody, so it need not have all ranks.
            if not stream.has_only_findings:
                # A scheduler that is no rank itself only says how many there are.
                self._ranks_recorded[server].update([info["rank"]] if "rank" in info else [])
        return servers

    def _add_pools(self, stream: CheckedStream, processes: dict[int, _Process], servers: dict[int, _Server]) -> None:
        for number, pool_index in pool_indexes(stream.results).items():
            source = stream.results.pools[number].source
            name = stream.pool_names[number]
            rank = stream.results.sources.get(source, {}).get("rank")
            self.pool_shares.setdefault(name, PoolShare(pool_index, rank))
            if owner := servers.get(source) or processes.get(source):
                self.pool_keys.setdefault(name, (owner, pool_index))

    def _add_requests(self, stream: CheckedStream, processes: dict[int, _Process], servers: dict[int, _Server]) -> None:
        for local, request in stream.results.requests.items():
            number = local + stream.offset
            if number in self.repeats:
                first = self.repeats[number]
                if first not in self.canonical:
                    self.canonical[first] = first
                    first_stream, first_local = locate(self._streams, first)
                    self._labels[first].append(first_stream.results.requests[first_local].info)
                self.canonical[number] = self.canonical[first]
            elif request.source in servers:
                use = self._key(processes[request.source], rank_key(stream.results, request.source, 0, local))
                self.canonical[number] = self._firsts.setdefault(use, number)
                self.rank_counts[number] = self._server_sizes[servers[request.source]]
            else:
                continue
            self._labels[self.canonical[number]].append(request.info)


def locate(streams: Sequence[CheckedStream], number: int) -> tuple[CheckedStream, int]:
    """The stream that has this record, and the record's number within it."""
    stream = next(stream for stream in reversed(streams) if stream.offset < number)
    return stream, number - stream.offset
