"""The checker's slow twin: one slot at a time, with whole token lists where the checker has digests."""

from collections import defaultdict
from dataclasses import dataclass, field

BLANK, UNKNOWN, FAULTY = "blank", "unknown", "faulty"
STAMP = ("context", "writer", "position", "taint", "computed")


@dataclass
class Slot:
    context: object = BLANK
    writer: str | None = None
    position: int = 0
    taint: str | None = None  # the cause of the bad read it descends from
    computed: int = 0
    landed: int = 0
    step: int | None = None
    last_write: str | None = None  # None since an allocation
    written_for: str | None = None
    holders: dict = field(default_factory=dict)
    released_by: set = field(default_factory=set)
    doubled: bool = False
    given_twice: bool = False
    claims_lost: bool = False
    allocated: int = 0
    owner: str | None = None
    last_releaser: str | None = None
    copied: bool = False  # a copy is the last thing that changed it
    copied_for: str | None = None
    fault: object = None  # FAULTY, or the time of the hit that loaded it
    hits: dict = field(default_factory=dict)  # by request, when


def listed(runs):
    return [slot for start, stop in runs for slot in range(start, stop)]


class Twin:
    def __init__(self, events):
        self.findings, self.unverified, self.hazards = defaultdict(set), defaultdict(set), set()
        self._pools, self._requests, self._tokens = {}, {}, {}
        self._has_claims, self._last_gap = set(), defaultdict(int)
        self._dirt, self._last_write, self._last_read = {}, {}, defaultdict(int)
        self._recurrent, self._state_length = set(), {}
        self._hits, self._last_copy = defaultdict(set), defaultdict(int)
        for self._now, event in enumerate(events, 1):
            self._step = event.get("step")
            getattr(self, "_on_" + event["event"])(**{k: v for k, v in event.items() if k not in ("event", "step")})

    def _slots(self, pool, runs):
        return [self._pools[pool][number] for number in listed(runs)]

    def _context(self, request, position):
        tokens = self._tokens[request][: position + 1]
        if len(tokens) <= position or None in tokens:
            return UNKNOWN
        return self._requests[request].get("context"), tuple(tokens)

    def _claims_known(self, request, pool):
        return pool in self._has_claims and self._requests[request]["arrived"] > self._last_gap[pool]

    def _on_pool(self, pool, slots, page, recurrent=False):
        if recurrent:
            self._recurrent.add(pool)
        self._pools[pool] = [Slot() for _ in range(slots)]

    def _on_request(self, request, tokens, **labels):
        self._requests[request], self._tokens[request] = labels | {"arrived": self._now}, list(tokens)

    def _on_tokens(self, request, at, tokens):
        self._tokens[request] = (self._tokens[request] + [None] * at)[:at] + tokens

    def _on_end(self, request, status):
        """Its late events still count."""

    def _on_alloc(self, pool, request, slots):
        self._has_claims.add(pool)
        for slot in self._slots(pool, slots):
            slot.given_twice = slot.holders.pop(request, None) is not None
            slot.doubled, slot.claims_lost, slot.last_write = bool(slot.holders), False, None
            slot.holders[request] = "alloc"
            slot.allocated, slot.owner = self._now, request
            if slot.doubled or slot.given_twice:
                self.hazards.add(("double-allocation", pool, request))

    def _on_share(self, pool, request, slots):
        self._has_claims.add(pool)
        for slot in self._slots(pool, slots):
            slot.holders.setdefault(request, "share")
            slot.hits[request] = self._now
        self._hits[request].add(self._now)

    def _on_release(self, pool, request, slots):
        for slot in self._slots(pool, slots):
            if slot.holders.pop(request, None) or not self._claims_known(request, pool):
                slot.released_by.add(request)
                slot.last_releaser = request
                slot.owner = None if slot.owner == request else slot.owner
            else:
                self.hazards.add(("double-release", pool, request))
        if not any(request in slot.holders for slot in self._pools[pool]):
            self._dirt.pop((request, pool), None)
            self._state_length.pop((request, pool), None)

    def _standing(self, request, pool, slot):
        if request in slot.holders:
            return "rightful" if slot.holders[request] == "alloc" else "shared-write"
        if request in slot.released_by:
            return "late-write"
        return "stray-write" if self._claims_known(request, pool) else "unknown"

    def _on_write(self, pool, slots, request=None, at=0):
        written = self._slots(pool, slots)
        for position, slot in enumerate(written, at):
            slot.writer, slot.written_for, slot.taint, slot.computed = request, request, None, self._now
            slot.copied, slot.fault = False, None
            self._state_length[request, pool] = position + 1
            if request is None:
                slot.context, slot.last_write = BLANK, "stray-write"
            else:
                slot.context, slot.position, slot.step = self._context(request, position), position, self._step
                slot.last_write = self._standing(request, pool, slot)
        self._last_write[request, pool] = self._now, written
        for key, (position, cause, step) in list(self._dirt.items()):
            if key[0] == request and step == self._step:
                if step is None and (at < position if key[1] in self._recurrent else at <= position):
                    del self._dirt[key]
                else:
                    self._taint(written, request, position, cause)

    def _on_copy(self, from_pool, from_slots, pool, slots, request=None):
        origins, targets = self._slots(from_pool, from_slots), self._slots(pool, slots)
        stamps = [{name: getattr(slot, name) for name in STAMP} for slot in origins]
        for stamp, origin, target in zip(stamps, origins, targets, strict=True):
            if request:
                stamp["fault"] = self._fault_of_copy(request, origin, target)
            else:
                stamp["fault"] = self._fault_of_cache_copy(from_pool, origins, origin, target)
        self._last_copy[request, pool] = self._now
        for slot, stamp in zip(targets, stamps, strict=True):
            vars(slot).update(stamp, landed=self._now, written_for=request, copied=True, copied_for=request)
            self._state_length[request, pool] = 0 if slot.context == BLANK else slot.position + 1
            if request is None:
                slot.written_for, slot.last_write = slot.writer, "stray-write" if slot.holders else "cached"
                continue
            slot.last_write = self._standing(request, pool, slot)
            if slot.last_write == "rightful":
                right = slot.context != UNKNOWN and slot.context == self._context(request, slot.position)
                slot.last_write = "right-copy" if right else "bad-transfer"

    def _is_sound_entry(self, slot, hit):
        """Rightly filled, and still what the hit at that time found."""
        if slot.context in (BLANK, UNKNOWN) or slot.doubled or slot.allocated >= hit or slot.fault == FAULTY:
            return False
        rightly = ("rightful", "right-copy", "cached", "unknown", *("stray-write", "late-write") * slot.copied)
        if slot.last_write is None or not (slot.fault or slot.last_write in rightly):
            return False
        pending = slot.allocated and slot.last_write in ("rightful", "right-copy")
        return pending or max(slot.landed, slot.computed) < hit

    def _looked_up(self, request, slot):
        return slot.fault not in (None, FAULTY) and (slot.copied_for == request or slot.fault in self._hits[request])

    def _fault_of_copy(self, request, origin, target):
        after_another = target.allocated and not target.claims_lost and target.last_releaser != request
        if target.holders.get(request) != "alloc" and (target.holders or after_another):
            return FAULTY
        if origin.context != UNKNOWN and origin.context == self._context(request, origin.position):
            return None
        if self._is_sound_entry(origin, origin.hits.get(request, 0)):
            return origin.hits[request]
        unfilled = origin.allocated and origin.last_write is None
        return origin.fault if self._looked_up(request, origin) and not unfilled else FAULTY

    def _fault_of_cache_copy(self, from_pool, origins, origin, target):
        if target.holders and target.last_write is not None:
            return FAULTY
        holders = {name for slot in self._pools[from_pool] for name in slot.holders}
        hit = max((when for name, when in origin.hits.items() if name in holders), default=0)
        if origin.copied and set(origin.holders) - {origin.owner} and self._is_sound_entry(origin, hit):
            return hit
        holder = origin.owner or origin.last_releaser
        fills = [slot.landed for slot in origins if slot.copied] + [holder and self._last_copy[holder, from_pool]]
        short = origin.allocated and origin.last_write is None and max(each or 0 for each in fills) > origin.allocated
        return FAULTY if short else origin.fault

    def _on_scrub(self, pool, slots):
        for slot in self._slots(pool, slots):
            slot.context, slot.writer, slot.taint, slot.landed = BLANK, None, None, self._now
            slot.copied, slot.fault = False, None
            if pool in self._recurrent:
                slot.computed = 0

    def _on_gap(self, why, pool=None, slots=None):
        for name in [pool] if pool else self._pools:
            for slot in self._slots(name, slots) if slots else self._pools[name]:
                slot.context = UNKNOWN
                if not slots:
                    slot.holders, slot.claims_lost, slot.doubled = {}, True, False
                    slot.given_twice, slot.owner = False, None
                    self._last_gap[name] = self._now

    def _cause(self, request, pool, position, slot):
        wrong_key = self._looked_up(request, slot) and slot.position == position
        if request not in slot.holders:
            return "stale-pointer" if self._claims_known(request, pool) else "cache-key" if wrong_key else "unknown"
        if slot.claims_lost:
            return "unknown"
        if slot.last_write is None:
            return "unfilled-page"
        if slot.last_write in ("late-write", "stray-write", "shared-write"):
            return slot.last_write
        rightful = slot.last_write in ("rightful", "right-copy", "cached") and slot.context != BLANK
        if rightful and slot.given_twice and slot.position != position:
            return "double-allocation"
        hit_again = slot.last_write == "bad-transfer" and slot.holders[request] == "share"
        if wrong_key or (hit_again and slot.fault not in (None, FAULTY) and slot.position == position):
            return "cache-key"
        loaded = slot.last_write == "cached" and slot.landed > self._requests[request]["arrived"]
        if loaded or slot.fault == FAULTY or slot.last_write == "bad-transfer":
            return "bad-transfer"
        if not rightful:
            return "unknown"
        if slot.last_write == "right-copy" and slot.written_for == request and slot.position != position:
            return "bad-transfer"
        if slot.doubled and slot.written_for != request:
            return "double-allocation"
        return "cache-key" if slot.holders[request] == "share" else "unknown"

    def _cannot_be_right(self, request, slot, read):
        """Whether the slot is known to be wrong at any position past the request's known tokens."""
        tokens = [*self._tokens[request], None]
        known = tokens[: tokens.index(None)]

        def differs(other):
            model, text = other.context
            return model != self._requests[request].get("context") or list(text[: len(known)]) != known[: len(text)]

        if not known or slot.position < len(known):
            return bool(known)
        # The checker has only digests. It needs the writer's tokens, or an earlier slot of the same write.
        if self._context(slot.writer, slot.position) == slot.context:
            return differs(slot)
        with_it = [each for each in read if (each.writer, each.computed) == (slot.writer, slot.computed)]
        return any(each.context != UNKNOWN and each.position < len(known) and differs(each) for each in with_it)

    def _judge(self, request, pool, position, slot, read):
        """The kind and cause of one slot's read, or None if nothing is known to be wrong with it."""
        expected = self._context(request, position)
        open_question = expected == UNKNOWN and slot.context not in (BLANK, UNKNOWN)
        if slot.context == UNKNOWN or (open_question and not self._cannot_be_right(request, slot, read)):
            self.unverified[request].add(position)
            return None
        cleared = pool in self._recurrent and slot.context == BLANK and not slot.computed
        if cleared and position == 0 and self._state_length.get((request, pool)) != 1:
            return None
        if slot.context != expected:
            kind = {None: "blank-read", request: "misplaced-read"}.get(slot.writer, "foreign-read")
            if slot.context == self._context(request, slot.position):
                kind = "misplaced-read"
            return kind, self._cause(request, pool, position, slot)
        if request not in slot.holders and self._claims_known(request, pool):
            self.hazards.add(("dangling-pointer", pool, request))
        if self._requests[request]["tenant"] != self._requests[slot.writer]["tenant"]:
            self.hazards.add(("cross-tenant-hit", pool, request))
        return ("tainted-read", slot.taint) if slot.taint else None

    def _on_read(self, pool, request, at, slots):
        self._dirt.pop((request, pool), None)
        dirty, read = [], self._slots(pool, slots)
        for position, slot in enumerate(read, at):
            if judged := self._judge(request, pool, position, slot, read):
                dirty.append((position, judged[1], slot))
                if judged[0] != "tainted-read" or slot.writer != request:
                    self.findings[(*judged, pool, request, slot.writer)].add(position)
        if dirty:
            self._after_dirty_read(request, pool, *dirty[0])
        self._last_read[request, pool] = self._now

    def _after_dirty_read(self, request, pool, position, cause, bad):
        self._dirt[request, pool] = position, cause, self._step
        if self._step:
            computed_with_it = [slot for each in self._pools.values() for slot in each if slot.step == self._step]
        elif pool in self._recurrent:
            computed_with_it = []
        else:
            when, written = self._last_write.get((request, pool), (0, []))
            together = self._last_read[request, pool] < when and max(bad.computed, bad.landed) <= when
            computed_with_it = [slot for slot in written if together and slot.computed == when]
        self._taint(computed_with_it, request, position, cause)

    def _taint(self, slots, request, position, cause):
        for slot in slots:
            if slot.writer == request and slot.position >= position and not slot.taint:
                slot.taint = cause
