import json
import math
import shutil

import pytest

import kvforensics
from kvforensics import BadInput, compare
from tests.fix_scenes import (
    GAP,
    both,
    by_length,
    hit_across_tenants,
    late_write,
    reproducer,
    serve,
    stale_pointer,
    timed,
    traffic,
)
from tests.scenes import HOSTILE, A, B, arrive, copy, end, fingerprint, named, on, pool, prefill, read
from tests.support import ROOT, Page

CAPTURES = ROOT / "captures"


@pytest.fixture
def compared(tmp_path_factory):
    return lambda before, after: compare(*both(tmp_path_factory.mktemp("sides"), before, after))


def fault_of(comparison):
    [fault] = comparison.to_dict()["faults"]
    return fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "outcome", "statuses"),
    [
        ("incident-0.5.19", "incident-0.5.22", "fixed", ["fixed"]),
        ("incident-0.5.22", "incident-0.5.19", "regressed", ["new"]),
        ("demo-leak", "demo-clean", "fixed", ["fixed"]),
        ("incident-0.5.19", "demo-clean", "inconclusive", ["unproven"]),
        ("late-write", "incident-0.5.22", "inconclusive", ["unproven"]),
        ("vllm-cache-keys", "demo-clean", "inconclusive", ["unproven"]),
        ("demo-clean", "incident-0.5.22", "clean", []),
    ],
)
def test_kept_captures(before, after, outcome, statuses):
    comparison = compare(CAPTURES / before, CAPTURES / after)
    assert (comparison.outcome, comparison.faults.status.tolist()) == (outcome, statuses)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False)) == comparison.to_dict()


def test_other_traffic_that_meets_the_trigger_proves_a_fix(compared):
    comparison = compared(by_length(), traffic([50, *range(600, 610)], prefix="other"))
    fault = fault_of(comparison)
    assert (comparison.outcome, fault["status"], fault["evidence"]) == ("fixed", "fixed", "firm")
    assert fault["condition"] == "a request that got slots that another had used"
    assert fault["trigger"] == "prompt longer than the prefill pool (300 slots)"
    assert fault["occasions"] == {"struck": 10, "before": 10, "after": 10, "needed": 1}
    assert "thin" not in str(comparison)


def test_one_occasion_is_enough_for_what_struck_every_time_but_is_called_thin(compared):
    comparison = compared(by_length(), traffic([50, 600]))
    assert (comparison.outcome, fault_of(comparison)["evidence"]) == ("fixed", "thin")
    assert "held for 1 request in AFTER" in str(comparison)
    assert "The evidence is thin" in str(comparison)


@pytest.mark.slow
@pytest.mark.parametrize(
    "after",
    [traffic([100] * 50), traffic([600, 100]), traffic([100, 400, 450], prefill_slots=1000)],
    ids=["short prompts", "a long one on unused slots", "the same lengths, in a larger pool"],
)
def test_a_clean_capture_without_the_trigger_proves_nothing(compared, after):
    comparison = compared(by_length(), after)
    assert (comparison.after.verdict, comparison.outcome) == ("clean", "inconclusive")
    assert fault_of(comparison)["occasions"]["after"] == 0
    assert "never occurred in AFTER" in str(comparison)


@pytest.mark.slow
def test_a_trigger_moves_with_the_size_that_it_names(compared):
    assert compared(by_length(), traffic([100, 1001], prefill_slots=1000)).outcome == "fixed"
    comparison = compared(by_length(), [pool(slots=4096, page=1), *traffic([100, 1001])[2:]])
    assert comparison.outcome == "inconclusive"
    assert "a size that AFTER's engine does not have" in fault_of(comparison)["why"]


@pytest.mark.slow
def test_what_strikes_now_and_then_needs_enough_occasions_to_rule_out_luck(compared):
    before = traffic([8] * 41, faulty={5, 12, 23, 37})
    needed = next(more for more in range(1000) if math.comb(40, 4) / math.comb(40 + more, 4) <= 0.05)
    too_few, enough = (compared(before, traffic([8] * (1 + count))) for count in (needed - 1, needed))
    assert fault_of(too_few)["occasions"] == {"struck": 4, "before": 40, "after": needed - 1, "needed": needed}
    assert (too_few.outcome, enough.outcome, fault_of(enough)["evidence"]) == ("inconclusive", "fixed", "firm")
    assert f"AFTER needs {needed} requests" in str(too_few)
    assert "it struck prompts of 8 tokens" in fault_of(compared(before, traffic([9] * 100)))["why"]


def test_a_fault_that_persists_is_not_fixed_whatever_else_is(compared):
    comparison = compared([*by_length(), *stale_pointer()], [*traffic([50, 600]), *stale_pointer()])
    assert comparison.outcome == "not fixed"
    statuses = dict(zip(comparison.faults.cause, comparison.faults.status, strict=True))
    assert statuses == {"unfilled-page": "fixed", "stale-pointer": "persists"}


