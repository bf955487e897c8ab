"""KV from a store outside the engine is known by its fingerprints: in one run, after a restart, on another node."""

import hashlib
import random

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.loading import node_check
from kvforensics.analysis.reveal.exposed_data import exposed_data
from kvforensics.cli.main import main
from kvforensics.collector import store_loads
from kvforensics.collector.store_loads import StoreLoadMatcher
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from tests.collector.flight import ROTATE, Flight
from tests.scenes import arrive, end, on, pool, read, write
from tests.support import found

pytestmark = pytest.mark.slow

KEY = bytes(range(32))
SECRET = list(range(10, 18))
OTHER = list(range(20, 28))
GAP = {"event": "gap", "why": "a hook failed"}


def kv(tokens, adapter=""):
    """The fingerprints. Like real KV, each depends on all tokens up to its own."""
    digests = (hashlib.sha256(f"{adapter}{tokens[:stop]}".encode()).digest() for stop in range(1, len(tokens) + 1))
    return [int.from_bytes(digest[:7]) for digest in digests]


class Node(Flight):
    """An engine with a store. Its requests have slots of their own from `start` on."""

    def __init__(self, folder, key=KEY, shard="0", layout=(), **options):
        super().__init__(folder, key=key, tokens=True, **options)
        self.pipeline.observers.append(StoreLoadMatcher(self.pipeline))
        [declaration] = self._translated(pool(slots=64, page=4))
        declaration.info.update(layout, store=shard)
        self.feed([declaration])

    def _bytes(self, kind, start, values, **fields):
        return Event(kind, pool=1, runs=single(start, start + len(values)), digests=np.array(values), **fields)

    def compute(self, name, tokens, start=0, adapter="", values=None, reads_from=None):
        stop = start + len(tokens)
        events = [arrive(name, tokens, name.split("-")[0], context=adapter), on("alloc", name, start, stop)]
        events += [write(name, start, stop), self._bytes(Kind.FINGERPRINT, start, values or kv(tokens, adapter))]
        slots = [[start, stop]] if reads_from is None else [[reads_from, reads_from + 4], [start + 4, stop]]
        events += [read(name, 0, 0) | {"slots": slots}]
        return self.feed([*events, on("release", name, start, stop), end(name)])

    def load(self, name, tokens, values, start=16, adapter=""):
        stop = start + len(tokens)
        self.feed([arrive(name, tokens, name.split("-")[0], context=adapter), on("alloc", name, start, stop)])
        number = self._vocabulary.requests[name]
        info = {"transfer": f"load {number}", "external": True}
        receipt = self._bytes(Kind.RECEIVE, start, values, request=number, stop=len(tokens), info=info)
        return self.feed([receipt, read(name, start, stop), on("release", name, start, stop), end(name)])


def opened(*nodes):
    for node in nodes:
        node.close()
    return kvforensics.open(*(node.folder for node in nodes))


def damaged(values, index):
    return [value + (at == index) for at, value in enumerate(values)]


STALE = kv(list(range(30, 38)))  # what the slots held before the load
LOADS = {
    "healthy": (SECRET, "", kv(SECRET), []),
    "key omits the adapter": (SECRET, "blue", kv(SECRET), [("foreign-read", "cache-key", "acme-1", [[0, 8]])]),
    "wrong entry": (OTHER, "", kv(SECRET), [("foreign-read", "cache-key", "acme-1", [[0, 8]])]),
    "short": (SECRET, "", kv(SECRET)[:4] + STALE[4:], [("foreign-read", "unfilled-page", "cedar-1", [[4, 8]])]),
    "nothing, or that entry": (SECRET, "", STALE, [("foreign-read", "unknown", "cedar-1", [[0, 8]])]),
    "swapped": (SECRET, "", kv(SECRET)[4:] + kv(SECRET)[:4], [("misplaced-read", "bad-transfer", "acme-1", [[0, 8]])]),
    "zeros": (SECRET, "", kv(SECRET)[:4] + [0] * 4, [("blank-read", "bad-transfer", None, [[4, 8]])]),
    "damaged": (SECRET, "", damaged(kv(SECRET), 5), [("corrupt-read", "bad-transfer", None, [[5, 6]])]),
}


