"""The causes of a wrong read: how each is recognised, proved, worded and remedied, and what it needs in order to occur.

To add a cause, add an entry to `_TABLE` with the next free `code`. In the texts, backticks mark code.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvforensics.check import copy_route
from kvforensics.check.pool import (
    BY_CACHE,
    BY_OWNER,
    BY_SHARER,
    CLAIMS_LOST,
    DOUBLED,
    GIVEN_TWICE,
    LATE,
    RIGHT_COPY,
    STRAY,
    UNFILLED,
    WRONG_COPY,
)
from kvforensics.check.sequences import NO_CLAIM, SHARED, Holding, Sequence
from kvforensics.check.witness import WitnessBuilder
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

# A finding's signs choose among the texts for its cause. They are the roles in its witness, plus this one if the pool
# holds recurrent states.
RECURRENT = "recurrent"


class WrongReads:
    """What is known of the wrong positions of one read, for the rules to test. Each array has a value per position."""

    def __init__(self, sequence: Sequence, holding: Holding, positions: Array, slots: Array, claims: Array) -> None:
        pool = holding.pool
        kind = pool.write_kind[slots]
        route = copy_route.of(pool, slots)
        self.claim = claims  # the reader's
        self.claims_lost = (claims == NO_CLAIM) & (not sequence.claims_known(pool))
        self.write_kind = kind
        self.marks = pool.marks[slots]
        self.shifted = pool.position[slots] != positions  # the KV was computed for another position
        self.copy_failed = copy_route.is_faulty(route.fault)

        by_right = (kind == BY_OWNER) | (kind == RIGHT_COPY) | (kind == BY_CACHE)
        self.rightly_written = by_right & (pool.context[slots] >= FIRST_DIGEST)
        written_for = np.where(kind == RIGHT_COPY, pool.copied_for[slots], pool.writer[slots])
        self.written_for_reader = written_for == holding.request
        self.copied_out_of_place = (kind == RIGHT_COPY) & self.rightly_written & self.written_for_reader & self.shifted
        # What the cache loaded after the reader had arrived, it loaded for the reader.
        self.loaded_for_reader = (kind == BY_CACHE) & (pool.replaced[slots] > sequence.known_since)

        # What a wrong hit loaded can enter the prefix cache, and be hit there.
        hit_again = (route.fault == copy_route.LOOKUP) & (kind == WRONG_COPY) & (claims == SHARED)
        self.wrong_key = (copy_route.looked_up_by(sequence, pool, slots, route) | hit_again) & ~self.shifted

    def marked(self, mark: int) -> Array:
        marked: Array = self.marks & mark != 0
        return marked


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """One way in which an engine goes wrong, as the postmortem explains it and as `compare` tests its fix."""

    name: str
    title: str
    how: str
    contain: str | None = None
    switches: tuple[tuple[str, str], ...] = ()  # by engine, the setting that does what `contain` says
    fix: str
    no_help: str | None = None
    # Preconditions, as named in analysis/comparison/circumstances.py.
    requires: tuple[str, ...] = ()  # it cannot affect a request without these
    may_require: tuple[str, ...] = ()  # each counts too, if it held for every request that was affected
    is_race: bool = False  # the same requests may show it once and not again
    depends_on_prompts: bool = False  # a capture does not show which prompts were alike, so only a replay tests a fix


@dataclass(frozen=True, kw_only=True)
class Cause(Mechanism):
    """A finding's `cause`. It is also the finding's mechanism, unless one of `variants` applies."""

    code: int  # stored in checkpoints, so it never changes
    # By priority. A position gets the cause of the lowest-numbered rule, in the whole table, that it meets.
    rules: Mapping[int, Callable[[WrongReads], Array]]
    witness: tuple[Callable[[WitnessBuilder], None], ...] = ()  # what it adds to the events that all witnesses have
    phrase: str  # follows "caused by"
    advice: str  # what to look at in the engine
    read_remark: str = ""  # follows the read in a witness; {them} is the slots
    # By sign. The first that a finding has applies.
    special_advice: Mapping[str, str] = field(default_factory=dict)
    variants: Mapping[str, Mechanism] = field(default_factory=dict)

    def advice_for(self, roles: Collection[str], recurrent: bool) -> str:
        """`roles` are those in the finding's witness."""
        signs = _signs(roles, recurrent)
        return next((advice for sign, advice in self.special_advice.items() if sign in signs), self.advice)

    def mechanism_for(self, roles: Collection[str], recurrent: bool) -> Mechanism:
        signs = _signs(roles, recurrent)
        return next((variant for sign, variant in self.variants.items() if sign in signs), self)


