"""For each mechanism: what it is, and what does and does not help. Backticks mark code."""

from typing import NamedTuple

from kvforensics.analysis.findings.mechanisms import KEPT_STATE, LATE_COPY, REJECTED, SHORT_COPY


class Fault(NamedTuple):
    title: str
    how: str
    contain: str | None
    fix: str
    no_help: str | None = None
    switches: tuple[tuple[str, str], ...] = ()  # by engine, the setting that does what `contain` says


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

FAULTS = {
    REJECTED: Fault(
        "A rejected request was served from pages that were not filled for it",
        "The sending server rejected the request, and still reported its transfer as done. The receiving server had "
        f"reserved pages for the whole prompt, and read them all. {_NOT_SCRUBBED} those that the transfer did not fill "
        "held what earlier requests had left.",
        "Refuse at the gateway each request that the sender would reject, so that it reaches neither server.",
        "Let a rejection fail the request on both sides, and accept a transfer only if it filled all that was "
        f"reserved. {_ZEROING}",
        _NO_CACHE_HIT,
    ),
    SHORT_COPY: Fault(
        "A transfer filled only some of the pages that were then read",
        f"A copy brought fewer slots than the reader had been allocated, and the reader read them all. {_NOT_SCRUBBED} "
        "the rest held whatever was there before.",
        "Compute these prompts where they are decoded, without the transfer or restore, if you have the capacity.",
        f"Accept a copy only if it filled all that was reserved; else fail the request or compute the rest. {_ZEROING}",
        _NO_CACHE_HIT,
    ),
    KEPT_STATE: Fault(
        "A recurrent state was not reset for its new request",
        "The reader was allocated a state slot, and continued from what was in it. One state stands for all the tokens "
        "that its last holder had taken in.",
        None,
        "Clear or restore the state on every path by which a slot passes to a new request, the shortest prompts too.",
        _NO_CACHE_HIT,
    ),
    "unfilled-page": Fault(
        "Pages were read before anything had filled them",
        "The reader owned the pages and its block table was right, but nothing had been written there since they were "
        "allocated. They held whatever was there before.",
        None,
        f"Count a position as computed only once its write, transfer or restore has completed. {_ZEROING}",
        _NO_CACHE_HIT,
    ),
    LATE_COPY: Fault(
        "A transfer landed after its pages had passed to another request",
        "A request released its pages while a copy into them was still on its way. They were allocated again, and the "
        "copy then overwrote the new holder's KV.",
        "Serve without this transfer, if you have the capacity. Fewer aborts and a larger pool only make it rarer.",
        "Hold a request's pages until the sender confirms that nothing more will be written, on abort and timeout too.",
        _NO_ZEROING,
    ),
    "late-write": Fault(
        "A step wrote to pages that its request had released",
        "A request released its pages while a step of its own was still in flight. They were allocated again, and the "
        "step then overwrote the new holder's KV.",
        "Stop scheduling ahead of the running step.",
        "Return pages to the free list only after the last step that was enqueued for their request has run.",
        _NO_ZEROING,
        _NO_OVERLAP,
    ),
    "stale-pointer": Fault(
        "A block table pointed at pages that the reader did not hold",
        "The table that reached the attention kernel named slots on which the reader had no claim, so it read whatever "
        "they held. The allocator's own books can look right all the while.",
        None,
        "Clear a row of the block table when it passes to a new request, rewrite it when pages move, and check the "
        "copy that the kernel receives against the request's claims.",
        "Cache salts: the read does not go through the prefix cache. Zeroing on release hides only freed pages, and "
        "the answer is still wrong.",
    ),
    "stray-write": Fault(
        "A write went to pages that it had no claim on",
        "Padding, a dummy run, the cache's own copy or a request that never held these slots overwrote them while the "
        "reader held them.",
        None,
        "Point padded and dummy rows at the null slot, reset the slot mapping's unused tail at each step, and check "
        "each write against its request's claims.",
        _NO_ZEROING,
    ),
    "shared-write": Fault(
        "A request wrote to a page that it only shared",
        "A request was given a page by a cache hit or a fork, and wrote its own tokens into it. Everyone else who used "
        "that page then read them.",
        "Turn prefix caching off, and refuse requests for several samples or beams.",
        "Copy a shared page before writing to it, above all a last page that is partly full.",
        _NO_ZEROING,
        _NO_PREFIX_CACHE,
    ),
    "bad-transfer": Fault(
        "A copy brought the wrong KV",
        "A transfer, restore or fork filled the reader's pages, but with KV of other positions or of another context.",
        "Serve without this transfer or offload, if you have the capacity, and empty the store that it loads from.",
        "Check the copy's source pages, their order and their layout, and hold the source until the copy is done.",
        "Zeroing pages: they were filled.",
    ),
    "double-allocation": Fault(
        "The same pages were allocated to two requests",
        "The allocator handed out slots that a live request still held, and one holder overwrote the other's KV.",
        None,
        "Make the allocator refuse a page that is freed twice or is still referenced, and then mend the path that it "
        "refuses. Abort and preemption are the first to look at.",
        "Cache salts and zeroing: both requests hold the pages, and both write them.",
    ),
    "cache-key": Fault(
        "The prefix cache served KV that was computed for another context",
        "A cache hit gave the reader KV that had been rightly computed, but for other tokens, another adapter or other "
        "input. Either the key leaves out something that decides the KV, or an entry outlived its page.",
        "Turn prefix caching off, and empty any external cache that uses the same keys.",
        "Put all that decides the KV into the key, each part unambiguously: the tokens, the adapter's weights, and any "
        "image or embedding. Drop an entry when its page is reused.",
        "Zeroing freed pages: a cached page is kept on purpose.",
        _NO_PREFIX_CACHE,
    ),
    "unknown": Fault(
        "The capture does not show the cause",
        "The reads were wrong, but what led to them is not on record: claims were not recorded or were lost, or the "
        "slots were written by something that no hook sees.",
        "Turn off, one at a time, whatever else writes to the pool: connectors, offloading and custom kernels.",
        "Find the cause first. Record again from the engine's start, with claims and fingerprints, and with "
        "`--tensors findings` if the capture may hold text.",
    ),
}

HAZARD_REMEDIES = {
    "pool-smaller-than-context": "Set the context length below the smallest pool, or refuse longer prompts at the "
    "gateway, so that no request has to be rejected deep in the engine.",
    "short-transfer": "Make the receiver check the length of a transfer. With the receiver's capture, the analysis "
    "shows what was read.",
    "release-during-transfer": "Hold pages until their transfer has ended.",
    "cross-tenant-hit": "Give each tenant a cache salt of its own, set by the gateway.",
    "cross-salt-hit": "Check that the salt reaches the key of every cache, external ones too.",
    "kv-kept-across-weight-update": "Flush the cache when the weights change, unless keeping it is intended.",
    "request-id-in-use": "Let the gateway, not the client, choose the id that the engine gets.",
    "shared-gpu": "Find the other process with nvidia-smi on the host, and give the engine a GPU or a MIG instance of "
    "its own.",
    "uncorrected-ecc": "Drain the node, look for Xid messages in the kernel's log, and reset or replace the GPU before "
    "it serves again.",
}
