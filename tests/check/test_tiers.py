"""KV that passes through stores and staging buffers: which step is blamed, and what the witness shows."""

from itertools import pairwise

import pytest

import kvforensics
from kvforensics import export_redacted
from tests.scenes import arrive, copy, end, fingerprint, on, pool, prefill, read
from tests.support import found, imported

ACME = list(range(10, 18))
BETA = list(range(50, 58))
ALL = [[0, 8]]
POOLS = [pool(name) for name in ("kv", "host", "disk", "remote")]
OF_A_COPY = ("miscopied", "underfilled", "relayed", "matched", "copied")


def marked(event, name):
    return event | {"mark": name}


def analysed(folder, events):
    """The capture, and the marks of the copies and hits in its first finding's witness, each with its role."""
    events = [*POOLS, *events]
    capture = imported(folder, [event | {"t": number} for number, event in enumerate(events, 1)])
    lines = [line for finding in capture.to_dict()["findings"][:1] for line in finding["witness"]]
    return capture, [
        (each["role"], events[int(each["time"]) - 1].get("mark")) for each in lines if each["role"] in OF_A_COPY
    ]


def moves(request, origin, target, size=8, chunk=8, claims=True, by_cache=False):
    """Copy between two places, each a pool and its first slot."""
    from_pool, source = origin
    to_pool, start = target
    events = [on("alloc", request, start, start + 8, to_pool)] if claims else []
    for at in range(0, size, chunk):
        stop = start + min(at + chunk, size)
        event = copy(None if by_cache else request, source + at, start + at, stop, from_pool, pool=to_pool)
        events.append(marked(event, f"{request}: {from_pool} to {to_pool}"))
    return events


def saves(request, origin, target, **how):
    release = [on("release", request, target[1], target[1] + 8, target[0])] if how.get("claims", True) else []
    return [*moves(request, origin, target, **how), *release]


def served(request, tokens, target, **how):
    """A request computes its KV in the first slots, saves it, and leaves."""
    return [
        *prefill(request, tokens, 0),
        *saves(request, ("kv", 0), target, **how),
        on("release", request, 0, 8),
        end(request),
    ]


def hit(request, name, start=0):
    return marked(on("share", request, start, start + 8, name), "hit")


def loads(request, route, **how):
    """Along these pools, from the first slots of each, and then into slots of the device that it reads."""
    events = []
    for origin, target in pairwise(route):
        events += moves(request, (origin, 0), (target, 0), **how)
    return [*events, *moves(request, (route[-1], 0), ("kv", 16), chunk=how.get("chunk", 8)), read(request, 16, 24)]


ROUTES = [["disk"], ["disk", "host"], ["disk", "remote", "host"]]
STYLES = {
    "plain": {},
    "in chunks": {"chunk": 3},
    "with no allocations": {"claims": False},
    "by the cache": {"claims": False, "by_cache": True},
    "by the cache, into allocated slots": {"by_cache": True},
}
routes = pytest.mark.parametrize("route", ROUTES, ids="-".join)
styles = pytest.mark.parametrize("how", STYLES.values(), ids=STYLES)
OTHER_ADAPTER = arrive("b", ACME, context="lora")
WRONG_KEY = [("foreign-read", "cache-key", "b", "a", ALL)]


@pytest.mark.slow
@routes
@styles
def test_a_key_that_omits_the_adapter(tmp_path, route, how):
    events = [*served("a", ACME, ("disk", 0), **how), OTHER_ADAPTER, hit("b", "disk"), *loads("b", route, **how)]
    capture, witness = analysed(tmp_path, events)
    assert found(capture) == WRONG_KEY
    assert ("matched", "hit") in witness
    assert "the key of the store" in str(capture)


@routes
@styles
def test_the_same_traffic_with_the_same_adapter_is_clean(tmp_path, route, how):
    events = [*served("a", ACME, ("disk", 0), **how), arrive("b", ACME), hit("b", "disk"), *loads("b", route, **how)]
    assert analysed(tmp_path, events)[0].verdict == "clean"


