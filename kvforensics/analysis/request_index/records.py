"""One `Request` for each record of a stream, and one for several records of the same request."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Request, Runs
from kvforensics.check.results import MISPLACED, RawFinding, judge_request
from kvforensics.events.runs import Array, union, without

_WORST_FIRST = ("leak", "corrupt", "inconclusive", "clean", "no reads")


def union_of(lists: Iterable[Runs]) -> Array:
    return union(*(np.array(runs, np.int64).reshape(-1, 2) for runs in lists))


def requests_in(stream: CheckedStream) -> Iterator[Request]:
    results = stream.results
    findings_by_reader: dict[int, list[RawFinding]] = defaultdict(list)
    exposed = set()
    for finding in results.findings.values():
        findings_by_reader[finding.reader].append(finding)
        if finding.writer != finding.reader and finding.kind != MISPLACED:
            exposed.add(finding.writer)
    pools_by_source = defaultdict(list)
    for number, pool in results.pools.items():
        pools_by_source[pool.source].append(stream.pool_names[number])
    for local, result in results.requests.items():
        judged = judge_request(result, findings_by_reader.get(local, []), has_read=result.reads > 0)
        yield Request(
            number=local + stream.offset,
            request=result.info.get("client_id", result.info["name"]),
            sequence=result.info["name"],
            tenant=result.info.get("tenant"),
            verdict=judged.verdict,
            exposed=local in exposed,
            status=result.status,
            arrived=result.arrived or None,
            ended=result.ended or None,
            prompt_length=result.prompt_length,
            length=result.length,
            reads=result.reads,
            verified=judged.verified.tolist(),
            wrong=judged.wrong.tolist(),
            unverified=judged.unverified.tolist(),
            pools=pools_by_source[result.source],
        )


def merge_over_ranks(records: list[Request], rank_missing: bool = False) -> Request:
    """The worst verdict counts, and a position is verified only if no record doubts it."""
    verdicts = [record.verdict for record in records]
    if rank_missing and any(record.reads for record in records):
        verdicts.append("inconclusive")
    wrong = union_of(record.wrong for record in records)
    unverified = without(union_of(record.unverified for record in records), wrong)
    verified = without(union_of(record.verified for record in records), union(wrong, unverified))
    return replace(
        records[0],
        verdict=min(verdicts, key=_WORST_FIRST.index),
        pools=list(dict.fromkeys(pool for record in records for pool in record.pools)),
        exposed=any(record.exposed for record in records),
        verified=verified.tolist(),
        wrong=wrong.tolist(),
        unverified=unverified.tolist(),
    )


def merge_sides(requests: Collection[Request]) -> list[Request]:
    """Each request once, however many servers it crossed: as its receiving side, with the worst of their verdicts."""
    by_number = {request.number: request for request in requests}
    accepted = {(request.response, request.request): request for request in requests if request.status != "rejected"}
    sides: dict[int, list[Request]] = defaultdict(list)
    for request in requests:
        last = request
        if request.status == "rejected" and not request.sent_to:  # it sent nothing, but its response has the other side
            last = accepted.get((request.response, request.request), request)
        passed = {request.number}  # in a damaged capture, requests may send to each other
        while last.sent_to in by_number and last.sent_to not in passed:
            last = by_number[last.sent_to]
            passed.add(last.number)
        sides[last.number].append(request)
    return [
        group[0] if len(group) == 1 else merge_over_ranks(sorted(group, key=lambda side: side.number != number))
        for number, group in sides.items()
    ]


def merge_over_time(records: list[Request]) -> Request:
    """Of one rank's records in several streams."""
    if len(records) == 1:
        return records[0]
    latest = max(records, key=lambda record: (record.ended or 0.0, record.length))
    return replace(
        merge_over_ranks(records),
        status=latest.status,
        ended=latest.ended,
        length=latest.length,
        reads=sum(record.reads for record in records),
        pools=records[0].pools,
    )
