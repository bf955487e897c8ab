"""Which node must summarize which transfer for which, and so in what order the nodes can be checked."""

import graphlib
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvforensics.analysis.loading.tracer import UNKNOWN_ENDPOINT, TransferEndpoint
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.transfer_summary import ExpectedTransfer
from kvforensics.events.model import Kind
from kvforensics.store.joined import JoinedNode, JoinedOutline, sharing_a_store
from kvforensics.store.outline import OutlineEvent

NodeGroup = tuple[JoinedNode, ...]  # checked together: one node, or several that send to each other or share a store


class SummaryRequest(NamedTuple):
    """Summarize a transfer as it is after the sender's event `after`. The receiver needs it before its event `due`."""

    transfer: str
    after: int
    due: int
    expected: ExpectedTransfer | None  # None asks for all of its digests
    receipts: int  # how many other receivers have had it
    origin: TransferEndpoint


@dataclass
class _InFlight:
    sender: JoinedNode
    request: int
    after: int
    complete: bool
    origin: TransferEndpoint
    receipts: int = 0


@dataclass
class CheckPlan:
    waves: list[list[NodeGroup]] = field(default_factory=list)  # a group comes after all that send to it
    summaries: list[tuple[NodeGroup, NodeGroup, SummaryRequest]] = field(default_factory=list)  # from, to
    arrivals: dict[int, OutlineEvent] = field(default_factory=dict)  # by request
    takeovers: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by sending request: event, receiver
    last_receipts: dict[str, int] = field(default_factory=dict)  # by transfer
    local_transfers: set[str] = field(default_factory=set)  # received within their sender's group

    store_nodes: list[JoinedNode] = field(default_factory=list)  # their loads are matched with all their writes

    def receiver(self, request: int, seq: int) -> int:
        """The request that had taken over this one's KV before that event, or else this one."""
        takeovers = reversed(self.takeovers.get(request, ()))
        return next((receiver for since, receiver in takeovers if since < seq), request)


def make_plan(nodes: list[JoinedNode], outline: JoinedOutline) -> CheckPlan:
    plan = CheckPlan()
    summaries = []
    in_flight: dict[str, _InFlight] = {}
    for node, event in outline:
        if event.kind == Kind.REQUEST:
            plan.arrivals[event.request] = event
        elif event.kind == Kind.SEND:
            origin = _origin(event, in_flight.get(event.transfer))
            in_flight[event.transfer] = _InFlight(node, event.request, event.seq, bool(event.ref), origin)
        elif event.kind == Kind.PARCEL and event.transfer not in in_flight:
            # A checkpoint's pending transfer. An event for each of its columns follows.
            after = event.seq + len(SlotProvenance._fields)
            receipts = event.info.get("receipts", 0)
            in_flight[event.transfer] = _InFlight(
                node, event.request, after, bool(event.ref), UNKNOWN_ENDPOINT, receipts
            )
        elif event.awaits_its_sender and (sent := in_flight.get(event.transfer)):
            wanted = SummaryRequest(event.transfer, sent.after, event.seq, _expected(event), sent.receipts, sent.origin)
            summaries.append((sent.sender, node, wanted))
            if event.kind == Kind.RECEIVE and not event.info.get("stored"):
                if sent.complete:
                    plan.takeovers.setdefault(sent.request, []).append((event.seq, event.request))
                sent.receipts += 1
                if sent.receipts >= (event.info.get("receivers") or 1):
                    del in_flight[event.transfer]
        if event.kind == Kind.RECEIVE:
            plan.last_receipts[event.transfer] = event.seq

    of_stores = defaultdict(list)
    for node, event in outline:
        if event.has_store or event.is_unmatched_load:
            of_stores[node].append(event)
    plan.store_nodes = sharing_a_store(of_stores)
    links = {(sender, receiver) for sender, receiver, _ in summaries}
    links.update(itertools.pairwise(plan.store_nodes + plan.store_nodes[:1]))  # a cycle becomes one group
    plan.waves = _waves(nodes, links)
    group_of = {node: group for wave in plan.waves for group in wave for node in group}
    for sender, receiver, wanted in summaries:
        if group_of[sender] is group_of[receiver]:
            plan.local_transfers.add(wanted.transfer)
        else:
            plan.summaries.append((group_of[sender], group_of[receiver], wanted))
    return plan


def _origin(send: OutlineEvent, earlier: _InFlight | None) -> TransferEndpoint:
    """Where and when a transfer's first piece left."""
    if earlier and send.at:
        return earlier.origin
    return TransferEndpoint(send.pool, send.seq, send.time, *send.first_run) if send.first_run else UNKNOWN_ENDPOINT


def _expected(event: OutlineEvent) -> ExpectedTransfer | None:
    """None if the receiver gave up on the transfer."""
    if event.kind != Kind.RECEIVE:
        return None
    comparable = 0 if event.info.get("sliced") else event.digests
    return ExpectedTransfer(event.info.get("position") or 0, max(event.stop - event.at, 0), comparable)


def _waves(nodes: list[JoinedNode], links: set[tuple[JoinedNode, JoinedNode]]) -> list[list[NodeGroup]]:
    """A topological order of the nodes, in which each cycle has become one group."""
    position = {node: index for index, node in enumerate(nodes)}
    group_of: dict[JoinedNode, NodeGroup] = {node: (node,) for node in nodes}
    while True:
        senders: dict[NodeGroup, set[NodeGroup]] = defaultdict(set, {group: set() for group in group_of.values()})
        for sender, receiver in links:
            if group_of[sender] != group_of[receiver]:
                senders[group_of[receiver]].add(group_of[sender])
        sorter = graphlib.TopologicalSorter(senders)
        try:
            sorter.prepare()
            break
        except graphlib.CycleError as error:
            cycle = {node for group in error.args[1] for node in group}
            merged = tuple(sorted(cycle, key=position.__getitem__))
            group_of |= dict.fromkeys(merged, merged)
    waves = []
    while ready := sorter.get_ready():
        waves.append(sorted(ready, key=lambda group: position[group[0]]))
        sorter.done(*ready)
    return waves