@routes
@styles
def test_a_load_from_beside_the_entry_that_was_hit_is_no_fault_of_the_key(tmp_path, route, how):
    stored = [*served("a", ACME, ("disk", 0), **how), *served("earlier", BETA, ("disk", 8), **how)]
    capture, witness = analysed(tmp_path, [*stored, arrive("b", BETA), hit("b", "disk", 8), *loads("b", route, **how)])
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", ALL)]
    assert f"b: disk to {[*route, 'kv'][1]}" in [mark for _, mark in witness]


STORED = served("a", ACME, ("disk", 0))
LOAD = loads("b", ["disk"])
PENDING_SAVE = saves("a", ("kv", 0), ("disk", 0))
CACHE_LOAD = [*moves("b", ("disk", 0), ("kv", 16), claims=False, by_cache=True), on("share", "b", 16, 24), LOAD[-1]]
CAUSES = {
    "the hit is released before the load": (
        [*STORED, OTHER_ADAPTER, hit("b", "disk"), on("release", "b", 0, 8, "disk"), *LOAD],
        "cache-key",
    ),
    "the hit comes while the save is under way": (
        [*prefill("a", ACME, 0), PENDING_SAVE[0], OTHER_ADAPTER, hit("b", "disk"), *PENDING_SAVE[1:], *LOAD],
        "cache-key",
    ),
    "the cache loads the entry, and the reader shares that": (
        [*STORED, OTHER_ADAPTER, hit("b", "disk"), *CACHE_LOAD],
        "cache-key",
    ),
    "the device records no claims": (
        [
            *(each for each in STORED if each.get("pool") != "kv" or "at" in each),
            OTHER_ADAPTER,
            hit("b", "disk"),
            *LOAD[1:],
        ],
        "cache-key",
    ),
    "no hit is on record": ([*STORED, OTHER_ADAPTER, *LOAD], "bad-transfer"),
    "the hit is another request's": (
        [*STORED, arrive("c", ACME), hit("c", "disk"), OTHER_ADAPTER, *CACHE_LOAD],
        "bad-transfer",
    ),
    "the entry is replaced between the hit and the load": (
        [*served("earlier", BETA, ("disk", 0)), arrive("b", BETA), hit("b", "disk"), *STORED, *LOAD],
        "bad-transfer",
    ),
    "another's save lands on the entry": (
        [
            *served("earlier", BETA, ("disk", 0)),
            *served("a", ACME, ("disk", 0), claims=False),
            arrive("b", BETA),
            hit("b", "disk"),
            *LOAD,
        ],
        "bad-transfer",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_whether_the_key_or_a_copy_is_to_blame(tmp_path, name):
    events, cause = CAUSES[name]
    assert found(analysed(tmp_path, events)[0]) == [("foreign-read", cause, "b", "a", ALL)]


def test_a_key_that_omits_part_of_a_page(tmp_path):
    events = [*STORED, arrive("b", [*ACME[:6], 0, 0]), hit("b", "disk"), *LOAD]
    assert found(analysed(tmp_path, events)[0]) == [("foreign-read", "cache-key", "b", "a", [[6, 8]])]


def test_what_a_wrong_key_loaded_is_hit_again_on_the_device(tmp_path):
    again = [arrive("c", ACME, context="lora"), on("share", "c", 16, 24), read("c", 16, 24)]
    capture, _ = analysed(tmp_path, [*STORED, OTHER_ADAPTER, hit("b", "disk"), *LOAD, *again])
    assert found(capture) == [*WRONG_KEY, ("foreign-read", "cache-key", "c", "a", ALL)]


# The save for "saver" takes the pages of "a".
WRONG_SAVE = [*prefill("a", ACME, 0), *prefill("saver", BETA, 8), *saves("saver", ("kv", 0), ("disk", 0))]


@routes
@styles
def test_the_witness_starts_at_a_wrong_save(tmp_path, route, how):
    capture, witness = analysed(tmp_path, [*WRONG_SAVE, arrive("b", BETA), hit("b", "disk"), *loads("b", route, **how)])
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", ALL)]
    between = [("relayed", f"b: {origin} to {target}") for origin, target in pairwise(route)]
    assert witness == [("miscopied", "saver: kv to disk"), *between, ("copied", f"b: {route[-1]} to kv")]


def test_however_many_faithful_copies_follow(tmp_path):
    route = ["disk", *["host", "remote"] * 20]
    hops = loads("b", route, claims=False, by_cache=True)
    _, witness = analysed(tmp_path, [*WRONG_SAVE, *hops[:-3], arrive("b", BETA), *hops[-3:]])
    assert (witness[0], witness[-1]) == (("miscopied", "saver: kv to disk"), ("copied", "b: remote to kv"))


def test_a_wrong_save_that_the_cache_restored_long_ago_is_no_fault_of_the_key(tmp_path):
    capture, witness = analysed(tmp_path, [*WRONG_SAVE, CACHE_LOAD[0], arrive("b", BETA), *CACHE_LOAD[1:]])
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", ALL)]
    assert witness[0] == ("miscopied", "saver: kv to disk")


def test_a_wrong_save_that_was_overwritten_is_not_blamed(tmp_path):
    events = [*WRONG_SAVE, *saves("a", ("kv", 0), ("disk", 0)), OTHER_ADAPTER, hit("b", "disk"), *LOAD]
    capture, witness = analysed(tmp_path, events)
    assert found(capture) == WRONG_KEY
    assert "saver: kv to disk" not in [mark for _, mark in witness]


@styles
@pytest.mark.parametrize("after", [["host"], ["host", "remote"]], ids="-".join)
def test_the_witness_starts_at_the_short_fill_of_a_staging_buffer(tmp_path, after, how):
    stored = [*served("earlier", BETA, ("disk", 0)), *served("a", ACME, ("host", 0), **how)]
    fill = moves("b", ("disk", 0), ("host", 0), size=5, **how)
    capture, witness = analysed(
        tmp_path, [*stored, arrive("b", BETA), hit("b", "disk"), *fill, *loads("b", after, **how)]
    )
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", [[5, 8]])]
    if how == STYLES["by the cache"] and len(after) > 1:
        # Neither copy names a request or fills an allocation, so nothing says that more should have come.
        assert [mark for _, mark in witness] == ["a: kv to host", "b: host to remote", "b: remote to kv"]
    else:
        assert ("underfilled", "b: disk to host") in witness


def test_the_witness_starts_at_a_short_save(tmp_path):
    stored = [*STORED, *served("saver", BETA, ("disk", 0), size=4)]
    capture, witness = analysed(tmp_path, [*stored, arrive("b", BETA), hit("b", "disk"), *LOAD])
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", [[4, 8]])]
    assert witness == [("underfilled", "saver: kv to disk"), ("copied", "b: disk to kv")]


def test_a_save_with_its_pages_swapped_is_in_the_witness(tmp_path):
    save = [each | {"from_slots": [[4, 8], [0, 4]]} if each["event"] == "copy" else each for each in STORED]
    capture, witness = analysed(tmp_path, [*save, arrive("b", ACME), hit("b", "disk"), *LOAD])
    assert (capture.verdict, found(capture)) == ("corrupt", [("misplaced-read", "bad-transfer", "b", "a", ALL)])
    assert witness == [("relayed", "a: kv to disk"), ("copied", "b: disk to kv")]


def test_bytes_that_come_back_changed_show_the_save_as_well_as_the_load(tmp_path):
    saved = [*STORED[:4], fingerprint(0, range(1, 9)), *STORED[4:]]
    loaded = [*LOAD[:-1], fingerprint(16, [*range(1, 8), 99]), LOAD[-1]]
    capture, witness = analysed(tmp_path, [*saved, arrive("b", ACME), hit("b", "disk"), *loaded])
    assert found(capture) == [("corrupt-read", "bad-transfer", "b", None, [[7, 8]])]
    assert witness == [("relayed", "a: kv to disk"), ("copied", "b: disk to kv")]


def test_a_redacted_copy_keeps_the_first_wrong_copy(tmp_path):
    capture, _ = analysed(tmp_path, [*WRONG_SAVE, arrive("b", BETA), hit("b", "disk"), *loads("b", ROUTES[1])])
    redacted = kvforensics.open(export_redacted(capture, tmp_path / "redacted"))
    assert redacted.witness("F1").role.tolist() == capture.witness("F1").role.tolist()