@pytest.mark.parametrize("saver", ["same segment", "deleted segment", "earlier run", "other node"])
@pytest.mark.parametrize("case", LOADS)
def test_a_load_is_judged_by_its_bytes(tmp_path, case, saver):
    tokens, adapter, values, expected = LOADS[case]
    first = Node(tmp_path / "a").compute("acme-1", SECRET).compute("filler", OTHER[::-1])
    node = first
    if saver == "deleted segment":
        first.feed([ROTATE, ROTATE])
    elif saver == "earlier run":
        first.close()
        node = Node(tmp_path / "a")
    elif saver == "other node":
        node = Node(tmp_path / "b")
        first.close()
    node.compute("cedar-1", list(range(30, 38)), start=16).load("beta-1", tokens, values, adapter=adapter)
    segments = node.close()
    capture = kvforensics.open(*(segments[-1:] if saver == "deleted segment" else tmp_path.iterdir()))

    assert found(capture) == [(kind, cause, "beta-1", writer, positions) for kind, cause, writer, positions in expected]
    assert (capture.verdict == "clean") == (not expected)
    assert list(capture.requests.request).count("acme-1") <= 1
    if node is first:
        assert node.alerts == [(kind, cause, "beta-1", writer) for kind, cause, writer, _ in expected]


@pytest.mark.parametrize(
    "values",
    [kv(SECRET, "a lossy codec"), kv(SECRET)[:4] + kv(SECRET, "an unrecorded GPU")[4:], damaged(kv(SECRET), 4)],
    ids=["all", "one page", "the edge of a page"],
)
def test_bytes_that_an_unrecorded_saver_may_have_computed_are_unverified(tmp_path, values):
    capture = opened(Node(tmp_path / "a").compute("acme-1", SECRET).load("beta-1", SECRET, values))
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert "ruled out" not in set(capture.tenants.status)


def test_nodes_with_different_keys_are_not_compared(tmp_path):
    saver = Node(tmp_path / "a").compute("acme-1", SECRET)
    capture = opened(saver, Node(tmp_path / "b", key=KEY[::-1]).load("beta-1", OTHER, kv(SECRET)))
    assert (capture.verdict, found(capture)) == ("inconclusive", [])


def test_another_rank_s_heads_are_wrong_for_the_same_text(tmp_path):
    saver = Node(tmp_path / "a", shard="0 0").compute("acme-1", SECRET)
    capture = opened(saver, Node(tmp_path / "b", shard="0 1").load("beta-1", SECRET, kv(SECRET)))
    assert [finding[2:4] for finding in found(capture)] == [("beta-1", "acme-1")]


@pytest.mark.parametrize("order", [1, -1])
def test_an_adapter_that_leaves_the_kv_unchanged_is_not_accused(tmp_path, order):
    node = Node(tmp_path / "a")
    for adapter in ["", "blue"][::order]:
        node.compute(f"acme-{adapter}", SECRET, adapter=adapter, values=kv(SECRET)).load(
            f"acme-again{adapter}", SECRET, kv(SECRET), start=32 + len(adapter) * 2, adapter=adapter
        )
    capture = opened(node.load("acme-3", SECRET, kv(SECRET)).load("acme-4", SECRET, kv(SECRET), 24, "blue"))
    assert capture.verdict == "clean"


