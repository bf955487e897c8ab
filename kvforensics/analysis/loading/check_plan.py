"""Which node has to tell which of what, and in which order they can therefore be checked."""

import graphlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvforensics.analysis.loading.tracer import UNKNOWN_ENDPOINT, TransferEndpoint
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.transfer_summary import ExpectedTransfer
from kvforensics.events.model import Kind
from kvforensics.store.joined import JoinedNode, JoinedOutline
from kvforensics.store.outline import OutlineEvent

NodeGroup = tuple[JoinedNode, ...]  # checked together: one node, or several that send to each other


class SummaryRequest(NamedTuple):
    """For a parcel, as it is after the sender's event `after`, to be at the receiver before its event `due`."""

    transfer: str
    after: int
    due: int
    expected: ExpectedTransfer | None  # none if the receiver gave up on it
    receipts: int  # by earlier receivers
    origin: TransferEndpoint


@dataclass
class _InFlight:
    member: JoinedNode
    request: int
    after: int
    complete: bool
    origin: TransferEndpoint
    receipts: int = 0


@dataclass
class CheckPlan:
    waves: list[list[NodeGroup]] = field(default_factory=list)  # each after all that send to it
    orders: list[tuple[NodeGroup, NodeGroup, SummaryRequest]] = field(default_factory=list)  # from, to
    arrivals: dict[int, OutlineEvent] = field(default_factory=dict)  # by request
    adoptions: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by request sent: when, and by which
    last_receipts: dict[str, int] = field(default_factory=dict)
    kept_at_home: set[str] = field(default_factory=set)  # transfers that their own sender's crew also receives

    def receiver(self, request: int, seq: int) -> int:
        """The request that had taken over this one's KV by then, or else itself."""
        return next((taker for since, taker in reversed(self.adoptions.get(request, ())) if since < seq), request)


def plan(members: list[JoinedNode], marks: JoinedOutline) -> CheckPlan:
    post, orders = CheckPlan(), []
    underway: dict[str, _InFlight] = {}
    for member, mark in marks:
        if mark.kind == Kind.REQUEST:
            post.arrivals[mark.request] = mark
        elif mark.kind == Kind.SEND:
            earlier = underway.get(mark.transfer)
            first = (
                TransferEndpoint(mark.pool, mark.seq, mark.time, *mark.first_run)
                if mark.first_run
                else UNKNOWN_ENDPOINT
            )
            origin = earlier.origin if earlier and mark.at else first
            underway[mark.transfer] = _InFlight(member, mark.request, mark.seq, bool(mark.ref), origin)
        elif mark.kind == Kind.PARCEL:  # its columns follow, and a sender's own record comes first
            after, receipts = mark.seq + len(SlotProvenance._fields), mark.info.get("receipts", 0)
            underway.setdefault(
                mark.transfer, _InFlight(member, mark.request, after, bool(mark.ref), UNKNOWN_ENDPOINT, receipts)
            )
        elif mark.awaits_its_sender and (parcel := underway.get(mark.transfer)):
            order = SummaryRequest(
                mark.transfer, parcel.after, mark.seq, _expected(mark), parcel.receipts, parcel.origin
            )
            orders.append((parcel.member, member, order))
            if mark.kind == Kind.RECEIVE and not mark.info.get("stored"):
                if parcel.complete:
                    post.adoptions.setdefault(parcel.request, []).append((mark.seq, mark.request))
                parcel.receipts += 1
                if parcel.receipts >= (mark.info.get("receivers") or 1):
                    del underway[mark.transfer]
        if mark.kind == Kind.RECEIVE:
            post.last_receipts[mark.transfer] = mark.seq
    post.waves = _waves(members, {(sender, receiver) for sender, receiver, _ in orders})
    crews = {member: crew for wave in post.waves for crew in wave for member in crew}
    for sender, receiver, order in orders:
        if crews[sender] is crews[receiver]:
            post.kept_at_home.add(order.transfer)
        else:
            post.orders.append((crews[sender], crews[receiver], order))
    return post


def _expected(mark: OutlineEvent) -> ExpectedTransfer | None:
    if mark.kind != Kind.RECEIVE:
        return None
    comparable = 0 if mark.info.get("sliced") else mark.digests
    return ExpectedTransfer(mark.info.get("position") or 0, max(mark.stop - mark.at, 0), comparable)


def _waves(members: list[JoinedNode], links: set[tuple[JoinedNode, JoinedNode]]) -> list[list[NodeGroup]]:
    places = {member: index for index, member in enumerate(members)}
    crews: dict[JoinedNode, NodeGroup] = {member: (member,) for member in members}
    while True:
        senders: dict[NodeGroup, set[NodeGroup]] = defaultdict(set, {crew: set() for crew in crews.values()})
        for sender, receiver in links:
            senders[crews[receiver]] |= {crews[sender]} - {crews[receiver]}
        order = graphlib.TopologicalSorter(senders)
        try:
            order.prepare()
        except graphlib.CycleError as error:
            merged = tuple(sorted({member for crew in error.args[1] for member in crew}, key=places.__getitem__))
            crews |= dict.fromkeys(merged, merged)
            continue
        waves = []
        while ready := order.get_ready():
            waves.append(sorted(ready, key=lambda crew: places[crew[0]]))
            order.done(*ready)
        return waves
