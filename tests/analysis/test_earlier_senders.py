"""A window must not rule out a tenant that sent the leaked text before it, and must still rule out the others."""

import random
import shutil

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.tenants.earlier_senders import PossibleSenders, senders_of_exposed
from kvforensics.check.results import RequestResult
from kvforensics.check.senders import SenderLog
from kvforensics.check.sequences import Sequence
from kvforensics.collector.sources.digests import Digests
from kvforensics.events.senders import SenderTree
from kvforensics.store.buffer import raw_bytes
from tests.collector.flight import ROTATE, Flight
from tests.scenes import arrive, end, on, pool, prefill, read, write

SYSTEM = list(range(1, 41))
DOCUMENT = list(range(500, 600))
KEPT = 0  # where KV stays
SCRATCH = 256  # where the next request overwrites it


def served(name, tokens, tenant, start=SCRATCH):
    return [*prefill(name, tokens, start, tenant), on("release", name, start, start + len(tokens)), end(name)]


def chatter(first, tenant="regular"):
    """Enough requests that a checkpoint forgets the tokens of all before them."""
    for number in range(first, first + 20):
        yield from served(f"q{number}", [*SYSTEM, *range(1000 + number, 1110 + number)], tenant)


def prefix_hit(name, tokens, tenant):
    stop = KEPT + len(tokens)
    claims = [on(kind, name, KEPT, stop) for kind in ("share", "release")]
    return [arrive(name, tokens, tenant), claims[0], read(name, KEPT, stop), claims[1], end(name)]


def leak(first=48, stop=64):
    """The reader shares the system prompt, and has stale pointers to some of the victim's slots."""
    tokens = [*SYSTEM, *range(7000, 7100)]
    own = [on("alloc", "r", SCRATCH, SCRATCH + len(tokens)), write("r", SCRATCH, SCRATCH + len(tokens))]
    stale = read("r", KEPT + first, KEPT + stop, at=first)
    return [arrive("r", tokens, "reader"), *own, stale, on("release", "r", SCRATCH, SCRATCH + len(tokens)), end("r")]


def record(folder, before, inside, **options):
    events = [pool(slots=512), *before, *chatter(0), ROTATE, *chatter(20), ROTATE, *inside]
    events += [*served("s2", [*SYSTEM, 9000], "second"), *served("q", [*SYSTEM, 9001], "regular")]
    return Flight(folder / "flight", **options).feed(events).close()


def opened(folder, segments, **options):
    (folder / "window").mkdir()
    for each in segments:
        shutil.copy(each, folder / "window")
    return kvforensics.open(folder / "window", **options)


def statuses(capture):
    return dict(capture.tenants[["tenant", "status"]].itertuples(index=False))


VICTIM = served("v", SYSTEM + DOCUMENT, "victim", KEPT)
SECOND = served("s", [*SYSTEM, *DOCUMENT, 1, 2], "second")
# The victim's first private pages are gone, so the checkpoint's pool does not show where its text began.
OVERWRITE = served("o", [*SYSTEM, *range(3000, 3016)], "regular", KEPT)
STORIES = {
    "a prefix hit": ([*VICTIM, *prefix_hit("s", SYSTEM + DOCUMENT, "second")], leak()),
    "a copy that was overwritten": ([*VICTIM, *SECOND], leak()),
    "sent before the victim did": ([*SECOND, *chatter(50), ROTATE, *VICTIM], leak()),
    "sent after the victim was forgotten": ([*VICTIM, *chatter(50), ROTATE, *SECOND], leak()),
    "the victim is in the window": (SECOND, [*VICTIM, *leak()]),
    "read across the system prompt's end": ([*VICTIM, *SECOND], leak(32, 48)),
    "little of the victim is left": ([*VICTIM, *SECOND, *OVERWRITE], leak(60, 63)),
}


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_the_second_sender_is_not_ruled_out_and_a_tenant_with_only_the_system_prompt_is(tmp_path, story):
    segments = record(tmp_path, *STORIES[story])
    whole = statuses(kvforensics.open(tmp_path / "flight"))
    assert whole == {"victim": "exposed", "second": "exposed", "regular": "ruled out", "reader": "ruled out"}
    assert statuses(opened(tmp_path, segments[-1:])) == whole | {"second": "possibly exposed"}