def test_a_new_fault_comes_first_and_outweighs_one_that_persists(compared):
    comparison = compared(reproducer(True), [*reproducer(True), *stale_pointer()])
    assert comparison.outcome == "regressed"
    assert comparison.faults[["status", "cause", "before", "after"]].values.tolist() == [
        ["new", "stale-pointer", [], ["F2"]],
        ["persists", "unfilled-page", ["F1"], ["F1"]],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        (reproducer(True), [*reproducer(False), GAP], "coverage lost"),
        (reproducer(True), [pool()], "coverage lost"),
        (reproducer(False), [*reproducer(False), GAP], "coverage lost"),
        ([*reproducer(True), GAP], [*reproducer(False), GAP], "inconclusive"),
        ([*reproducer(False), GAP], [*reproducer(False), GAP], "inconclusive"),
        ([pool()], [pool()], "inconclusive"),
    ],
)
def test_nothing_is_fixed_or_clean_where_not_all_was_observed(compared, before, after, outcome):
    comparison = compared(before, after)
    assert comparison.outcome == outcome
    assert set(comparison.faults.status) <= {"unproven"}
    assert "Not observed in AFTER" in str(comparison)
    assert "never occurred" not in str(comparison)


def test_a_gap_in_before_alone_is_no_obstacle(compared):
    assert compared([*reproducer(True), GAP], reproducer(False)).outcome == "fixed"


def test_a_witness_that_is_gone_is_lost_coverage(compared):
    comparison = compared([*reproducer(True), fingerprint(8, [1])], reproducer(False))
    assert (comparison.after.verdict, comparison.outcome) == ("clean", "coverage lost")
    assert comparison.to_dict()["coverage_lost"] == ["BEFORE had bytes as a witness, and AFTER has not"]
    assert fault_of(comparison)["status"] == "unproven"


def test_a_witness_that_one_pool_has_lost_is_lost_coverage(compared):
    elsewhere = [*reproducer(False), pool("host"), fingerprint(8, [1], pool="host")]
    lost = compared([*elsewhere, fingerprint(8, [1])], elsewhere).to_dict()["coverage_lost"]
    assert lost == ["pool kv had bytes as a witness in BEFORE, and has not in AFTER"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        (reproducer(False), "fixed"),
        (timed([*reproducer(False), *serve("extra", 8)]), "fixed"),
        (reproducer(False, reader="c"), "inconclusive"),
        (reproducer(False, length=8), "inconclusive"),
        ([pool(), *serve("c", 8), *serve("b", 4), *serve("a", 4)], "inconclusive"),
        ([pool(), *serve("a", 4), *prefill("b", B, 8)], "inconclusive"),
        ([*reproducer(False)[:7], arrive("b", B), end("b", "rejected")], "inconclusive"),
    ],
    ids=["same", "with more", "other id", "other length", "other order", "other slots", "never served"],
)
def test_a_replay_of_a_reproducer_proves_a_fix(compared, after, outcome):
    assert compared(reproducer(True), after).outcome == outcome


def test_a_replay_needs_the_bystanders_too(compared):
    assert compared([*reproducer(True), *serve("c", 4)], reproducer(False)).outcome == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(("own", "outcome"), [([1, 4], "fixed"), ([1, 1, 1, 4], "fixed"), ([1], "inconclusive")])
def test_an_engines_own_requests_are_replayed_under_other_ids(compared, own, outcome):
    def warmed_up(faulty, prefix, lengths):
        declared, *rest = reproducer(faulty)
        return [declared, *(each for n, length in enumerate(lengths) for each in serve(f"{prefix}{n}", length)), *rest]

    assert compared(warmed_up(True, "x", [1, 1, 4]), warmed_up(False, "y", own)).outcome == outcome


def ending(faulty, place):
    """The writer's end is recorded after so many of the reader's events."""
    events = reproducer(faulty)
    events.insert(6 + place, events.pop(6))
    return timed(events)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "outcome"), [(0, 1, "fixed"), (1, 0, "fixed"), (4, 5, "fixed"), (4, 0, "inconclusive")]
)
def test_a_replay_may_differ_in_when_an_end_is_recorded_but_not_in_what_ran_together(compared, before, after, outcome):
    assert compared(ending(True, before), ending(False, after)).outcome == outcome


@pytest.mark.slow
def test_a_wrong_hit_is_only_proved_fixed_by_a_replay(compared):
    writer = [*prefill("a", A, 0), end("a")]
    before = [pool(), *writer, arrive("b", B), on("share", "b", 0, 4), read("b", 0, 4), *prefill("bystander", A, 8)]
    assert compared(before, [pool(), *writer, *prefill("b", B, 4)]).outcome == "fixed"
    comparison = compared(before, traffic([4] * 100))
    assert (comparison.outcome, fault_of(comparison)["cause"]) == ("inconclusive", "cache-key")
    assert "with the same ids and prompts" in str(comparison)


