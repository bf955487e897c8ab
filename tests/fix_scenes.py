"""Histories with a fault and without it, for comparisons."""

from tests.scenes import arrive, end, on, pool, prefill, read, write
from tests.support import imported

GAP = {"event": "gap", "why": "the probe fell behind"}
LONG = 300  # the prefill pool's size, past which `by_length` goes wrong


def serve(name, length, faulty=False, tenant=None):
    """Alone in the pool. A faulty request reads slots that it did not fill."""
    arrival, alloc, fill, use = prefill(name, [sum(name.encode()) * 1000 + length] * length, 0, tenant)
    return [arrival, alloc, *[fill] * (not faulty), use, on("release", name, 0, length), end(name)]


def traffic(lengths, faulty=(), prefix="r", prefill_slots=LONG):
    """The requests at the `faulty` indices go wrong."""
    events = [pool(slots=4096, page=1), pool("prefill", slots=prefill_slots, page=1)]
    for index, length in enumerate(lengths):
        events += serve(f"{prefix}{index}", length, index in faulty)
    return events


def by_length():
    """Ten short prompts, and ten that are longer than the prefill pool and go wrong."""
    return traffic([*range(100, 200, 10), *range(400, 500, 10)], faulty=range(10, 20))


def reproducer(faulty, reader="b", length=4, tenant="beta"):
    return [pool(), *serve("a", 4, tenant="acme"), *serve(reader, length, faulty, tenant)]


def stale_pointer():
    return [arrive("stale", [7, 7, 7, 7]), read("stale", 0, 4), end("stale")]


def hit_across_tenants():
    """A hazard, and no finding."""
    first = [*prefill("first", [5] * 4, 8, "acme"), on("release", "first", 8, 12), end("first")]
    return [*first, arrive("second", [5] * 4, "beta"), on("share", "second", 8, 12), read("second", 8, 12)]


def late_write(faulty):
    """An aborted request's last step lands in slots that have been handed on."""
    aborted = [*prefill("a", [1] * 4, 0), on("release", "a", 0, 4), end("a", "aborted")]
    *taken, use = prefill("b", [2] * 4, 0)
    return [pool(), *aborted, *taken, *[write("a", 0, 4)] * faulty, use]


def timed(events, seconds=1.0):
    return [event | {"t": 1_700_000_000 + index * seconds} for index, event in enumerate(events)]


def both(folder, before, after):
    return imported(folder / "before", before), imported(folder / "after", after)