def test_a_tenant_whose_text_parted_before_the_leaked_positions_is_ruled_out(tmp_path):
    second = served("s", [*SYSTEM, *DOCUMENT[:7], *range(8000, 8090)], "second")
    segments = record(tmp_path, [*VICTIM, *second], leak())
    assert statuses(opened(tmp_path, segments[-1:]))["second"] == "ruled out"


@pytest.mark.slow
def test_a_gap_in_the_window_casts_doubt_on_an_earlier_sender_of_the_kv_that_lay_in_the_pool(tmp_path):
    events = [pool(slots=512), *VICTIM, *SECOND, *served("b", [*SYSTEM, 77], "bystander"), *chatter(0), ROTATE]
    events += [*chatter(20), ROTATE]
    for tenant in ("victim", "second", "bystander"):
        events += served(tenant, [*SYSTEM, 9002 + len(tenant)], tenant)
    events += [*chatter(40), {"event": "gap", "why": "a test"}]
    segments = Flight(tmp_path / "flight").feed(events).close()
    for capture in (kvforensics.open(tmp_path / "flight"), opened(tmp_path, segments[-1:])):
        assert [statuses(capture)[each] for each in ("second", "bystander")] == ["possibly exposed", "ruled out"]


@pytest.mark.slow
def test_a_finding_that_outlived_its_segment_keeps_the_doubt_and_its_bounds(tmp_path):
    segments = record(tmp_path, [*VICTIM, *SECOND, *chatter(50), ROTATE, *leak()], [], keep=10**7)
    window = opened(tmp_path, [segments[-1], *(tmp_path / "flight").glob("*.findings")])
    assert senders(window) == PossibleSenders(frozenset({"victim", "second"}))


def senders(capture):
    return senders_of_exposed(capture.analysis)


@pytest.mark.slow
def test_a_sender_in_a_hole_between_segments_is_found(tmp_path):
    segments = record(tmp_path, [*VICTIM, ROTATE, *SECOND], leak())
    assert senders(opened(tmp_path, [segments[0], segments[-1]])).tenants == {"victim", "second"}


@pytest.mark.slow
@pytest.mark.parametrize(("log", "regular"), [("s,second\n", "ruled out"), ("", "possibly exposed")])
def test_a_gateways_log_names_a_sender_that_the_collector_could_not(tmp_path, log, regular):
    segments = record(tmp_path, [*VICTIM, *served("s", SYSTEM + DOCUMENT, None)], leak())
    (tmp_path / "log.csv").write_text(f"request,tenant\nv,victim\n{log}")
    found = statuses(opened(tmp_path, segments[-1:], tenants=tmp_path / "log.csv"))
    assert (found["second"], found["regular"]) == ("possibly exposed", regular)


def test_a_checkpoint_with_no_table_of_senders_rules_nobody_out(tmp_path, monkeypatch):
    monkeypatch.setattr("kvforensics.collector.checked_segment.SenderLog", lambda keep: None)  # as in format 4
    segments = record(tmp_path, [*VICTIM, *SECOND], leak())
    assert "ruled out" not in statuses(opened(tmp_path, segments[-1:])).values()


def test_a_sender_whose_engine_has_stopped_is_found(tmp_path):
    flight = Flight(tmp_path / "flight").feed([pool(slots=512), *SECOND, *chatter(0)])
    flight.source.close()
    flight.source = type(flight.source)(flight.pipeline.ingest, {"engine": "test"})
    flight._vocabulary = type(flight._vocabulary)()
    segments = flight.feed([ROTATE, pool(slots=512), *VICTIM, *leak()]).close()
    assert senders(opened(tmp_path, segments[-1:])) == PossibleSenders(frozenset({"second"}))


@pytest.mark.slow
@pytest.mark.parametrize(("key", "anyone"), [(b"k" * 32, True), (None, False)])
def test_an_earlier_run_that_is_left_out_matters_if_it_had_the_same_key(tmp_path, key, anyone):
    Flight(tmp_path / "flight", key=key).feed([pool(slots=512), *SECOND]).close()
    segments = Flight(tmp_path / "flight", key=key).feed([pool(slots=512), *VICTIM, *leak()]).close()
    assert (statuses(kvforensics.open(tmp_path / "flight"))["second"] == "exposed") == anyone
    assert senders(opened(tmp_path, segments[-1:])).anyone == anyone