def _signs(roles: Collection[str], recurrent: bool) -> Collection[str]:
    return {*roles, RECURRENT} if recurrent else roles


_NOT_SCRUBBED = "Released pages are not cleared, so"
_NO_CACHE_HIT = "Cache salts and flushing the prefix cache: no cache hit was involved, and a flush clears no bytes."
_ZEROING = "Zeroing pages on allocation would turn such a leak into a wrong answer, and is worth having as well."
_NO_ZEROING = "Zeroing pages on release or on allocation: the write comes after both."
_NO_PREFIX_CACHE = (
    ("sglang", "--disable-radix-cache"),
    ("vllm", "--no-enable-prefix-caching"),
    ("transformers", "allow_block_sharing=False"),
)
_NO_OVERLAP = (
    ("sglang", "--disable-overlap-schedule"),
    ("vllm", "--no-async-scheduling"),
    ("transformers", "use_async_batching=False"),
)

_REJECTED_TRANSFER = Mechanism(
    name="rejected-transfer",
    title="A rejected request was served from pages that were not filled for it",
    how="The sending server rejected the request, and still reported its transfer as done. The receiving server had "
    f"reserved pages for the whole prompt, and read them all. {_NOT_SCRUBBED} those that the transfer did not fill "
    "held what earlier requests had left.",
    contain="Refuse at the gateway each request that the sender would reject, so that it reaches neither server.",
    fix="Let a rejection fail the request on both sides, and accept a transfer only if it filled all that was "
    f"reserved. {_ZEROING}",
    no_help=_NO_CACHE_HIT,
    requires=("refused",),
)
_SHORT_COPY = Mechanism(
    name="short-copy",
    title="A transfer filled only some of the pages that were then read",
    how=f"A copy brought fewer slots than the reader had been allocated, and the reader read them all. {_NOT_SCRUBBED} "
    "the rest held whatever was there before.",
    contain="Compute these prompts where they are decoded, without the transfer or restore, if you have the capacity.",
    fix=f"Accept a copy only if it filled all that was reserved; else fail the request or compute the rest. {_ZEROING}",
    no_help=_NO_CACHE_HIT,
    requires=("copied",),
)
_KEPT_STATE = Mechanism(
    name="kept-state",
    title="A recurrent state was not reset for its new request",
    how="The reader was allocated a state slot, and continued from what was in it. One state stands for all the tokens "
    "that its last holder had taken in.",
    fix="Clear or restore the state on every path by which a slot passes to a new request, the shortest prompts too.",
    no_help=_NO_CACHE_HIT,
    requires=("reused-state",),
)
LATE_COPY = Mechanism(
    name="late-copy",
    title="A transfer landed after its pages had passed to another request",
    how="A request released its pages while a copy into them was still on its way. They were allocated again, and the "
    "copy then overwrote the new holder's KV.",
    contain="Serve without this transfer, if you have the capacity. Fewer aborts and a larger pool only make it rarer.",
    fix="Hold a request's pages until the sender confirms that nothing more will be written, on abort and timeout too.",
    no_help=_NO_ZEROING,
    may_require=("after-transfer", "after-abort", "reused"),
    is_race=True,
)
_STORE_ENTRY = Mechanism(
    name="store-entry",
    title="A store served KV that was computed for another context",
    how="A store outside the engine filled the reader's pages with KV that had been computed for other tokens, another "
    "adapter or other input. Either its key leaves out something that decides the KV, or an entry has the wrong bytes.",
    contain="Serve without the store, and then empty it and the prefix caches of all servers that loaded from it.",
    fix="Put all that decides the KV into the store's key: the tokens, the adapter's weights, the salt and any image. "
    "Hold a request's pages until they have been saved.",
    no_help="Turning prefix caching off, or restarting the engine: the store keeps its entries.",
    depends_on_prompts=True,
)

