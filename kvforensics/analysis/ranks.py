"""The parallel ranks of a server run the same requests. Each is checked by itself, and they are told as one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kvforensics.analysis.part import Part
from kvforensics.events.model import Record
from kvforensics.events.runs import count, union, without

_WORST_FIRST = ("leak", "corrupt", "inconclusive", "clean", "no reads")


def _union(records: Iterable[Record], field: str) -> Any:
    return union(*(np.array(each[field], np.int64).reshape(-1, 2) for each in records))


def _finding(group: list[Record]) -> Record:
    positions = _union(group, "positions")
    return group[0] | {
        "positions": positions.tolist(),
        "writer_positions": _union(group, "writer_positions").tolist(),
        "token_count": count(positions),
        "steps": max(each["steps"] for each in group),
        "pools": list(dict.fromkeys(each["pool"] for each in group)),
    }


def _share_labels(infos: list[Record]) -> None:
    """Only the HTTP server's own capture knows the tenant, and the client's id without what the engine adds."""
    for field in ("client_id", "tenant"):
        if known := [info[field] for info in infos if field in info]:
            for info in infos:
                info[field] = min(known, key=len)


class Ranks:
    """A request is known by its number on the first rank that has it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._leads: dict[int, int] = {}
        self._pools: dict[str, Hashable] = {}
        self._present: dict[Hashable, set[int]] = defaultdict(set)
        self._sizes: dict[Hashable, int] = {}
        self._servers: dict[int, Hashable] = {}  # by request
        starts: Counter[Hashable] = Counter()
        firsts: dict[Hashable, int] = {}
        labels: dict[Hashable, list[Record]] = defaultdict(list)
        for part in parts:
            servers = {}
            for source, info in part.results.sources.items():
                if "server" in info:
                    # A server that is started again has the same name.
                    place = info["server"], info.get("rank")
                    starts[place] += 1
                    server = servers[source] = info["server"], starts[place]
                    # A scheduler that is no rank itself only says how many there are.
                    self._present[server] |= {info["rank"]} if "rank" in info else set()
                    self._sizes[server] = info["ranks"]
            seen: Counter[Hashable] = Counter()
            for number, pool in part.results.pools.items():
                if pool.source in servers:
                    seen[pool.source] += 1
                    self._pools[part.pool_names[number]] = servers[pool.source], seen[pool.source]
            for number, request in part.results.requests.items():
                if request.source in servers:
                    seen[request.source, request.info["name"]] += 1
                    key = servers[request.source], request.info["name"], seen[request.source, request.info["name"]]
                    self._leads[number + part.offset] = firsts.setdefault(key, number + part.offset)
                    self._servers[number + part.offset] = servers[request.source]
                    labels[key].append(request.info)
            for source, label in part.results.labels:
                seen[source, label["name"]] += 1
                labels[servers.get(source), label["name"], seen[source, label["name"]]].append(dict(label))
        for infos in labels.values():
            _share_labels(infos)

    def lead(self, number: int) -> int:
        return self._leads.get(number, number)

    def of(self, number: int) -> list[int]:
        """The request's numbers on all ranks."""
        return [each for each, lead in self._leads.items() if lead == self.lead(number)] or [number]

    def of_all(self, leads: Iterable[int]) -> list[int]:
        wanted = set(leads)
        return sorted(wanted.union(each for each, lead in self._leads.items() if lead in wanted))

    def pool(self, name: str | None) -> Hashable:
        """The same for a pool's parts on all ranks."""
        return self._pools.get(name or "", name)

    def missing(self) -> Iterator[str]:
        for server, present in self._present.items():
            if len(present) < (size := self._sizes[server]):
                yield f"only {len(present)} of a server's {size} ranks were recorded; add any other host's capture"

    def requests(self, records: list[Record]) -> list[Record]:
        groups = defaultdict(list)
        for record in records:
            groups[self.lead(record["number"])].append(record)
        return [self._request(group) if lead in self._leads else group[0] for lead, group in groups.items()]

    def _request(self, group: list[Record]) -> Record:
        verdicts = [each["verdict"] for each in group]
        verdicts += ["inconclusive"] * (
            len(group) < self._sizes[self._servers[group[0]["number"]]] and any(each["reads"] for each in group)
        )
        wrong = _union(group, "wrong")
        unverified = without(_union(group, "unverified"), wrong)
        return group[0] | {
            "verdict": min(verdicts, key=_WORST_FIRST.index),
            "pools": [pool for each in group for pool in each["pools"]],
            "exposed": any(each["exposed"] for each in group),
            "verified": without(_union(group, "verified"), union(wrong, unverified)).tolist(),
            "wrong": wrong.tolist(),
            "unverified": unverified.tolist(),
        }

    def findings(self, records: list[Record]) -> list[Record]:
        """Each keeps the slots and the witness of its first rank."""
        groups = defaultdict(list)
        for each in records:
            key = each["kind"], each["cause"], self.pool(each["pool"]), each["reader_number"], each["writer_number"]
            groups[key].append(each)
        return [_finding(group) for group in groups.values()]