@pytest.mark.slow
def test_a_redacted_copy_of_a_window_keeps_the_doubt_and_no_name(tmp_path):
    window = opened(tmp_path, record(tmp_path, [*VICTIM, *SECOND], leak())[-1:])
    copy = kvforensics.open(kvforensics.export_redacted(window, tmp_path / "copy", minimal=False))
    assert sorted(statuses(copy).values()) == sorted(statuses(window).values())
    assert not any("second" in str(event.info) for event in copy.analysis.streams[0].events())


class Traffic:
    """Requests through a log and its checkpoints, with all their ids kept beside it."""

    def __init__(self, keep):
        self.keep = keep
        self.log = SenderLog(keep)
        self.sent = []
        self._digests = Digests(b"k" * 32)

    def ids(self, tokens):
        return self._digests.extend(self._digests.new_prefix("model"), 0, np.array(tokens))

    def send(self, tenant, tokens):
        number = len(self.sent) + 1
        info = {"name": f"r{number}"} | ({"tenant": tenant} if tenant else {})
        sequence = Sequence(number, RequestResult(info, 1, 0.0, len(tokens)), 1)
        sequence.set_contexts(0, self.ids(tokens))
        self.log.add(sequence)
        self.sent.append((tenant, tokens))

    def rotate(self):
        event = self.log.for_checkpoint([], np.array([len(self.sent)])).to_event()
        assert raw_bytes(event) <= self.keep // 64 + 100
        self.tree = SenderTree.from_event(event)
        self.log = SenderLog(self.keep)
        self.log.restore(self.tree)

    def possible(self, ids):
        return {self.tree.senders[each].get("tenant") for each in self.tree.may_have_sent(ids)}


@pytest.mark.slow
@pytest.mark.parametrize("keep", [10**4, 10**5, 10**6, 10**9])
@pytest.mark.parametrize("seed", range(5))
def test_no_sender_is_ever_lost_however_little_room_there_is(keep, seed):
    chance = random.Random(seed)
    traffic = Traffic(keep)
    for _ in range(4):
        for _ in range(60):
            earlier = chance.choice(traffic.sent)[1] if traffic.sent else []
            fresh = chance.choices(range(3), k=chance.randint(1, 60))
            traffic.send(chance.choice([None, *"abcdefgh"]), earlier[: chance.randint(0, 150)] + fresh)
        traffic.rotate()
    for _, tokens in traffic.sent:
        text = tokens[: chance.randint(1, len(tokens))]
        ids = traffic.ids(text)
        ids[: chance.choice([0, len(text) - 1])] = 1  # unknown, as those of a forgotten writer are
        truth = {tenant for tenant, its in traffic.sent if its[: len(text)] == text}
        possible = traffic.possible(ids)
        assert truth <= possible or (None in possible and keep <= 10**5)


@pytest.mark.slow
def test_a_flood_from_one_tenant_costs_only_that_tenant_its_acquittal():
    chance = random.Random(0)
    traffic = Traffic(keep=10**6)
    for _ in range(3):
        for tenant in ["quiet", *["flood"] * 3000]:
            traffic.send(tenant, SYSTEM + chance.choices(range(50_000), k=30))
        traffic.rotate()
    assert traffic.possible(traffic.ids(SYSTEM + DOCUMENT)[:41]) == {"flood"}
    assert traffic.possible(traffic.ids(traffic.sent[0][1])) == {"flood", "quiet"}


@pytest.mark.parametrize(("index", "value"), [(1, 9), (2, 99), (4, 1), (4, 99), (0, -1)])
def test_a_damaged_table_is_refused(index, value):
    traffic = Traffic(10**9)
    traffic.send("a", SYSTEM)
    event = traffic.log.tree().to_event()
    event.numbers.view("<i4")[index] = value
    with pytest.raises(ValueError, match="table of senders"):
        SenderTree.from_event(event)