def test_one_replay_does_not_settle_a_race(compared):
    comparison = compared(late_write(True), late_write(False))
    assert (comparison.outcome, fault_of(comparison)["cause"]) == ("inconclusive", "late-write")
    assert fault_of(comparison)["condition"] == "a request that got the slots of an aborted request"
    assert "AFTER needs 19 requests" in str(comparison)


def aborted_transfer(lands):
    """Where the transfer of an aborted request lands: `before release`, `before reuse` or `after reuse`."""

    def landing(when):
        return [copy("a", 8, 0, 4), {"event": "transfer_end", "transfer": "t"}] if when == lands else []

    *taken, use = prefill("b", B, 0)
    events = [pool(), *prefill("a", A, 8), on("alloc", "a", 0, 4), on("transfer_start", "a", 0, 4, transfer="t")]
    events += [end("a", "aborted"), *landing("before release"), on("release", "a", 0, 4)]
    return [*events, *landing("before reuse"), *taken, *landing("after reuse"), use]


@pytest.mark.parametrize(("lands", "outcome"), [("before release", "fixed"), ("before reuse", "inconclusive")])
def test_a_replay_settles_a_late_transfer_if_its_slots_are_now_held_and_not_if_it_was_lucky(compared, lands, outcome):
    comparison = compared(aborted_transfer("after reuse"), aborted_transfer(lands))
    assert (comparison.after.verdict, comparison.outcome) == ("clean", outcome)


@pytest.mark.parametrize(("aborts_in_time", "outcome"), [(True, "fixed"), (False, "inconclusive")])
def test_a_reader_that_now_gets_other_slots_proves_a_fix_if_the_abort_met_the_transfer(
    compared, aborts_in_time, outcome
):
    landing = [copy("a", 8, 0, 4), {"event": "transfer_end", "transfer": "t"}]
    meanwhile = [end("a", "aborted"), *prefill("b", B, 12)]
    events = [pool(), *prefill("a", A, 8), on("alloc", "a", 0, 4), on("transfer_start", "a", 0, 4, transfer="t")]
    events += [*meanwhile, *landing] if aborts_in_time else [*landing, *meanwhile]
    assert compared(aborted_transfer("after reuse"), [*events, on("release", "a", 0, 4)]).outcome == outcome


def test_the_figures_stand_side_by_side(compared):
    comparison = compared(timed(reproducer(False)), timed([*reproducer(False), *hit_across_tenants()], 0.25))
    table = comparison.table
    assert comparison.outcome == "clean"
    for topic, measure, values in [
        ("Requests", "in all", ["2", "4"]),
        ("Requests", "that shared slots with another", ["0", "2"]),
        ("Hazards", "cross-tenant-hit", ["0", "1"]),
        ("Pool kv", "hit ratio", ["0.0%", "25.0%"]),
        ("Pool kv", "slots reused", ["4", "4"]),
        ("Pool kv", "release to reuse, median", ["3.00 s", "750.0 ms"]),
        ("Latency", "requests timed", ["2", "3"]),
        ("Latency", "to the first token, p50", ["3.00 s", "750.0 ms"]),
        ("Latency", "to the end, p99", ["5.00 s", "1.25 s"]),
        ("Latency", "for each further token, p50", ["-", "-"]),
    ]:
        assert table.loc[topic, measure].tolist() == values


def test_pools_pair_by_name_and_only_the_first_eight_are_shown(compared):
    comparison = compared([*reproducer(False), *(pool(f"p{index}") for index in range(10))], traffic([4]))
    assert comparison.table.loc["Pool kv", "slots"].tolist() == ["64", "4,096"]
    assert comparison.table.loc["Pool prefill", "slots"].tolist() == ["-", "300"]
    assert "And 4 more pools" in str(comparison)
    assert ("Pool prefill" in str(comparison), "Pool p7" in str(comparison)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text_in_a_terminal_and_a_notebook(compared, name):
    def shown(name):
        return compared(reproducer(False), named(name, name + "2", name, name))

    odd = shown(name)
    escaped = name.replace("\x1b", r"\x1b").replace("\x07", r"\x07")
    page = Page(odd._repr_html_())
    assert page.tags == Page(shown("plain")._repr_html_()).tags
    for text in (str(odd), page.text):
        assert f"Pool kv / {escaped}" in text
        assert "\x1b" not in text


@pytest.mark.slow
def test_a_capture_is_not_compared_with_itself_but_may_be_with_its_copy(tmp_path):
    incident = CAPTURES / "incident-0.5.19"
    with pytest.raises(BadInput, match="on both sides"):
        compare(incident, kvforensics.open(incident / "decode"))
    assert compare(incident, shutil.copytree(incident, tmp_path / "copy")).outcome == "not fixed"
