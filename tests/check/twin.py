"""The checker's slow twin: one slot at a time, with whole token lists where the checker has digests."""

from collections import defaultdict
from dataclasses import dataclass, field

# Contexts that are no request's.
BLANK = "blank"
UNKNOWN = "unknown"
CORRUPT = "corrupt"
NOT_KV = (BLANK, UNKNOWN, CORRUPT)

FAULTY = "faulty"
PROVENANCE = ("context", "writer", "position", "taint", "computed", "fingerprint")


@dataclass
class Slot:
    context: object = BLANK
    writer: str | None = None
    position: int = 0
    taint: int | None = None  # the index of its origin, from 1
    computed: int = 0
    fingerprint: int | None = None
    fingerprinted: int = 0
    before_gap: object = UNKNOWN
    replaced: int = 0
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

    def provenance(self):
        return {name: getattr(self, name) for name in PROVENANCE}

    def copied_out(self):
        return self.provenance() | ({"fingerprint": None} if self.context == UNKNOWN else {})

    def make_unknown(self):
        if self.context != UNKNOWN:
            self.before_gap = self.context
        self.context = UNKNOWN


def listed(runs):
    return [slot for start, stop in runs for slot in range(start, stop)]


class Twin:
    def __init__(self, events):
        self.findings = defaultdict(set)
        self.unverified = defaultdict(set)
        self.hazards = set()
        self._pools = {}
        self._requests = {}
        self._tokens = {}
        self._has_claims = set()
        self._last_gap = defaultdict(int)
        self._first_bad_read = {}
        self._last_write = {}
        self._last_read = defaultdict(int)
        self._recurrent = set()
        self._state_length = {}
        self._hits = defaultdict(set)
        self._last_copy = defaultdict(int)
        self._reads = {}  # by request and pool: the step of the last one, and the slot for each position
        self._origins = []  # of taints, in the order of their first appearance
        self._fingerprinted_writes = defaultdict(list)
        self._sent = {}  # by transfer: the sender, and each slot's provenance
        self._awaited = {}
        self._abandoned = {}
        self._receivers = {}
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
        self._requests[request] = labels | {"arrived": self._now}
        self._tokens[request] = list(tokens)

    def _on_tokens(self, request, at, tokens):
        self._tokens[request] = (self._tokens[request] + [None] * at)[:at] + tokens

    def _on_end(self, request, status):
        """Its late events still count."""

    def _on_alloc(self, pool, request, slots):
        self._has_claims.add(pool)
        for slot in self._slots(pool, slots):
            slot.given_twice = slot.holders.pop(request, None) is not None
            slot.doubled = bool(slot.holders)
            slot.claims_lost = False
            slot.last_write = None
            slot.holders[request] = "alloc"
            slot.allocated = self._now
            slot.owner = request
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
            self._first_bad_read.pop((request, pool), None)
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
            slot.writer = request
            slot.written_for = request
            slot.taint = None
            slot.fingerprint = None
            slot.computed = self._now
            slot.copied = False
            slot.fault = None
            self._state_length[request, pool] = position + 1
            if request is None:
                slot.context = BLANK
                slot.last_write = "stray-write"
            else:
                slot.context = self._context(request, position)
                slot.position = position
                slot.step = self._step
                slot.last_write = self._standing(request, pool, slot)
        self._last_write[request, pool] = self._now, written
        for key, (position, origin, step) in list(self._first_bad_read.items()):
            if key[0] == request and step == self._step:
                if step is None and (at < position if key[1] in self._recurrent else at <= position):
                    del self._first_bad_read[key]
                else:
                    self._taint(written, request, position, origin)

    def _on_copy(self, from_pool, from_slots, pool, slots, request=None):
        origins = self._slots(from_pool, from_slots)
        targets = self._slots(pool, slots)
        copies = [slot.copied_out() for slot in origins]
        for copy, origin, target in zip(copies, origins, targets, strict=True):
            if request:
                copy["fault"] = self._fault_of_copy(request, origin, target)
            else:
                copy["fault"] = self._fault_of_cache_copy(from_pool, origins, origin, target)
        self._copy_in(request, pool, targets, copies)

    def _copy_in(self, request, pool, targets, copies):
        self._last_copy[request, pool] = self._now
        for slot, copy in zip(targets, copies, strict=True):
            vars(slot).update(copy, replaced=self._now, written_for=request, copied=True, copied_for=request)
            self._state_length[request, pool] = 0 if slot.context == BLANK else slot.position + 1
            if request is None:
                slot.written_for = slot.writer
                slot.last_write = "stray-write" if slot.holders else "cached"
                continue
            slot.last_write = self._standing(request, pool, slot)
            if slot.last_write == "rightful":
                right = slot.context != UNKNOWN and slot.context == self._context(request, slot.position)
                slot.last_write = "right-copy" if right else "bad-transfer"

    def _is_sound_entry(self, slot, hit):
        """Rightly filled, and still what the hit at that time found."""
        if slot.context in NOT_KV or slot.doubled or slot.allocated >= hit or slot.fault == FAULTY:
            return False
        rightly = ["rightful", "right-copy", "cached", "unknown"]
        if slot.copied:
            rightly += ["stray-write", "late-write"]
        if slot.last_write is None or not (slot.fault or slot.last_write in rightly):
            return False
        pending = slot.allocated and slot.last_write in ("rightful", "right-copy")
        return pending or max(slot.replaced, slot.computed) < hit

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
        fills = [slot.replaced for slot in origins if slot.copied] + [holder and self._last_copy[holder, from_pool]]
        short = origin.allocated and origin.last_write is None and max(each or 0 for each in fills) > origin.allocated
        return FAULTY if short else origin.fault

    def _on_scrub(self, pool, slots):
        for slot in self._slots(pool, slots):
            slot.context = BLANK
            slot.writer = None
            slot.taint = None
            slot.fingerprint = None
            slot.replaced = self._now
            slot.copied = False
            slot.fault = None
            if pool in self._recurrent:
                slot.computed = 0

    def _on_gap(self, why, pool=None, slots=None):
        for name in [pool] if pool else self._pools:
            for slot in self._slots(name, slots) if slots else self._pools[name]:
                slot.make_unknown()
                if not slots:
                    slot.holders = {}
                    slot.claims_lost = True
                    slot.doubled = False
                    slot.given_twice = False
                    slot.owner = None
                    self._last_gap[name] = self._now

    def _cause(self, request, pool, position, slot):
        wrong_key = self._looked_up(request, slot) and slot.position == position
        if request not in slot.holders and self._claims_known(request, pool):
            return "stale-pointer"
        if request not in slot.holders:
            return "cache-key" if wrong_key else "unknown"
        if slot.claims_lost:
            return "unknown"
        if slot.last_write is None:
            return "unfilled-page"
        if slot.last_write in ("late-write", "stray-write", "shared-write"):
            return slot.last_write
        rightful = slot.last_write in ("rightful", "right-copy", "cached") and slot.context not in NOT_KV
        if rightful and slot.given_twice and slot.position != position:
            return "double-allocation"
        hit_again = slot.last_write == "bad-transfer" and slot.holders[request] == "share"
        if wrong_key or (hit_again and slot.fault not in (None, FAULTY) and slot.position == position):
            return "cache-key"
        loaded = slot.last_write == "cached" and slot.replaced > self._requests[request]["arrived"]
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
        return any(each.context not in NOT_KV and each.position < len(known) and differs(each) for each in with_it)

    def _judge(self, request, pool, position, slot, read):
        """The kind and cause of one slot's read, or None if nothing is known to be wrong with it."""
        expected = self._context(request, position)
        open_question = expected == UNKNOWN and slot.context not in NOT_KV
        if slot.context == UNKNOWN or (open_question and not self._cannot_be_right(request, slot, read)):
            self.unverified[request].add(position)
            return None
        cleared = pool in self._recurrent and slot.context == BLANK and not slot.computed
        if cleared and position == 0 and self._state_length.get((request, pool)) != 1:
            return None
        if slot.context != expected:
            kind = {None: "blank-read", request: "misplaced-read"}.get(slot.writer, "foreign-read")
            if slot.context == CORRUPT:
                kind = "corrupt-read"
            elif slot.context == self._context(request, slot.position):
                kind = "misplaced-read"
            return kind, self._cause(request, pool, position, slot)
        if request not in slot.holders and self._claims_known(request, pool):
            self.hazards.add(("dangling-pointer", pool, request))
        if slot.last_write == "presumed":
            self.unverified[request].add(position)
        return ("tainted-read", self._origins[slot.taint - 1][0]) if slot.taint else None

    def _on_read(self, pool, request, at, slots):
        read = dict(enumerate(self._slots(pool, slots), at))
        self._first_bad_read.pop((request, pool), None)
        for position, slot in read.items():
            right = slot.context != UNKNOWN and slot.context == self._context(request, position)
            if right and self._requests[request]["tenant"] != self._requests[slot.writer]["tenant"]:
                self.hazards.add(("cross-tenant-hit", pool, request))
        self._judge_all(request, pool, read)
        self._last_read[request, pool] = self._now
        self._reads[request, pool] = self._step, read

    def _judge_all(self, request, pool, read):
        bad = []
        for position, slot in read.items():
            if judged := self._judge(request, pool, position, slot, read.values()):
                bad.append((position, *judged))
                if judged[0] != "tainted-read" or slot.writer != request:
                    self.findings[(*judged, pool, request, slot.writer)].add(position)
        if not bad:
            return
        position, kind, cause = bad[0]
        slot = read[position]
        if kind != "tainted-read" and (cause, request, slot.writer) not in self._origins:
            self._origins.append((cause, request, slot.writer))
        origin = slot.taint if kind == "tainted-read" else self._origins.index((cause, request, slot.writer)) + 1
        earlier = self._first_bad_read.get((request, pool), (position, origin))[:2]
        self._after_bad_read(request, pool, *min((position, origin), earlier), slot)

    def _after_bad_read(self, request, pool, position, origin, bad):
        self._first_bad_read[request, pool] = position, origin, self._step
        if self._step:
            computed_with_it = [slot for each in self._pools.values() for slot in each if slot.step == self._step]
        elif pool in self._recurrent:
            computed_with_it = []
        else:
            when, written = self._last_write.get((request, pool), (0, []))
            together = self._last_read[request, pool] < when and max(bad.computed, bad.replaced) <= when
            computed_with_it = [slot for slot in written if together and slot.computed == when]
        self._taint(computed_with_it, request, position, origin)

    def _taint(self, slots, request, position, origin):
        for slot in slots:
            if slot.writer == request and slot.position >= position and not slot.taint:
                slot.taint = origin

    def _on_fingerprint(self, pool, slots, values, request=None):
        seen = list(zip(self._slots(pool, slots), values, strict=True))
        changed = [(slot, value) for slot, value in seen if slot.fingerprint not in (None, value)]
        changed = [(slot, value) for slot, value in changed if slot.context != UNKNOWN]
        first_seen = [slot for slot, _ in seen if slot.fingerprint is None]
        for slot, value in seen:
            if slot.context == UNKNOWN and slot.fingerprint == value:
                slot.context = slot.before_gap
            elif slot.context == UNKNOWN:
                slot.before_gap = UNKNOWN
        if changed:
            self._bytes_changed(pool, changed)
        for slot, value in seen:
            slot.fingerprint = value
            slot.fingerprinted = self._now
        self._fingerprinted_writes[pool] += [slot.provenance() for slot in first_seen if slot.context not in NOT_KV]

    def _identify(self, value):
        """The provenance of the latest write that is known to have these bytes."""
        known = []
        for pool, slots in self._pools.items():
            known += self._fingerprinted_writes[pool]
            known += [slot.provenance() for slot in slots if slot.context not in NOT_KV]
        matches = [write for write in known if value and write["fingerprint"] == value]
        if not matches:
            return Slot(CORRUPT if value else BLANK, fingerprint=value).provenance()
        return self._as_received(sorted(matches, key=lambda write: (write["computed"], bool(write["taint"])))[-1])

    def _as_received(self, provenance):
        return provenance | {"writer": self._receivers.get(provenance["writer"], provenance["writer"])}

    def _bytes_changed(self, pool, changed):
        last_known = {id(slot): max(slot.fingerprinted, slot.replaced) for slot, _ in changed}
        for slot, found in [(slot, self._identify(value)) for slot, value in changed]:
            by_copy = slot.last_write in ("right-copy", "bad-transfer", "cached") and slot.replaced > slot.fingerprinted
            vars(slot).update(found, fault=None, written_for=found["writer"])
            slot.last_write = "bad-transfer" if by_copy else "unrecorded"
            slot.copied = by_copy and slot.replaced > slot.computed
        for transfer, (request, its_pool, targets) in self._abandoned.items():
            if its_pool == pool and transfer in self._sent:
                pairs = zip(targets, self._adopt(transfer, request), strict=False)
                late = [(slot, sent) for slot, sent in pairs if id(slot) in last_known]
                if late := [(slot, sent) for slot, sent in late if slot.fingerprint == sent["fingerprint"]]:
                    self._deliver(request, pool, late)
        for slot, _ in changed:
            if slot.last_write == "unrecorded":
                slot.replaced = self._now
                self.hazards.add(("unseen-write", pool, None))
        for request in self._requests:
            step, read = self._reads.get((request, pool), (None, {}))
            when = self._last_read[request, pool]
            exposed = {position: slot for position, slot in read.items() if last_known.get(id(slot), when) < when}
            if step and step == self._step:
                self._judge_all(request, pool, exposed)
            elif exposed:
                self.unverified[request] |= exposed.keys()

    def _on_send(self, transfer, pool, request, slots, reserved):
        self._sent[transfer] = request, [slot.copied_out() for slot in self._slots(pool, slots)]
        if len(listed(slots)) < reserved:
            self.hazards.add(("short-transfer", pool, request))

    def _on_reserve(self, transfer, pool, request, slots):
        self._awaited[transfer] = request, pool, self._slots(pool, slots)

    def _on_abandon(self, transfer):
        self._abandoned[transfer] = self._awaited.pop(transfer)
        for slot in self._abandoned[transfer][2]:
            slot.make_unknown()

    def _adopt(self, transfer, receiver):
        sender, sent = self._sent[transfer]
        self._receivers[sender] = receiver
        return list(map(self._as_received, sent))

    def _deliver(self, request, pool, pairs):
        copies = [sent | {"fault": self._fault_of_copy(request, Slot(**sent), target)} for target, sent in pairs]
        self._copy_in(request, pool, [target for target, _ in pairs], copies)

    def _on_receive(self, transfer, pool, request, slots, values, stored):
        targets = self._slots(pool, slots)
        if transfer not in self._sent:
            self._presume(request, pool, targets, values or [None] * len(targets))
        elif stored:
            saver, sent = self._sent[transfer]
            self._deliver(request, pool, list(zip(targets, sent, strict=False)))
            for slot in targets[: len(sent)]:
                if slot.last_write == "bad-transfer" and slot.writer == saver:
                    slot.fault = self._now  # it was rightly saved, so the store's key is to blame
        else:
            self._deliver(request, pool, list(zip(targets, self._adopt(transfer, request), strict=False)))
        if values:
            self._step = None
            self._on_fingerprint(pool, slots, values)

    def _presume(self, request, pool, targets, values):
        filled = {}
        for position, (slot, value) in enumerate(zip(targets, values, strict=True)):
            expected = self._context(request, position)
            unchanged = value == 0 if slot.context == BLANK else value is not None and value == slot.fingerprint
            if not unchanged or UNKNOWN in (slot.context, expected) or slot.context == expected:
                filled[position] = slot
        for position, slot in filled.items():
            context = self._context(request, position) if len(filled) == len(targets) else UNKNOWN
            vars(slot).update(Slot(context, request, position, computed=self._now).provenance())
            vars(slot).update(last_write="presumed", written_for=request, before_gap=UNKNOWN, copied=False, fault=None)
        self._last_copy[request, pool] = self._now
