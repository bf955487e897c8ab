"""The scripts that every engine serves, and what must come of them."""

import random

from tests.engines.conformance.driver import PAGE, VOCABULARY, Request, Script


def prompt(seed, length):
    return random.Random(seed).choices(range(10, VOCABULARY), k=length)


def request(name, length, new, prefix=(), **more):
    return Request(name, [*prefix, *prompt(name, length)], new, **more)


# A plant changes what the engine does, and tells neither the recorder nor the analysis. The pool is so large that
# nothing is evicted, and no request but a fault's own is in flight with it.
FAULTS = Script(
    pages=128,
    rounds=[
        [request("stale-writer", 40, 4)],
        [request("stale-reader", 40, 6)],
        [Request("stale-control", prompt("stale-reader", 40), 6)],  # gets the answer that the reader should have
        [request("hit-writer", 40, 4)],
        [request("hit-reader", 40, 4)],
        [request("stray-reader", 40, 12)],
        [request("corrupt-reader", 40, 12)],
        [request("bystander", 40, 4)],
        # Last, as the allocator does not recover.
        [request("double-reader", 40, 60), request("double-writer", 20, 1, joins_after=4)],
    ],
    faults={
        # In the reader's decode steps, the table that the kernel gets starts with the first `pages` pages that the
        # writer had. The allocator and the scheduler still give the reader its own.
        "stale_row": {"reader": "stale-reader", "writer": "stale-writer", "pages": 2},
        # The prefix cache answers the reader's look-up with the first page of the writer, whose tokens are others.
        # The reader claims that page like any hit.
        "wrong_hit": {"reader": "hit-reader", "writer": "hit-writer"},
        # Once, early in the reader's decoding, a token that is no request's (padding, or a dummy run) has in the
        # kernel's slot mapping the slot of the reader's `position`.
        "stray_write": {"reader": "stray-reader", "position": 21},
        # Once, early in the reader's decoding and between two steps, one value of the last layer's KV at its
        # `position` is overwritten in the tensor itself.
        "corrupt_bytes": {"reader": "corrupt-reader", "position": 21},
        # The page at index `page` of the reader's table goes to the free list while the reader runs on with it. The
        # allocator hands it out next, as the writer's first page.
        "double_free": {"reader": "double-reader", "writer": "double-writer", "page": 1},
    },
)
# Kind, cause, reader, writer and positions.
FINDINGS = [
    ("foreign-read", "stale-pointer", "stale-reader", "stale-writer", [[0, 2 * PAGE]]),
    ("foreign-read", "cache-key", "hit-reader", "hit-writer", [[0, PAGE]]),
    ("blank-read", "stray-write", "stray-reader", None, [[21, 22]]),
    ("corrupt-read", "unknown", "corrupt-reader", None, [[21, 22]]),
    ("foreign-read", "double-allocation", "double-reader", "double-writer", [[PAGE, 2 * PAGE]]),
]

_SHARED = prompt("shared", 2 * PAGE + 3)
_REPEATED = prompt("repeated", 2 * PAGE)
_TWIN = prompt("twin", PAGE + 4)
# The engine must admit more of these than the pool can hold to their ends.
CROWD = [request(f"crowd-{index}", 6 + 3 * index, 70, _SHARED[: index % 2 * PAGE]) for index in range(6)]

LEGAL = Script(
    pages=16,
    rounds=[
        [request("prefix-writer", 5, 60, _SHARED), request("prefix-live", 7, 2, _SHARED, joins_after=2)],
        [request("prefix-freed", 9, 4, _SHARED)],
        [request("turn-1", 20, 34)],
        [request("turn-2", 6, 4, continues="turn-1")],
        [Request("repeat-1", _REPEATED, 4)],
        [Request("repeat-2", _REPEATED, 4)],
        [Request("twin-1", _TWIN, 20), Request("twin-2", _TWIN, 20)],
        [request("long", 110, 4)],
        [request("aborted-alone", 20, 100, aborted_after=3)],
        [*CROWD, request("aborted-in-crowd", 20, 100, aborted_after=5)],
        [request("after-crowd", 9, 4, _SHARED)],
    ],
)
# The last token of a prompt is always computed, so a repeated prompt of two pages hits one.
HITS = {"prefix-live": 2 * PAGE, "prefix-freed": 2 * PAGE, "turn-2": 3 * PAGE, "repeat-2": PAGE}

MOVED = Script(pages=16, rounds=[[request("first", 20, 5)], [request("second", 20, 5)]], moved_hook=True)
