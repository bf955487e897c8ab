"""Seeded random histories: a paged runtime that mostly behaves, with any event at all thrown in at a given rate."""

import random

import numpy as np

from kvforensics.events.runs import to_runs
from tests.check.twin import listed

PAGE = 4
PAGES = 10
POOLS = ("a", "b")


def runs(slots):
    return to_runs(np.array(slots, np.int64)).tolist()


def spelled_out(events):
    """The history with each batched decode step as the public events that it stands for."""
    for event in events:
        if event["event"] != "decode":
            yield event
            continue
        rows = [({"request": name, "step": event["step"]}, *rest) for name, *rest in event["rows"]]
        for common, token, _, table in rows:
            yield {"event": "tokens", "at": len(table) - 1, "tokens": [token], **common}
        for common, _, _, table in rows:
            yield {"event": "write", "pool": event["pool"], "at": len(table) - 1, "slots": runs(table[-1:]), **common}
        for common, _, first, table in rows:
            yield {"event": "read", "pool": event["pool"], "at": first, "slots": runs(table[first:]), **common}


class _Request:
    def __init__(self, name, pool, context, tokens, window):
        self.name = name
        self.pool = pool
        self.context = context
        self.tokens = tokens
        self.window = window
        self.pages = []
        self.done = 0  # tokens computed
        self.seen = None  # the table of its last read

    def table(self, stop):
        return [self.pages[at // PAGE] * PAGE + at % PAGE for at in range(stop)]


class History:
    def __init__(self, seed, mischief, length=150):
        self._chance = random.Random(seed)
        self._stepped = seed % 3 > 0
        self._step = 1
        self.events = []
        self._all = []
        self._live = []
        self._holders = {pool: [0] * PAGES for pool in POOLS}
        self._cached = {}  # (pool, page) -> the context and tokens whose last page it holds
        for pool in POOLS:
            self._say("pool", pool=pool, slots=PAGE * PAGES, page=PAGE)
        legal, wrong = self._actions()
        for _ in range(length):
            self._chance.choice(wrong if self._all and self._chance.random() < mischief else legal)()

    def _actions(self):
        legal = [self._arrive] * 2 + [self._run_step] * 6
        legal += [self._finish, self._move, self._replace_draft, self._demote]
        wrong = [self._any_event] * 3 + [self._wrong_pointer, self._wrong_hit, self._skip_write, self._free_early]
        wrong += [self._wrong_next_page, self._same_page_again, self._wrong_load]
        return legal, wrong

    def _say(self, event, **fields):
        self.events.append({"event": event, **fields, **({"step": self._step} if self._stepped else {})})

    def _claim(self, event, request, pages, pool=None):
        pool = pool or request.pool
        for page in pages:
            self._holders[pool][page] += -1 if event == "release" else 1
            if event == "alloc":
                self._cached.pop((pool, page), None)
        if pages:
            slots = [page * PAGE + offset for page in pages for offset in range(PAGE)]
            self._say(event, pool=pool, request=request.name, slots=runs(slots))

    def _free_pages(self, pool, count):
        free = [page for page, holders in enumerate(self._holders[pool]) if holders <= 0]
        return self._chance.sample(free, count) if len(free) >= count else None

    def _arrive(self, any_key=False):
        chance = self._chance
        tokens = list(chance.choice(self._all).tokens[: chance.randint(0, 12)]) if self._all else []
        tokens += [chance.randrange(3) for _ in range(chance.randint(1, 5))]
        window = chance.choice([99, 99, 5])
        request = _Request(f"r{len(self._all)}", chance.choice(POOLS), chance.choice("mmmmn"), tokens, window)
        self._all.append(request)
        self._live.append(request)
        labels = {"tenant": chance.choice("xy"), "context": request.context}
        self._say("request", request=request.name, tokens=list(tokens), **labels)
        while (stop := request.done + PAGE) < len(tokens):
            key = request.context, tokens[:stop]
            hits = [
                page
                for (pool, page), held in self._cached.items()
                if pool == request.pool and (any_key or held == key) and page not in request.pages
            ]
            if not hits:
                break
            request.pages.append(chance.choice(hits))
            request.done = stop
        self._claim("share", request, request.pages)

    def _run_step(self, skip_write=False):
        self._step += 1
        pool = self._chance.choice(POOLS)
        decoding = []
        others = []
        for request in [each for each in self._live if each.pool == pool and self._chance.random() < 0.9]:
            at = request.done
            generates = request.done == len(request.tokens)
            stop = at + 1 if generates else min(len(request.tokens), at + self._chance.randint(1, 9))
            if (fresh := self._free_pages(pool, max(0, -(-stop // PAGE) - len(request.pages)))) is None:
                self._finish(request)
                continue
            self._claim("alloc", request, fresh)
            request.pages += fresh
            token = self._chance.randrange(3)
            if generates:
                request.tokens.append(token)
            table = request.table(stop)
            first = max(0, at - request.window)
            request.done = stop
            if generates and self._stepped and request.seen == table[:-1] and not skip_write:
                decoding.append((request.name, request.tokens[-1], first, table))
            else:
                others.append((request, generates, at, first, table))
            request.seen = table
        self._compute(pool, decoding, others, skip_write)
        for request in (each for each in self._live if each.pool == pool):
            for index, page in enumerate(request.pages[: request.done // PAGE], 1):
                self._cached.setdefault((pool, page), (request.context, request.tokens[: index * PAGE]))

    def _compute(self, pool, decoding, others, skip_write):
        for request, generates, at, _, table in others:
            if generates:
                self._say("tokens", request=request.name, at=at, tokens=request.tokens[at:])
            if not skip_write:
                self._say("write", pool=pool, request=request.name, at=at, slots=runs(table[at:]))
        if decoding:
            self._say("decode", pool=pool, rows=decoding)
        for request, _, _, first, table in others:
            self._say("read", pool=pool, request=request.name, at=first, slots=runs(table[first:]))

    def _finish(self, request=None):
        if self._live:
            request = request or self._chance.choice(self._live)
            self._live.remove(request)
            self._claim("release", request, request.pages)
            self._say("end", request=request.name, status="finished")

    def _move(self):
        """An offload, a transfer or a compaction."""
        request = self._chance.choice([*self._live, None])
        pool = self._chance.choice(POOLS)
        if request and request.done and (pages := self._free_pages(pool, len(request.pages))):
            source = {"from_pool": request.pool, "from_slots": runs(request.table(request.done))}
            self._claim("alloc", request, pages, pool)
            old_pool = request.pool
            old_pages = request.pages
            request.pool = pool
            request.pages = pages
            self._say("copy", request=request.name, **source, pool=pool, slots=runs(request.table(request.done)))
            self._claim("release", request, old_pages, old_pool)
            request.seen = None

    def _demote(self):
        """The prefix cache copies a page, for no request."""
        pool = self._chance.choice(POOLS)
        if self._cached and (pages := self._free_pages(pool, 1)):
            (from_pool, page), held = self._chance.choice(list(self._cached.items()))
            origins, slots = ([[each * PAGE, (each + 1) * PAGE]] for each in (page, pages[0]))
            self._say("copy", from_pool=from_pool, from_slots=origins, pool=pool, slots=slots)
            self._cached[pool, pages[0]] = held

    def _replace_draft(self):
        for request in self._live[:1]:
            if request.done == len(request.tokens) and request.done % PAGE:
                request.done -= 1
                request.tokens[-1] = self._chance.randrange(3)
                self._say("tokens", request=request.name, at=request.done, tokens=request.tokens[-1:])

    def _wrong_hit(self):
        self._arrive(any_key=True)

    def _wrong_load(self):
        """A new request hits any page of the other pool, and is loaded that page or its neighbour."""
        self._arrive()
        chance = self._chance
        request = self._all[-1]
        entries = [page for pool, page in self._cached if pool != request.pool]
        if (
            not entries
            or len(request.tokens) <= request.done + PAGE
            or not (pages := self._free_pages(request.pool, 1))
        ):
            return
        [store] = set(POOLS) - {request.pool}
        entry = chance.choice(entries)
        self._claim("share", request, [entry], store)
        origin = chance.choice([entry, entry, (entry + 1) % PAGES])
        slots = {
            "from_slots": [[origin * PAGE, (origin + 1) * PAGE]],
            "slots": [[pages[0] * PAGE, (pages[0] + 1) * PAGE]],
        }
        if chance.random() < 0.7:
            self._claim("alloc", request, pages)
            self._say("copy", request=request.name, from_pool=store, pool=request.pool, **slots)
        else:
            self._say("copy", from_pool=store, pool=request.pool, **slots)
            self._claim("share", request, pages)
        self._claim("release", request, [entry], store)
        request.pages += pages
        request.done += PAGE

    def _skip_write(self):
        self._run_step(skip_write=True)

    def _wrong_pointer(self):
        if (request := self._chance.choice(self._all)).pages:
            request.pages[self._chance.randrange(len(request.pages))] = self._chance.randrange(PAGES)

    def _wrong_next_page(self):
        for request in self._live:
            if request.done == len(request.pages) * PAGE:
                request.pages.append(self._chance.randrange(PAGES))

    def _same_page_again(self):
        """The free list has a page twice, and one request gets both entries: at once, or one after the other."""
        request = self._chance.choice(self._all)
        free = self._free_pages(request.pool, 1) or []
        at_once = free + free
        pages = self._chance.choice([at_once, request.pages[-1:]])
        self._claim("alloc", request, pages)
        request.pages += pages

    def _free_early(self):
        self._holders[self._chance.choice(POOLS)][self._chance.randrange(PAGES)] = 0

    def _any_event(self):
        chance = self._chance
        request = chance.choice(self._live * 3 + self._all[-6:])
        length = chance.randint(1, 6)

        def anywhere():
            start = chance.randrange(PAGE * PAGES - length)
            return [[start, start + length]]

        place = {"pool": chance.choice([request.pool, *POOLS]), "slots": anywhere()}
        who = {"request": request.name}
        at = {"at": chance.randrange(10)}
        copy = {"from_pool": chance.choice(POOLS), "from_slots": anywhere(), **place, **chance.choice([who, who, {}])}
        gap = {"why": "test", **chance.choice([{}, place, place, {"pool": place["pool"]}])}
        choices = [("write", place | who | at), ("copy", copy)] * 2 + [("write", place), ("scrub", place)]
        choices += [(claim, place | who) for claim in ("alloc", "share", "release")]
        choices += [("read", place | who | at), ("gap", gap) if chance.random() < 0.4 else ("copy", copy)]
        event, fields = chance.choice([*choices, ("tokens", who | at | {"tokens": [chance.randrange(3)] * length})])
        self._say(event, **fields)
        if event == "read":
            request.seen = None


class HistoryWithBytes(History):
    """It also keeps a number for each slot's bytes, fingerprints them, and hands requests over by transfers."""

    def __init__(self, seed, mischief):
        self._bytes = {pool: [0] * (PAGE * PAGES) for pool in POOLS}
        self._values = {}  # the bytes that each computation gives
        self._received = set()
        self._still_moving = []  # of abandoned transfers: the pool, the slots and the bytes
        super().__init__(seed, mischief, length=100)

    def _actions(self):
        legal, wrong = super()._actions()
        legal += [self._sweep, self._transfer, self._transfer]
        wrong += [self._change_bytes] * 3 + [self._faulty_transfer] * 5 + [self._finish_abandoned_transfer] * 2
        return legal, wrong

    def _value(self, *computation):
        return self._values.setdefault(computation, len(self._values) + 1)

    def _put(self, pool, slots, values):
        for slot, value in zip(slots, values, strict=False):
            self._bytes[pool][slot] = value

    def _get(self, pool, slots):
        return [self._bytes[pool][slot] for slot in slots]

    def _say(self, event, **fields):
        super()._say(event, **fields)
        pool = fields.get("pool")
        slots = listed(fields["slots"]) if event in ("write", "copy", "scrub") else []
        if event == "write" and "request" in fields:
            request = self._all[int(fields["request"][1:])]
            for position, slot in enumerate(slots, fields["at"]):
                self._bytes[pool][slot] = self._value(request.context, position, *request.tokens[: position + 1])
        elif event == "decode":
            for name, _, _, table in fields["rows"]:
                self._bytes[pool][table[-1]] = self._value(name, self._step)
        elif event == "copy":
            self._put(pool, slots, self._get(fields["from_pool"], listed(fields["from_slots"])))
        elif event in ("write", "scrub"):
            self._put(pool, slots, [0] * len(slots))

    def _fingerprint(self, pool, slots):
        self._say("fingerprint", pool=pool, slots=runs(slots), values=self._get(pool, slots))

    def _compute(self, pool, decoding, others, skip_write):
        super()._compute(pool, decoding, others, skip_write)
        read = {slot for *_, table in (*decoding, *others) for slot in table}
        if read and self._chance.random() < 0.7:
            self._fingerprint(pool, sorted(read))

    def _sweep(self):
        start = self._chance.randrange(PAGE * PAGES)
        self._fingerprint(self._chance.choice(POOLS), range(start, PAGE * PAGES))

    def _any_slots(self, count):
        start = self._chance.randrange(PAGE * PAGES - count + 1)
        return range(start, start + count)

    def _change_bytes(self):
        """With no event: to zeros, to noise, or to the bytes of other slots or of an old write."""
        chance = self._chance
        count = chance.randint(1, 6)
        noise = [self._value("noise", len(self._values)) for _ in range(count)]
        old = [chance.randint(1, len(self._values)) for _ in range(count)]
        others = self._get(chance.choice(POOLS), self._any_slots(count))
        self._put(chance.choice(POOLS), self._any_slots(count), chance.choice([[0] * count, noise, old, others]))

    def _faulty_transfer(self):
        faults = ["short", "wrong pages", "wrong key", "nothing arrives", "abandoned", "abandoned", None]
        self._transfer(self._chance.choice(faults), sender_recorded=self._chance.random() < 0.7)

    def _transfer(self, fault=None, sender_recorded=True):
        """A request goes on under a new name, as on a decode server, directly or through a store."""
        chance = self._chance
        sender = chance.choice([*self._live, None])
        pool = chance.choice(POOLS)
        if not sender or not sender.done or sender.name in self._received:
            return
        size = sender.done
        pages = self._free_pages(pool, -(-size // PAGE))
        if not pages:
            return
        context = "other" if fault == "wrong key" else sender.context
        receiver = _Request(f"r{len(self._all)}", pool, context, list(sender.tokens), sender.window)
        receiver.pages = pages
        receiver.done = size
        self._all.append(receiver)
        self._live.append(receiver)
        self._received.add(receiver.name)
        self._say("request", request=receiver.name, tokens=list(sender.tokens), tenant="x", context=context)
        self._claim("alloc", receiver, pages)
        targets = receiver.table(size)
        reserved = {"transfer": receiver.name, "pool": pool, "request": receiver.name, "slots": runs(targets)}
        self._say("reserve", **reserved)

        sources = self._any_slots(size) if fault == "wrong pages" else sender.table(size)
        if fault == "short":
            sources = sources[: chance.randint(1, size)]
        if sender_recorded:
            sent = {"pool": sender.pool, "request": sender.name, "slots": runs(sources)}
            self._say("send", transfer=receiver.name, reserved=size, **sent)
        values = self._get(sender.pool, sources)
        self._finish(sender)
        if fault == "abandoned":
            self._say("abandon", transfer=receiver.name)
            self._still_moving.append((pool, targets, values))
            self._finish(receiver)
            return
        if fault != "nothing arrives":
            self._put(pool, targets, values)
        seen = self._get(pool, targets) if chance.random() < 0.8 else []
        self._say("receive", values=seen, stored=fault == "wrong key" or chance.random() < 0.2, **reserved)

    def _finish_abandoned_transfer(self):
        if self._still_moving:
            self._put(*self._still_moving.pop(0))


def scramble(seed, length=120):
    """Any events in any order on two tiny pools, where copies of copies and hits on them are common.

    With an odd seed, the pools are recurrent.
    """
    chance = random.Random(seed)
    recurrent = seed % 2 == 1
    events = [{"event": "pool", "pool": pool, "slots": 4, "page": 1, "recurrent": recurrent} for pool in POOLS]
    names = [f"r{number}" for number in range(3)]
    for name in names:
        tokens = [chance.randrange(2) for _ in range(chance.randint(1, 3))]
        events.append({"event": "request", "request": name, "tokens": tokens, "tenant": name, "context": "m"})
    for index in range(length):
        size = 1 if recurrent else chance.randint(1, 2)
        start = chance.randrange(5 - size)
        origin = chance.randrange(5 - size)
        place = {"pool": chance.choice(POOLS), "slots": [[start, start + size]]}
        who = {"request": chance.choice(names)}
        at = {"at": chance.randrange(3)}
        copy = place | {"from_pool": chance.choice(POOLS), "from_slots": [[origin, origin + size]]}
        choices = [("copy", copy | who), ("read", place | who | at), ("release", place | who)] * 3
        choices += [("write", place | who | at), ("alloc", place | who), ("share", place | who)] * 2
        choices += [("copy", copy), chance.choice([("scrub", place), ("scrub", place), ("write", place)])]
        event, fields = chance.choice(choices)
        events.append({"event": event, **fields, **({"step": index // 3 + 1} if seed % 3 else {})})
    return events
