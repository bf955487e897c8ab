"""One request may be on record several times. Each record is checked by itself, and they are told as one.

The parallel ranks of a server run the same requests. And where segments between two parts of a run are missing, the
later part's checkpoint names requests of the earlier one, as does a findings file.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import Record
from kvforensics.events.runs import count, union, without
from kvforensics.store.joined import JoinedStream

_WORST_FIRST = ("leak", "corrupt", "inconclusive", "clean", "no reads")


def _union(records: Iterable[Record], field: str) -> Any:
    return union(*(np.array(each[field], np.int64).reshape(-1, 2) for each in records))


def _time(read: Record) -> float:
    return float(read["time"] or 0.0)


def _steps(records: list[Record]) -> int:
    """Of one rank, in order. A findings file may repeat the reads of a segment that was cut short."""
    total = 0
    overlapping = 0
    until = -1.0
    for each in records:
        if _time(each["first_read"]) > until:
            total += overlapping
            overlapping = 0
        overlapping = max(overlapping, each["steps"])
        until = max(until, _time(each["last_read"]))
    return total + overlapping


def _request(group: list[Record], incomplete: bool = False) -> Record:
    verdicts = [each["verdict"] for each in group]
    if incomplete and any(each["reads"] for each in group):
        verdicts.append("inconclusive")
    wrong = _union(group, "wrong")
    unverified = without(_union(group, "unverified"), wrong)
    return group[0] | {
        "verdict": min(verdicts, key=_WORST_FIRST.index),
        "pools": list(dict.fromkeys(pool for each in group for pool in each["pools"])),
        "exposed": any(each["exposed"] for each in group),
        "verified": without(_union(group, "verified"), union(wrong, unverified)).tolist(),
        "wrong": wrong.tolist(),
        "unverified": unverified.tolist(),
    }


def _over_time(group: list[Record]) -> Record:
    """Of one rank's records of a request, in several parts."""
    if len(group) == 1:
        return group[0]
    latest = max(group, key=lambda each: (each["ended"] or 0.0, each["length"]))
    merged = _request(group) | {field: latest[field] for field in ("status", "ended", "length")}
    return merged | {"reads": sum(each["reads"] for each in group), "pools": group[0]["pools"]}


def _share_labels(infos: list[Record]) -> None:
    """Only the HTTP server's own capture knows the tenant, and the client's id without what the engine adds."""
    for field in ("client_id", "tenant", "response"):
        if known := [info[field] for info in infos if field in info]:
            for info in infos:
                info[field] = min(known, key=len)
    if aliases := list(dict.fromkeys(alias for info in infos for alias in info.get("aliases") or ())):
        for info in infos:
            info["aliases"] = aliases


class _Process(NamedTuple):
    """A source, as all parts of its run know it."""

    run: Hashable
    source: int


class _Origins(NamedTuple):
    processes: dict[int, _Process]  # by source
    clocks: dict[int, tuple[object, float]]  # by request: its run, and what was added to its times


def _origins(part: CheckedStream) -> _Origins:
    stream = part.stored
    if not isinstance(stream, JoinedStream):
        run = stream.info.get("run")
        processes = {source: _Process(run or part, source) for source in part.results.sources}
        return _Origins(processes, dict.fromkeys(part.results.requests, (run, 0.0)))
    origins = _Origins({}, {})
    for member in stream.members:
        run = member.stream.info.get("run")
        origins.processes.update({ours: _Process(run or member, own) for own, ours in member.sources.items()})
        origins.clocks.update(dict.fromkeys(member.requests.tolist(), (run, member.clock_offset)))
    return origins


def _repeats(parts: Sequence[CheckedStream], origins: list[_Origins]) -> dict[int, int]:
    """For a request that an earlier part has too, its number there. Names are used again, but not with one arrival."""
    if len(parts) < 2:
        return {}
    carried = {each.info["name"] for part in parts for each in part.results.requests.values() if each.carried}
    firsts: dict[Hashable, tuple[int, bool]] = {}
    repeats = {}
    for part, its in zip(parts, origins, strict=True):
        seen: Counter[Hashable] = Counter()
        for number, request in part.results.requests.items():
            if request.info["name"] not in carried:
                continue
            run, shift = its.clocks[number]
            # One that ran on another node has no time here.
            if not request.arrived and not (run and request.info.get("remote")):
                continue
            rank = part.results.sources.get(request.source, {}).get("rank")
            alike = run, rank, request.info["name"], round(request.arrived and request.arrived - shift, 4)
            seen[alike] += 1
            first, was_carried = firsts.setdefault((alike, seen[alike]), (number + part.offset, request.carried))
            if first != number + part.offset and (was_carried or request.carried):
                repeats[number + part.offset] = first
    return repeats


