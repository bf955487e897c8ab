"""A made-up fleet that moves real values between its nodes' memories, with faults. It knows who read wrong ones."""

import random

import numpy as np

from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import ABANDONED, LAST_PIECE, Event, Kind
from kvforensics.events.runs import to_runs
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.writer import SegmentWriter

PAGE, PAGES = 16, 64
SLOTS = PAGE * (PAGES + 1)  # the last page is never written
FAULTS = ("short", "swapped", "garbled", "late", "misdirected", "blank")


class Node:
    def __init__(self, folder, chance):
        folder.mkdir(parents=True)
        self.folder, self._writer = folder, SegmentWriter(folder / "segment-000001.h5")
        ingest = Ingest(Settings(), self._writer.append, Digests(b"the fleet's key"))
        ingest.start({})
        self._source, self._clock = SourceIngest(ingest, {"engine": "made up"}), 1.7e9 + chance.uniform(-9e4, 9e4)
        self.memory, self.free = np.ones(SLOTS, np.uint64), chance.sample(range(PAGES), PAGES)
        self.cached = None  # the tokens and slots of a prefix that it keeps
        self.say(Kind.POOL, info={"name": folder.name.split("-")[0], "slots": SLOTS, "page": PAGE})

    def say(self, kind, request=0, slots=(), **fields):
        self._clock += 0.01
        pool, runs = int(kind not in (Kind.REQUEST, Kind.TOKENS, Kind.END)), to_runs(np.array(slots, np.int64))
        self._source.feed(Event(kind, request, pool, runs=runs, time=self._clock, **fields))

    def arrive(self, number, tokens):
        info = {"name": f"r{number}", "tenant": f"t{number % 3}", "context": ""}
        self.say(Kind.REQUEST, number, stop=len(tokens), info=info)
        self.say(Kind.TOKENS, number, numbers=np.array(tokens))

    def allocate(self, number, size):
        pages, self.free = self.free[: size // PAGE], self.free[size // PAGE :]
        slots = [page * PAGE + offset for page in pages for offset in range(PAGE)]
        self.say(Kind.ALLOC, number, slots)
        return slots

    def look(self, slots):
        self.say(Kind.FINGERPRINT, 0, slots, digests=self.memory[slots])

    def read(self, number, slots):
        self.say(Kind.TABLE, number, slots)
        self.say(Kind.READ, number, stop=len(slots))

    def leave(self, number, slots, kept=()):
        self.say(Kind.RELEASE, number, slots)
        self.say(Kind.END, number, info={"status": "finished"})
        self.free += [slot // PAGE for slot in slots[len(kept) :: PAGE]]

    def close(self):
        self._source.close(timed=False)
        self._writer.close()
        manifest.write(self.folder)


class Fleet:
    """`routes` are the pairs of nodes between which requests may go."""

    def __init__(self, folder, routes, requests, seed=0, faults=FAULTS, faulty=0.15):
        self._chance = chance = random.Random(seed)
        names = sorted({name for route in routes for name in route})
        self._nodes = {name: Node(folder / name, chance) for name in names}
        self.paths, self.harmed, self._numbers = [folder / name for name in names], set(), iter(range(1, 10**6))
        for turn in range(requests):
            sender, receiver = (
                self._nodes[name] for name in (routes[turn] if turn < len(routes) else chance.choice(routes))
            )
            self._serve(sender, receiver, chance.choice(faults) if chance.random() < faulty else None)
        for node in self._nodes.values():
            node.close()

    def _prefill(self, node):
        number, chance = next(self._numbers), self._chance
        tokens, slots = node.cached if node.cached and chance.random() < 0.5 else ([], [])
        fresh = [chance.randrange(10**9) for _ in range(PAGE * chance.randint(2, 9))]
        node.arrive(number, tokens + fresh)
        if slots:
            node.say(Kind.SHARE, number, slots)
        own = node.allocate(number, len(fresh))
        node.memory[own] = [chance.getrandbits(60) + 9 for _ in own]
        node.say(Kind.WRITE, number, own, at=len(slots))
        node.look(own)
        node.read(number, slots + own)
        kept = slots if node.cached else own[:PAGE]
        node.cached = node.cached or (fresh[:PAGE], kept)
        return number, tokens + fresh, slots + own, kept

    def _send(self, sender, receiver, fault):
        number, tokens, source, kept = self._prefill(sender)
        receiver.arrive(number, tokens)
        target, transfer = receiver.allocate(number, len(tokens)), {"transfer": f"room-{number}"}
        receiver.say(Kind.TRANSFER_START, number, target, info=dict(transfer))
        sent = {"short": source[:-PAGE], "swapped": source[PAGE:] + source[:PAGE]}.get(fault, source)
        if fault == "blank":
            sent = source[:-PAGE] + list(range(PAGE * PAGES, PAGE * (PAGES + 1)))
        sender.say(Kind.SEND, number, sent[:PAGE], stop=len(target), info=dict(transfer))
        sender.say(Kind.SEND, number, sent[PAGE:], at=PAGE, stop=len(target), ref=LAST_PIECE, info=dict(transfer))
        values, right = sender.memory[sent], sender.memory[source]
        sender.leave(number, source, kept)
        return number, target, transfer, values, right

    def _serve(self, sender, receiver, fault):
        if fault == "late":
            number, late_slots, transfer, late_values, _ = self._send(sender, receiver, None)
            receiver.say(Kind.TRANSFER_END, ref=ABANDONED, info=transfer)
            receiver.leave(number, late_slots)
            receiver.free = receiver.free[-len(late_slots) // PAGE :] + receiver.free[: -len(late_slots) // PAGE]
        number, target, transfer, values, right = self._send(sender, receiver, fault)
        receiver.memory[target[: len(values)]] = values
        if fault == "garbled":
            receiver.memory[target[-3:]] += np.uint64(1)
        seen = target if fault or self._chance.random() < 0.7 else target[:5]
        receiver.say(Kind.RECEIVE, number, target, stop=len(target), digests=receiver.memory[seen], info=transfer)
        if fault == "late":
            receiver.memory[late_slots] = late_values
        elif fault == "misdirected":
            other, _, slots, kept = self._prefill(sender)
            receiver.memory[target[-4:]] = sender.memory[slots[-4:]]
            sender.leave(other, slots, kept)
            self._serve_nothing(sender, receiver)
        receiver.look(target)
        receiver.read(number, target)
        if (receiver.memory[target] != right).any():
            self.harmed.add(f"r{number}")
        receiver.leave(number, target)

    def _serve_nothing(self, sender, receiver):
        """A transfer that is given up on, after which the receiver knows that the sender has got so far."""
        number, target, transfer, _, _ = self._send(sender, receiver, None)
        receiver.say(Kind.TRANSFER_END, ref=ABANDONED, info=transfer)
        receiver.leave(number, target)


def all_to_all(senders, receivers):
    return [(f"prefill-{one:02}", f"decode-{other:02}") for one in range(senders) for other in range(receivers)]
