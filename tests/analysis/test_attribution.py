"""A gateway's log and a capture may call one tenant by different names."""

import pandas as pd
import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.scenes import arrive, end, on, pool, prefill, read
from tests.support import imported

NOON = 1_800_014_407
TIMED = "request_id,tenant,start_time,end_time"
KEY_1, KEY_2 = "credential-abcd-1111111111111111", "credential-abcd-2222222222222222"


def opened(folder, captured, logged, columns="request_id,tenant"):
    """Both give tenants by request. A thief reads the request called `victim`. All of it happens at `NOON`."""
    events = [pool(slots=128, page=1)]
    for index, (name, tenant) in enumerate(captured.items()):
        start = 4 * index
        events += prefill(name, [10 + start, 11 + start, 12 + start], start, tenant)
        if name == "victim":
            events += [arrive("thief", [1, 2, 3], "thief"), read("thief", start, start + 3), end("thief")]
        events += [on("release", name, start, start + 3), end(name)]
    imported(folder, [event | {"t": NOON} for event in events])
    (folder / "log.csv").write_text("\n".join([columns, *(",".join(map(str, row)) for row in logged)]))
    return kvforensics.open(folder / "capture", tenants=folder / "log.csv")


def statuses(capture):
    table = capture.tenants.dropna(subset="tenant").query("tenant != 'thief'")
    return dict(zip(table.tenant, table.status, strict=True))


def export(folder, tenant):
    letter = folder / "letter.csv"
    status = main(
        ["tenants", f"{folder}/capture", f"--tenants={folder}/log.csv", "--export", tenant, "-o", str(letter)]
    )
    return letter.read_text() if status == 0 else None


def test_one_tenant_has_one_row_and_either_name_exports_it(tmp_path):
    logged = [("first", "Beta Corp"), ("victim", "Beta Corp"), ("elsewhere", "Gamma Ltd")]
    capture = opened(tmp_path, {"first": "beta", "victim": None}, logged)
    assert statuses(capture) == {"beta": "exposed", "Gamma Ltd": "unobserved"}
    assert capture.analysis.attribution.capture_name("Beta Corp") == "beta"
    assert "victim" in export(tmp_path, "beta")
    assert "victim" in export(tmp_path, "Beta Corp")


def test_a_log_names_a_tenants_credentials(tmp_path):
    capture = opened(
        tmp_path, {"first": KEY_1, "second": KEY_2, "victim": KEY_2}, [("first", "Acme"), ("second", "Acme")]
    )
    assert statuses(capture) == {"Acme": "exposed"}
    assert "victim" in export(tmp_path, KEY_1)


@pytest.mark.parametrize("shared", ["reseller", KEY_1])
def test_tenants_that_the_capture_cannot_tell_apart_are_not_cleared_nor_sent_each_others_rows(tmp_path, capsys, shared):
    capture = opened(tmp_path, {"first": shared, "victim": shared}, [("first", "Acme"), ("victim", "Beta")])
    assert statuses(capture) == {shared: "exposed"}
    assert export(tmp_path, "Acme") is None
    assert "has requests of the log's 'Acme' and of 'Beta'" in capsys.readouterr().err


def test_a_log_name_for_several_tenants_gives_none_of_them_a_request(tmp_path, capsys):
    logged = [(name, "Beta Corp") for name in ("first", "second", "victim")]
    capture = opened(tmp_path, {"first": "beta-eu", "second": "beta-us", "victim": None}, logged)
    assert statuses(capture) == {"beta-eu": "possibly exposed", "beta-us": "possibly exposed"}
    assert export(tmp_path, "Beta Corp") is None
    assert "is several tenants in the capture" in capsys.readouterr().err


def test_tenants_to_which_the_log_gives_one_id_are_not_unobserved(tmp_path):
    capture = opened(tmp_path, {"victim": None}, [("victim", "Acme"), ("victim", "Beta")])
    assert not {"unobserved", "ruled out"} & set(statuses(capture).values())
    assert any("'Acme', 'Beta'" in note for note in capture.analysis.attribution.notes)


def test_a_log_may_have_the_id_without_the_engines_prefix(tmp_path):
    capture = opened(tmp_path, {"embd-first": None}, [("first", "Acme")])
    assert capture.requests.tenant.tolist() == ["Acme"]


