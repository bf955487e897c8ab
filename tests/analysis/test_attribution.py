"""A gateway's log and a capture may call one tenant by different names."""

import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.scenes import arrive, end, on, pool, prefill, read
from tests.support import imported

KEY_1, KEY_2 = "credential-abcd-1111111111111111", "credential-abcd-2222222222222222"


def opened(folder, captured, logged):
    """Both give tenants by request. A thief reads the request called `victim`."""
    events = [pool(slots=128, page=1)]
    for index, (name, tenant) in enumerate(captured.items()):
        start = 4 * index
        events += prefill(name, [10 + start, 11 + start, 12 + start], start, tenant)
        if name == "victim":
            events += [arrive("thief", [1, 2, 3], "thief"), read("thief", start, start + 3), end("thief")]
        events += [on("release", name, start, start + 3), end(name)]
    imported(folder, events)
    (folder / "log.csv").write_text("request_id,tenant\n" + "".join(f"{name},{tenant}\n" for name, tenant in logged))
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
