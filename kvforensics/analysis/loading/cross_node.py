"""Checks nodes that are joined by transfers: senders first, and again wherever a receiver needs to know more."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import TypeVar

from kvforensics.analysis.loading.check_plan import NodeGroup, SummaryRequest, make_plan
from kvforensics.analysis.loading.node_check import IncomingSummary, NodeJob, NodeResult, WriterQuery
from kvforensics.analysis.loading.tracer import UNKNOWN_ENDPOINT
from kvforensics.check.results import CheckResults, RequestResult
from kvforensics.check.transfer_summary import TransferSummary
from kvforensics.errors import Fault
from kvforensics.store.joined import JoinedOutline, JoinedStream

# Yields jobs that can run side by side, and is sent their results. Returns the merged results, and each last job.
CheckRounds = Generator[list[NodeJob], list[NodeResult], tuple[CheckResults, list[tuple[NodeJob, NodeResult]]]]
Value = TypeVar("Value")
_MAX_ROUNDS = 16


class CrossNodeCheck:
    def __init__(self, joined: JoinedStream, outline: JoinedOutline) -> None:
        self._joined = joined
        self._plan = make_plan(joined.nodes, outline)
        self._outgoing: dict[NodeGroup, list[SummaryRequest]] = defaultdict(list)
        self._incoming: dict[NodeGroup, list[tuple[NodeGroup, SummaryRequest]]] = defaultdict(list)
        for sender, receiver, wanted in self._plan.summaries:
            self._outgoing[sender].append(wanted)
            self._incoming[receiver].append((sender, wanted))
        self._needed_in_full: set[int] = set()  # summaries, by when they are due
        self._queries: dict[NodeGroup, dict[int, WriterQuery]] = defaultdict(dict)
        self._jobs: dict[NodeGroup, NodeJob] = {}
        self._results: dict[NodeGroup, NodeResult] = {}

    def rounds(self) -> CheckRounds:
        stale = {group for wave in self._plan.waves for group in wave}
        for _ in range(_MAX_ROUNDS):
            # A receiver that is checked again may have passed wrong KV on, so its own receivers follow.
            rechecked: set[NodeGroup] = set()
            for wave in self._plan.waves:
                groups = [group for group in wave if group in stale or rechecked.intersection(self._senders(group))]
                if not groups:
                    continue
                rechecked.update(group for group in groups if self._incoming[group])
                jobs = [self._job(group) for group in groups]
                results = yield jobs
                self._jobs.update(zip(groups, jobs, strict=True))
                self._results.update(zip(groups, results, strict=True))
            stale = {other for group in self._results for other in self._ask_senders(group)}
            if not stale:
                done = [(self._jobs[group], result) for group, result in self._results.items()]
                return self._merge([result.results for _, result in done]), done
        raise Fault("the nodes' accounts of their transfers do not settle; this is a bug in kvforensics")

    def _senders(self, group: NodeGroup) -> list[NodeGroup]:
        return list(dict.fromkeys(sender for sender, _ in self._incoming[group]))

    def _job(self, group: NodeGroup) -> NodeJob:
        job = NodeJob(self._joined.only(list(group)), queries=list(self._queries[group].values()))
        job.indexes_saves = any(node in self._plan.store_nodes for node in group)
        for wanted in self._outgoing[group]:
            job.outgoing.append(wanted._replace(expected=None) if wanted.due in self._needed_in_full else wanted)
        job.local_transfers = self._plan.local_transfers.intersection(wanted.transfer for wanted in job.outgoing)
        for sender, wanted in self._incoming[group]:
            job.incoming.append(self._with_requests(sender, wanted, self._results[sender].summaries[wanted.due]))
        asked_at = self._results[group].unknown_bytes if group in self._results else {}
        for sender in self._senders(group):
            for seq, answer in self._results[sender].answers.items():
                if seq in asked_at:
                    wanted = SummaryRequest("", after=0, due=seq, expected=None, receipts=0, origin=UNKNOWN_ENDPOINT)
                    job.answers.setdefault(seq, []).append(self._with_requests(sender, wanted, answer))
        return job

    def _with_requests(self, sender: NodeGroup, wanted: SummaryRequest, summary: TransferSummary) -> IncomingSummary:
        """Add what the receiver must know of the requests that a summary names."""
        receivers = {number: self._plan.receiver(number, wanted.due) for number in summary.requests}
        receivers = {number: receiver for number, receiver in receivers.items() if receiver != number}
        at_sender = self._results[sender].results.requests
        requests = {}
        for number in {*summary.requests, *receivers.values()}:
            arrival = self._plan.arrivals[number]
            rejected = at_sender[number].rejected if number in at_sender else 0
            requests[number] = RequestResult(
                arrival.info, arrival.source, arrival.time, arrival.stop, rejected=rejected
            )
        return IncomingSummary(wanted, summary, requests, receivers)

    def _ask_senders(self, group: NodeGroup) -> set[NodeGroup]:
        """Note what this group still needs to know. Returns the groups that must be checked again for that."""
        result = self._results[group]
        stale = set()
        for sender, wanted in self._incoming[group]:
            if wanted.due in result.unproven and wanted.due not in self._needed_in_full:
                self._needed_in_full.add(wanted.due)
                stale |= {sender, group}
        for seq, fingerprints in result.unknown_bytes.items():
            # A sender answers as of the last of its transfers that this group had waited for.
            latest = {sender: wanted.after for sender, wanted in self._incoming[group] if wanted.due <= seq}
            for sender, after in latest.items():
                asked = self._queries[sender].get(seq)
                if asked is None or asked.fingerprints.tobytes() != fingerprints.tobytes():
                    self._queries[sender][seq] = WriterQuery(seq, after, fingerprints)
                    stale |= {sender, group}
        return stale

    def _merge(self, nodes: list[CheckResults]) -> CheckResults:
        """In the order in which one checker of all the events would have come upon them."""
        merged = CheckResults(
            sources=_by_number(node.sources for node in nodes),
            pools=_by_number(node.pools for node in nodes),
            requests=_by_number(node.requests for node in nodes),
            unverified_reads=_by_number(node.unverified_reads for node in nodes),
            last_time=max(node.last_time for node in nodes),
            since=min((node.since for node in nodes if node.since), default=0.0),
            until=max(node.until for node in nodes),
        )
        for node in nodes:
            merged.labels += node.labels
            merged.gaps += node.gaps
            merged.devices += node.devices
            merged.outputs += node.outputs
            merged.blind_spots += node.blind_spots
            merged.findings |= node.findings
            merged.hazards |= node.hazards
            merged.source_times |= node.source_times
            merged.checkpoints |= node.checkpoints
            merged.cuts |= node.cuts
            merged.short_receipts |= node.short_receipts
            gpus = [*merged.capture.get("devices", ()), *node.capture.get("devices", ())]
            merged.capture |= node.capture
            if gpus:
                merged.capture["devices"] = gpus
            for transfer, gap in node.unreceived_transfers.items():
                if self._plan.last_receipts.get(transfer, 0) < gap.seq:
                    merged.unreceived_transfers[transfer] = gap
        merged.gaps.sort(key=lambda gap: gap.seq)
        merged.devices.sort(key=lambda sample: sample[0])
        merged.blind_spots.sort(key=lambda spot: spot.seq)
        merged.findings = dict(sorted(merged.findings.items(), key=lambda item: item[1].first_seq))
        merged.hazards = dict(sorted(merged.hazards.items(), key=lambda item: item[1].first_seq))
        return merged


def _by_number(tables: Iterable[dict[int, Value]]) -> dict[int, Value]:
    merged = {number: value for table in tables for number, value in table.items()}
    return {number: merged[number] for number in sorted(merged)}
