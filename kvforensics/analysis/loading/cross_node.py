"""Checking nodes that are joined by transfers: senders first, and again wherever a receiver needs to know more."""

from collections import defaultdict
from collections.abc import Generator

from kvforensics.analysis.loading.check_plan import NodeGroup, SummaryRequest, plan
from kvforensics.analysis.loading.node_check import IncomingSummary, NodeJob, NodeResult, WriterQuery
from kvforensics.analysis.loading.tracer import UNKNOWN_ENDPOINT
from kvforensics.check.results import CheckResults, RequestResult
from kvforensics.check.transfer_summary import TransferSummary
from kvforensics.errors import Fault
from kvforensics.store.joined import JoinedOutline, JoinedStream

# Yields jobs that can run side by side, is sent their outcomes, and returns the results with each crew's last job.
CheckRounds = Generator[list[NodeJob], list[NodeResult], tuple[CheckResults, list[tuple[NodeJob, NodeResult]]]]
_MAX_ROUNDS = 16


class CrossNodeCheck:
    def __init__(self, joined: JoinedStream, marks: JoinedOutline) -> None:
        self._joined, self._post = joined, plan(joined.members, marks)
        self._outgoing: dict[NodeGroup, list[SummaryRequest]] = defaultdict(list)
        self._incoming: dict[NodeGroup, list[tuple[NodeGroup, SummaryRequest]]] = defaultdict(list)
        for sender, receiver, order in self._post.orders:
            self._outgoing[sender].append(order)
            self._incoming[receiver].append((sender, order))
        self._whole: set[int] = set()  # the parcels to send whole, by when they are due
        self._questions: dict[NodeGroup, dict[int, WriterQuery]] = defaultdict(dict)
        self._done: dict[NodeGroup, tuple[NodeJob, NodeResult]] = {}

    def course(self) -> CheckRounds:
        stale = {crew for wave in self._post.waves for crew in wave}
        for _ in range(_MAX_ROUNDS):
            # What is wrong at a receiver may have been passed on from it.
            changed: set[NodeGroup] = set()
            for wave in self._post.waves:
                due = [crew for crew in wave if crew in stale or changed & self._senders(crew)]
                changed |= {crew for crew in due if self._incoming[crew]}
                jobs = list(map(self._job, due))
                self._done |= zip(due, zip(jobs, (yield jobs) if jobs else (), strict=True), strict=True)
            if not (stale := {each for crew in self._done for each in self._follow_up(crew)}):
                return self._merged(), list(self._done.values())
        raise Fault("the nodes' accounts of their transfers do not settle; this is a bug in kvforensics")

    def _senders(self, crew: NodeGroup) -> set[NodeGroup]:
        return {sender for sender, _ in self._incoming[crew]}

    def _job(self, crew: NodeGroup) -> NodeJob:
        orders = [each._replace(expected=None) if each.due in self._whole else each for each in self._outgoing[crew]]
        job = NodeJob(self._joined.only(list(crew)), orders=orders, questions=list(self._questions[crew].values()))
        job.kept = self._post.kept_at_home.intersection(each.transfer for each in orders)
        for sender, order in self._incoming[crew]:
            job.deliveries.append(self._delivery(sender, order, self._done[sender][1].letters[order.due]))
        asked = self._done[crew][1].asked if crew in self._done else {}
        for sender in dict.fromkeys(sender for sender, _ in self._incoming[crew]):
            for seq, letter in self._done[sender][1].answers.items():
                if seq in asked:
                    order = SummaryRequest("", 0, seq, None, 0, UNKNOWN_ENDPOINT)
                    job.answers.setdefault(seq, []).append(self._delivery(sender, order, letter))
        return job

    def _delivery(self, sender: NodeGroup, order: SummaryRequest, letter: TransferSummary) -> IncomingSummary:
        theirs, named = self._done[sender][1].results.requests, letter.requests
        receivers = {each: taker for each in named if (taker := self._post.receiver(each, order.due)) != each}
        guests = {}
        for number in {*named, *receivers.values()}:
            arrival, rejected = self._post.arrivals[number], theirs[number].rejected if number in theirs else 0
            guests[number] = RequestResult(arrival.info, arrival.source, arrival.time, arrival.stop, rejected=rejected)
        return IncomingSummary(order, letter, guests, receivers)

    def _follow_up(self, crew: NodeGroup) -> set[NodeGroup]:
        """Pass on what it needs to know, and return who has to be checked again for that."""
        outcome, again = self._done[crew][1], set()
        for sender, order in self._incoming[crew]:
            if order.due in outcome.doubted and order.due not in self._whole:
                self._whole.add(order.due)
                again |= {sender, crew}
        for seq, fingerprints in outcome.asked.items():
            # A sender answers as of the last of its transfers that the asker had waited for.
            latest = {sender: order.after for sender, order in self._incoming[crew] if order.due <= seq}
            for sender, after in latest.items():
                known = self._questions[sender].get(seq)
                if known is None or known.fingerprints.tobytes() != fingerprints.tobytes():
                    self._questions[sender][seq] = WriterQuery(seq, after, fingerprints)
                    again |= {sender, crew}
        return again

    def _merged(self) -> CheckResults:
        """In the order in which one checker of all the events would have come upon them."""
        each = [outcome.results for _, outcome in self._done.values()]
        merged = CheckResults(
            sources=dict(sorted(pair for its in each for pair in its.sources.items())),
            pools=dict(sorted(pair for its in each for pair in its.pools.items())),
            requests=dict(sorted(pair for its in each for pair in its.requests.items())),
            labels=[label for its in each for label in its.labels],
            gaps=sorted((gap for its in each for gap in its.gaps), key=lambda gap: gap.seq),
            devices=sorted((sample for its in each for sample in its.devices), key=lambda sample: sample[0]),
            blind_spots=sorted((spot for its in each for spot in its.blind_spots), key=lambda spot: spot.seq),
            unverified_reads=dict(sorted(pair for its in each for pair in its.unverified_reads.items())),
            source_times={source: time for its in each for source, time in its.source_times.items()},
            checkpoints={seq: time for its in each for seq, time in its.checkpoints.items()},
            cuts={seq: time for its in each for seq, time in its.cuts.items()},
            short_receipts={seq: filled for its in each for seq, filled in its.short_receipts.items()},
            last_time=max(its.last_time for its in each),
            since=min((its.since for its in each if its.since), default=0.0),
            until=max(its.until for its in each),
        )
        findings = [pair for its in each for pair in its.findings.items()]
        hazards = [pair for its in each for pair in its.hazards.items()]
        merged.findings = dict(sorted(findings, key=lambda pair: pair[1].first_seq))
        merged.hazards = dict(sorted(hazards, key=lambda pair: pair[1].first_seq))
        for its in each:
            devices = [*merged.capture.get("devices", ()), *its.capture.get("devices", ())]
            merged.capture |= its.capture | ({"devices": devices} if devices else {})
            for transfer, gap in its.unreceived_transfers.items():
                if self._post.last_receipts.get(transfer, 0) < gap.seq:
                    merged.unreceived_transfers[transfer] = gap
        return merged