_TABLE = (
    Cause(
        name="stale-pointer",
        code=0,
        rules={30: lambda reads: reads.claim == NO_CLAIM},
        witness=(WitnessBuilder.add_stale_pointer,),
        phrase="a stale pointer",
        advice="how block-table rows are cleared and filled when they pass to a new request.",
        read_remark=", with no claim on {them}",
        title="A block table pointed at pages that the reader did not hold",
        how="The table that reached the attention kernel named slots on which the reader had no claim, so it read "
        "whatever they held. The allocator's own books can look right all the while.",
        fix="Clear a row of the block table when it passes to a new request, rewrite it when pages move, and check the "
        "copy that the kernel receives against the request's claims.",
        no_help="Cache salts: the read does not go through the prefix cache. Zeroing on release hides only freed "
        "pages, and the answer is still wrong.",
        may_require=("followed",),
    ),
    Cause(
        name="unfilled-page",
        code=1,
        rules={50: lambda reads: reads.write_kind == UNFILLED},
        witness=(WitnessBuilder.add_last_fill, WitnessBuilder.add_rejection),
        phrase="an unfilled page",
        advice="the path that counts pages as filled: transfers, restores and prefix lengths, above all after a "
        "rejection.",
        special_advice={RECURRENT: "whether a state is cleared or restored when its slot passes to a new request."},
        variants={"rejected": _REJECTED_TRANSFER, "short": _SHORT_COPY, "filled": _SHORT_COPY, RECURRENT: _KEPT_STATE},
        title="Pages were read before anything had filled them",
        how="The reader owned the pages and its block table was right, but nothing had been written there since they "
        "were allocated. They held whatever was there before.",
        fix=f"Count a position as computed only once its write, transfer or restore has completed. {_ZEROING}",
        no_help=_NO_CACHE_HIT,
        may_require=("reused", "reused-state"),
    ),
    Cause(
        name="late-write",
        code=2,
        rules={60: lambda reads: reads.write_kind == LATE},
        witness=(WitnessBuilder.add_late_writers,),
        phrase="a late write",
        advice="whether pages are released while a transfer or a step in flight can still write.",
        variants=dict.fromkeys(("sent", "landed", "received", "copied"), LATE_COPY),
        title="A step wrote to pages that its request had released",
        how="A request released its pages while a step of its own was still in flight. They were allocated again, and "
        "the step then overwrote the new holder's KV.",
        contain="Stop scheduling ahead of the running step.",
        switches=_NO_OVERLAP,
        fix="Return pages to the free list only after the last step that was enqueued for their request has run.",
        no_help=_NO_ZEROING,
        may_require=("after-abort", "reused"),
        is_race=True,
    ),
    Cause(
        name="stray-write",
        code=3,
        rules={70: lambda reads: reads.write_kind == STRAY},
        phrase="a stray write",
        advice="the slot mapping of padding, dummy runs and the writing request.",
        title="A write went to pages that it had no claim on",
        how="Padding, a dummy run, the cache's own copy or a request that never held these slots overwrote them while "
        "the reader held them.",
        fix="Point padded and dummy rows at the null slot, reset the slot mapping's unused tail at each step, and "
        "check each write against its request's claims.",
        no_help=_NO_ZEROING,
        may_require=("crowded",),
    ),
    Cause(
        name="shared-write",
        code=4,
        rules={80: lambda reads: reads.write_kind == BY_SHARER},
        phrase="a write to a shared page",
        advice="whether a shared page is copied before it is written.",
        title="A request wrote to a page that it only shared",
        how="A request was given a page by a cache hit or a fork, and wrote its own tokens into it. Everyone else who "
        "used that page then read them.",
        contain="Turn prefix caching off, and refuse requests for several samples or beams.",
        switches=_NO_PREFIX_CACHE,
        fix="Copy a shared page before writing to it, above all a last page that is partly full.",
        no_help=_NO_ZEROING,
        may_require=("shared",),
    ),
    Cause(
        name="bad-transfer",
        code=5,
        rules={
            110: lambda reads: (reads.write_kind == WRONG_COPY) | reads.copy_failed,
            111: lambda reads: reads.copied_out_of_place | reads.loaded_for_reader,
        },
        witness=(WitnessBuilder.add_earlier_copies, WitnessBuilder.add_rejection),
        phrase="a bad transfer",
        advice="the copy's source pages, their order and their layout.",
        special_advice={
            "underfilled": "whether a staging buffer or a stored entry is used before all of it has been filled.",
            "miscopied": "the copy that went wrong, not the last one: its pages, and "
            "whether its request still held them.",
        },
        variants={"rejected": _REJECTED_TRANSFER, "underfilled": _SHORT_COPY},
        title="A copy brought the wrong KV",
        how="A transfer, restore or fork filled the reader's pages, but with KV of other positions or of another "
        "context.",
        contain="Serve without this transfer or offload, if you have the capacity, and empty the store that it loads "
        "from.",
        fix="Check the copy's source pages, their order and their layout, and hold the source until the copy is done.",
        no_help="Zeroing pages: they were filled.",
        may_require=("copied",),
    ),
    Cause(
        name="double-allocation",
        code=6,
        rules={
            # Two positions of one request have the same slot, so even a faithful copy overwrites one with the other.
            90: lambda reads: reads.rightly_written & reads.marked(GIVEN_TWICE) & reads.shifted,
            120: lambda reads: reads.rightly_written & reads.marked(DOUBLED) & ~reads.written_for_reader,
        },
        phrase="a double allocation",
        advice="reference counts, and any path that can free a page twice.",
        title="The same pages were allocated to two requests",
        how="The allocator handed out slots that a live request still held, and one holder overwrote the other's KV.",
        fix="Make the allocator refuse a page that is freed twice or is still referenced, and then mend the path that "
        "it refuses. Abort and preemption are the first to look at.",
        no_help="Cache salts and zeroing: both requests hold the pages, and both write them.",
        may_require=("crowded", "followed"),
    ),
    Cause(
        name="cache-key",
        code=7,
        rules={
            10: lambda reads: reads.claims_lost & reads.wrong_key,
            100: lambda reads: reads.wrong_key,
            130: lambda reads: reads.rightly_written & (reads.claim == SHARED),
        },
        witness=(lambda witness: witness.add_earlier_copies(with_lookup=True),),
        phrase="a wrong cache hit",
        advice="what the prefix cache's key leaves out, and entries that outlive their page.",
        special_advice={
            "matched": "what the key of the store or lower tier leaves out, such as the adapter, the salt or an image.",
            "received": "what the store's key leaves out, such as the adapter, the salt or an image; then whether a "
            "save copied pages that had been reused.",
        },
        variants={"received": _STORE_ENTRY},
        title="The prefix cache served KV that was computed for another context",
        how="A cache hit gave the reader KV that had been rightly computed, but for other tokens, another adapter or "
        "other input. Either the key leaves out something that decides the KV, or an entry outlived its page.",
        contain="Turn prefix caching off, and empty any external cache that uses the same keys.",
        switches=_NO_PREFIX_CACHE,
        fix="Put all that decides the KV into the key, each part unambiguously: the tokens, the adapter's weights, "
        "and any image or embedding. Drop an entry when its page is reused.",
        no_help="Zeroing freed pages: a cached page is kept on purpose.",
        depends_on_prompts=True,
    ),
    Cause(
        name="unknown",
        code=8,
        rules={20: lambda reads: reads.claims_lost, 40: lambda reads: reads.marked(CLAIMS_LOST)},  # or no rule at all
        witness=(WitnessBuilder.add_earlier_copies,),
        phrase="something not on record",
        advice="writers that no hook sees: transfers, connectors and kernels that overrun.",
        special_advice={
            "shared": "the prefix cache's key first, as the reader got the slots in a cache hit; what happened to them "
            "before that is not on record."
        },
        title="The capture does not show the cause",
        how="The reads were wrong, but what led to them is not on record: claims were not recorded or were lost, or "
        "the slots were written by something that no hook sees.",
        contain="Turn off, one at a time, the prefix cache and whatever else writes to the pool: connectors, "
        "offloading and custom kernels.",
        fix="Find the cause first. Record again from the engine's start, with claims and fingerprints, and with "
        "`--tensors findings` if the capture may hold text.",
        is_race=True,
    ),
)

CAUSES = {cause.name: cause for cause in _TABLE}
CAUSES_BY_CODE = {cause.code: cause for cause in _TABLE}
MECHANISMS = {mechanism.name: mechanism for cause in _TABLE for mechanism in (cause, *cause.variants.values())}
_RULES = sorted((priority, cause.code, rule) for cause in _TABLE for priority, rule in cause.rules.items())


def diagnose(reads: WrongReads) -> Array:
    """The code of each position's cause."""
    codes = np.full(len(reads.claim), CAUSES["unknown"].code)
    for _, code, rule in reversed(_RULES):  # `np.select` takes several times as long
        codes[rule(reads)] = code
    return codes