def test_a_tenant_to_whom_the_log_gives_an_exposed_request_is_not_ruled_out(tmp_path):
    captured = {"victim": "acme", "own": "cedar", "other": "dune"}
    capture = opened(tmp_path, captured, [("victim", "cedar"), ("own", "cedar"), ("other", "dune")])
    assert statuses(capture) == {"acme": "exposed", "cedar": "possibly exposed", "dune": "ruled out"}


def ran(name, tenant, hours=0.0, zone="Z"):
    start = pd.Timestamp(NOON + 3600 * hours, unit="s")
    return name, tenant, f"{start}{zone}", f"{start + pd.Timedelta(seconds=2)}{zone}"


def test_an_id_that_the_log_has_at_another_time_accuses_and_clears_nobody(tmp_path):
    logged = [(*ran("victim", "dune", -168), "g1"), (*ran("other", "acme", -168), "g2")]
    capture = opened(tmp_path, {"victim": None, "other": None}, logged, f"{TIMED},gateway_id")
    assert statuses(capture) == {"acme": "unobserved", "dune": "unobserved"}
    assert "none of its requests" not in "".join(capture.tenants.why)
    assert "only at another time, and that get no tenant from it: 2" in capture.analysis.log_notes[0]
    assert capture.explain("g1").outcomes == ["not-recorded"]


def test_of_two_rows_with_one_id_that_of_the_requests_time_counts(tmp_path):
    capture = opened(tmp_path, {"victim": None}, [ran("victim", "dune", -2), ran("victim", "acme")], TIMED)
    assert statuses(capture) == {"acme": "exposed", "dune": "unobserved"}
    proved = kvforensics.scope(tmp_path / "log.csv", kvforensics.open(tmp_path / "capture"), where="true").proved
    assert proved.writer_tenant.tolist() == ["acme"]


@pytest.mark.parametrize(
    "logged",
    [[ran("victim", "acme", 9, zone="")], [ran("victim", "acme", 0.2), ran("other", "acme", 0.2)]],
    ids=["an unknown zone", "a clock that is ahead"],
)
def test_a_wrong_clock_does_not_cost_a_request_its_tenant(tmp_path, logged):
    assert statuses(opened(tmp_path, {"victim": None, "other": None}, logged, TIMED)) == {"acme": "exposed"}


def test_a_tenant_whose_row_has_no_id_may_be_the_victim_of_that_time(tmp_path):
    logged = [ran("", "acme"), ran("", "elm", -2), ran("other", "cedar"), ran("elsewhere", "dune")]
    capture = opened(tmp_path, {"victim": None, "other": None}, logged, TIMED)
    possibly = dict.fromkeys(["acme", "cedar"], "possibly exposed")
    assert statuses(capture) == possibly | {"elm": "unobserved", "dune": "unobserved"}


@pytest.mark.parametrize("name", ["#N/A", "anonymous", "<nil>", "(not set)", "ACME", "\uff41cme"])
def test_a_placeholder_or_another_spelling_on_the_victims_row_does_not_clear_it(tmp_path, name):
    capture = opened(tmp_path, {"victim": None, "other": "acme"}, [("victim", name)])
    assert statuses(capture) == {name: "exposed", "acme": "possibly exposed"}


def test_a_log_with_none_of_the_captures_ids_says_so(tmp_path):
    capture = opened(tmp_path, {"victim": None}, [("g1", "acme")])
    assert statuses(capture) == {"acme": "possibly exposed"}
    assert "none of the capture's ids, such as 'victim'" in capture.analysis.log_notes[0]


def test_a_letter_has_the_id_that_its_tenant_saw_and_no_others(tmp_path):
    capture = opened(tmp_path, {"victim": "acme"}, [("victim", "acme", "seen-1")], "request,tenant,gateway_id")
    assert "| seen-1 (victim) |" in kvforensics.export_letters(capture, tmp_path)["acme"].read_text()
    capture = opened(tmp_path / "wrong", {"victim": "acme"}, [("thief", "acme", "seen-2")], "request,tenant,gateway_id")
    assert "seen-2" not in kvforensics.export_letters(capture, tmp_path)["thief"].read_text()