class Ranks:
    """A request is known by its number in the first part, and on the first rank, that has it."""

    def __init__(self, parts: Sequence[CheckedStream]) -> None:
        self._leads: dict[int, int] = {}
        self._pools: dict[str, Hashable] = {}
        self._places: dict[str, tuple[int, object]] = {}  # by pool: which of its source's it is, and the rank
        self._present: dict[Hashable, set[int]] = defaultdict(set)
        self._sizes: dict[Hashable, int] = {}
        self._servers: dict[int, Hashable] = {}  # by request
        self._starts: Counter[Hashable] = Counter()
        self._server_of: dict[_Process, Hashable] = {}
        origins = [_origins(part) for part in parts]
        self._repeats = _repeats(parts, origins)
        seen: Counter[Hashable] = Counter()
        firsts: dict[Hashable, int] = {}
        labels: dict[int, list[Record]] = defaultdict(list)  # by lead
        unplaced = []
        for part, (processes, _) in zip(parts, origins, strict=True):
            servers = self._note_servers(part, processes)
            self._note_pools(part, processes, servers)
            for own, request in part.results.requests.items():
                number = own + part.offset
                if number in self._repeats:
                    first = self._repeats[number]
                    if first not in self._leads:
                        self._leads[first] = first
                        labels[first].append(_info(parts, first))
                    self._leads[number] = self._leads[first]
                elif request.source in servers:
                    use = processes[request.source], request.info["name"]
                    seen[use] += 1
                    key = servers[request.source], request.info["name"], seen[use]
                    self._leads[number] = firsts.setdefault(key, number)
                    self._servers[number] = servers[request.source]
                else:
                    continue
                labels[self._leads[number]].append(request.info)
            for source, label in part.results.labels:
                if source in servers:
                    use = processes[source], label["name"]
                    seen[use] += 1
                    unplaced.append(((servers[source], label["name"], seen[use]), label))
        for key, label in unplaced:
            if key in firsts:
                labels[firsts[key]].append(dict(label))
        for infos in labels.values():
            _share_labels(infos)
        self._records: dict[int, list[int]] = defaultdict(list)
        for number, lead in sorted(self._leads.items()):
            self._records[lead].append(number)

    def _note_servers(self, part: CheckedStream, processes: dict[int, _Process]) -> dict[int, Hashable]:
        """By source. A server that is started again has the same name."""
        servers = {}
        for source, info in part.results.sources.items():
            if "server" not in info:
                continue
            if processes[source] not in self._server_of:
                place = info["server"], info.get("rank")
                self._starts[place] += 1
                self._server_of[processes[source]] = info["server"], self._starts[place]
            server = servers[source] = self._server_of[processes[source]]
            # A findings file clears nobody, so it need not have all ranks.
            if not part.has_only_findings:
                # A scheduler that is no rank itself only says how many there are.
                self._present[server] |= {info["rank"]} if "rank" in info else set()
            self._sizes[server] = info["ranks"]
        return servers

    def _note_pools(self, part: CheckedStream, processes: dict[int, _Process], servers: dict[int, Hashable]) -> None:
        seen: Counter[int] = Counter()
        for number, pool in part.results.pools.items():
            seen[pool.source] += 1
            name = part.pool_names[number]
            self._places.setdefault(name, (seen[pool.source], part.results.sources.get(pool.source, {}).get("rank")))
            if owner := servers.get(pool.source) or processes.get(pool.source):
                self._pools.setdefault(name, (owner, seen[pool.source]))

    def canonical(self, number: int) -> int:
        return self._leads.get(number, number)

    def records(self, number: int) -> list[int]:
        """The request's numbers in all parts and on all ranks."""
        return list(self._records.get(self.canonical(number), [number]))

    def records_of_all(self, leads: Iterable[int]) -> list[int]:
        wanted = set(leads)
        return sorted(wanted.union(each for lead in wanted for each in self._records.get(lead, ())))

    def pool_key(self, name: str | None) -> Hashable:
        """The same for a pool in all parts, and for its shares on all ranks."""
        return self._pools.get(name or "", name)

    def missing(self) -> Iterator[str]:
        for server, present in self._present.items():
            if len(present) < (size := self._sizes[server]):
                yield f"only {len(present)} of a server's {size} ranks were recorded; add any other host's capture"

    def requests(self, records: list[Record]) -> list[Record]:
        groups: dict[int, list[Record]] = defaultdict(list)
        for record in records:
            groups[self.canonical(record["number"])].append(record)
        return [self._request(group) if lead in self._leads else group[0] for lead, group in groups.items()]

    def _request(self, group: list[Record]) -> Record:
        by_rank = defaultdict(list)
        for each in group:
            by_rank[self._repeats.get(each["number"], each["number"])].append(each)
        server = self._servers.get(group[0]["number"])
        return _request(list(map(_over_time, by_rank.values())), len(by_rank) < self._sizes.get(server, 1))

    def findings(self, records: list[Record]) -> list[Record]:
        """They come in order. Each keeps the slots and the witness of the rank that showed it first."""
        groups = defaultdict(list)
        for each in records:
            pool, _ = self._places[each["pool"]]
            # The reader's number already says which server's pool it is.
            groups[each["kind"], each["cause"], pool, each["reader_number"], each["writer_number"]].append(each)
        return [self._finding(group) for group in groups.values()]

    def _finding(self, group: list[Record]) -> Record:
        by_rank = defaultdict(list)
        for each in group:
            _, rank = self._places[each["pool"]]
            by_rank[rank].append(each)
        first_rank = next(iter(by_rank.values()))
        positions = _union(group, "positions")
        return group[0] | {
            "positions": positions.tolist(),
            "writer_positions": _union(group, "writer_positions").tolist(),
            "slots": _union(first_rank, "slots").tolist(),
            "token_count": count(positions),
            "steps": max(map(_steps, by_rank.values())),
            "last_read": max((each["last_read"] for each in first_rank), key=_time),
            "pools": list(dict.fromkeys(each["pool"] for each in group)),
        }


def _info(parts: Sequence[CheckedStream], number: int) -> Record:
    part = next(each for each in reversed(parts) if each.offset < number)
    return part.results.requests[number - part.offset].info