@pytest.mark.parametrize(("savers", "hazards"), [(["acme-1"], ["cross-tenant-hit"]), (["beta-0", "acme-1"], [])])
def test_a_hit_is_across_tenants_only_if_nobody_else_computed_those_bytes(tmp_path, savers, hazards):
    node = Node(tmp_path / "a")
    for name in savers:
        node.compute(name, SECRET)
    capture = opened(node.load("beta-1", SECRET, kv(SECRET)))
    assert (capture.verdict, list(capture.hazards.kind)) == ("clean", hazards)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_taint_passes_through_a_store(tmp_path, elsewhere):
    node = Node(tmp_path / "a").compute("acme-1", SECRET, 32).compute("beta-1", OTHER, reads_from=32)
    node.compute("filler", OTHER[::-1]).feed([ROTATE])
    nodes = [node, Node(tmp_path / "b")] if elsewhere else [node]
    nodes[-1].load("cedar-1", OTHER, kv(OTHER))
    assert found(opened(*nodes))[1:] == [("tainted-read", "stale-pointer", "cedar-1", "beta-1", [[0, 8]])]


def test_an_analysis_finds_what_the_collector_had_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(store_loads, "_MAX_SLOTS", 8)
    node = Node(tmp_path / "a").compute("acme-1", SECRET).load("acme-2", SECRET, kv(SECRET), 32)
    node.compute("filler", OTHER[::-1]).load("filler-2", OTHER[::-1], kv(OTHER[::-1]), 32)
    capture = opened(node.load("beta-1", OTHER, kv(SECRET)))
    assert node.alerts == []
    assert found(capture) == [("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 8]])]


@pytest.mark.parametrize("seed", range(3))
def test_nodes_that_load_each_other_s_kv(tmp_path, seed):
    chance = random.Random(seed)
    nodes = [Node(tmp_path / name) for name in "abc"]
    store = {}
    leaks = set()
    for number in range(60):
        name = f"t{number % 5}-{number}"
        text = 100 * chance.randrange(25)
        tokens = list(range(text, text + 8))
        node = chance.choice(nodes).feed([ROTATE] if chance.random() < 0.1 else [])
        if tokens[0] not in store:
            store[tokens[0]] = name, kv(tokens)
            node.compute(name, tokens, 8 * chance.randrange(8))
            continue
        key = chance.choice(list(store)) if chance.random() < 0.2 else tokens[0]
        writer, values = store[key]
        leaks |= {(name, writer)} if key != tokens[0] else set()
        node.load(name, tokens, values, 8 * chance.randrange(8))
    capture = opened(*nodes)
    assert leaks and {finding[2:4] for finding in found(capture)} == leaks
    assert len(capture.requests) == 60 and "inconclusive" not in set(capture.requests.verdict)


def test_a_gap_on_one_node_puts_in_doubt_what_any_node_had_saved(tmp_path):
    saver = Node(tmp_path / "a").compute("acme-1", SECRET).compute("beta-1", OTHER)
    saver.close()
    [why] = set(kvforensics.open(saver.folder).tenants.query("status == 'ruled out'").why)
    assert "only the loads by the recorded servers" in why

    other = Node(tmp_path / "b").compute("cedar-1", OTHER[::-1]).feed([GAP])
    other.close()
    assert set(kvforensics.open(saver.folder, other.folder).tenants.status) == {"possibly exposed"}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_commands_show_a_leak_through_a_store(tmp_path, elsewhere, capsys):
    saver = Node(tmp_path / "a").compute("acme-1", SECRET).compute("filler", OTHER[::-1]).feed([ROTATE])
    nodes = [saver, Node(tmp_path / "b")] if elsewhere else [saver]
    nodes[-1].load("beta-1", OTHER, kv(SECRET))
    capture = opened(*nodes)
    folders = [str(node.folder) for node in nodes]

    assert dict(zip(capture.tenants.tenant, capture.tenants.status, strict=True))["acme"] == "exposed"
    assert [event["role"] for event in capture.to_dict()["findings"][0]["witness"]] == [
        *("computed", "allocated", "received", "read")
    ]
    assert main(["analyze", *folders]) == 1
    assert "what the store's key leaves out" in capsys.readouterr().out
    assert exposed_data(capture.analysis, capture.analysis.summary.findings[0]).tokens.tolist() == SECRET
    assert main(["report", *folders, "-o", str(tmp_path / "report.html")]) in (0, 1)
    main(["export", *folders, "--redact", "-o", str(tmp_path / "copy")])
    assert [finding[:2] for finding in found(kvforensics.open(tmp_path / "copy"))] == [("foreign-read", "cache-key")]


def test_findings_that_outlived_their_segments_are_not_taken_for_a_node(tmp_path):
    node = Node(tmp_path / "a", keep=10**8).compute("acme-1", SECRET).load("beta-1", OTHER, kv(SECRET)).feed([ROTATE])
    other = Node(tmp_path / "b").compute("cedar-1", OTHER)
    first, _ = node.load("cedar-2", OTHER, kv(OTHER), 32).close()
    other.close()
    capture = kvforensics.open(*(file for file in node.folder.glob("*-0*") if file != first), other.folder)
    assert found(capture) == [("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 8]])]
    assert [stream.has_only_findings for stream in capture.analysis.streams].count(False) == 1
    assert capture.requests.set_index("request").verdict["cedar-2"] == "clean"


@pytest.mark.parametrize(("tokens", "wrong"), [(SECRET, []), (OTHER, [[1, 2], [3, 4], [5, 6], [7, 8]])])
def test_a_cache_that_pools_tokens(tmp_path, tokens, wrong):
    node = Node(tmp_path / "a", layout={"tokens_per_row": 2}).compute("acme-1", SECRET)
    capture = opened(node.load("beta-1", tokens, kv(SECRET)))
    assert [finding[4] for finding in found(capture)] == ([wrong] if wrong else [])
    assert capture.verdict == ("leak" if wrong else "clean")


@pytest.mark.parametrize("rotation", [[], [ROTATE]])
def test_kv_that_was_computed_from_an_unverified_load_verifies_nothing(tmp_path, rotation):
    saver = Node(tmp_path / "a").compute("acme-1", SECRET[:4])
    node = Node(tmp_path / "b").compute("cedar-0", OTHER[:4], 48)
    node.feed([arrive("beta-1", OTHER, "beta"), on("alloc", "beta-1", 0, 8)])
    info = {"transfer": "wrong page", "external": True}
    node.feed([node._bytes(Kind.RECEIVE, 0, kv(SECRET)[:4], request=2, stop=4, info=info), write("beta-1", 4, 8, at=4)])
    computed = kv(OTHER, "after the wrong page")[4:]
    node.feed([read("beta-1", 0, 8), node._bytes(Kind.FINGERPRINT, 4, computed), *rotation])
    node.load("cedar-1", OTHER, kv(OTHER)[:4] + computed).load("dune-1", SECRET, kv(OTHER)[:4] + computed, 32)
    both = opened(saver, node)

    assert ("tainted-read", "cache-key", "cedar-1", "beta-1", [[4, 8]]) in found(both)
    alone = kvforensics.open(node.folder)
    assert alone.requests.set_index("request").verdict["cedar-1"] == "inconclusive"
    assert ("foreign-read", "cache-key", "dune-1", "beta-1", [[4, 8]]) in found(alone)


def test_the_compiled_loops_judge_loads_alike(tmp_path, monkeypatch):
    node = Node(tmp_path / "a").compute("acme-1", SECRET)
    for number, (tokens, adapter, values, _) in enumerate(LOADS.values()):
        node.compute(f"cedar-{number}", list(range(30, 38)), 16).load(f"beta-{number}", tokens, values, adapter=adapter)
        node.feed([ROTATE] if number == 3 else [])
    plain = opened(node)
    monkeypatch.setattr(node_check, "COMPILED_FROM", 1)
    monkeypatch.setattr(node_check, "_BLOCKS_FROM", 1)
    monkeypatch.setattr("kvforensics.analysis.loading.block_check._MAX_SHARE_OF_OTHER_KINDS", 1)
    assert len(found(plain)) == len(LOADS) - 1
    assert kvforensics.open(node.folder).to_dict() == plain.to_dict()
