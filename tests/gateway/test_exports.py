"""With no option, each gateway's export must give the answers that a plain CSV file gives."""

import json
from collections import defaultdict

import pandas as pd
import pytest

import kvforensics
from kvforensics.errors import BadInput
from kvforensics.gateway import formats
from kvforensics.gateway.reading import read_log
from tests.gateway import exports
from tests.gateway.exports import lines, litellm, plain
from tests.support import ROOT

CAPTURE = ROOT / "captures/demo-leak"
FORMS = list(exports.exports(exports.calls(defaultdict(lambda: 2e9))))


@pytest.fixture(scope="module")
def capture():
    return kvforensics.open(CAPTURE)


@pytest.fixture(scope="module")
def calls(capture):
    return exports.calls({request.request: request.arrived for request in capture.analysis.requests})


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "log").write_text(content if isinstance(content, str) else lines(content))
        return tmp_path / "log"

    return save


def estimated(result):
    responses = result.estimated_responses
    return responses.request.fillna(responses.gateway_id).tolist()


def notes(result):
    return " | ".join(result.notes)


@pytest.mark.parametrize("form", FORMS)
def test_an_export_gives_the_same_requests_estimate_and_tenants(save, capture, calls, form):
    path = save(exports.exports(calls)[form])
    log = read_log(path).rows.sort_values("time")
    assert log.get("request", log.get("gateway_id")).tolist() == [call.id for call in calls]
    expected = [[call.tenant, call.start, call.end, call.prompt, call.output] for call in calls]
    assert log[["tenant", "time", "ended", "prompt_tokens", "output_tokens"]].to_numpy().tolist() == expected

    result = kvforensics.scope(path, capture)
    assert estimated(result) == ["dune-1", "acme-0", "beta-2", "dune-2"]
    assert dict(result.estimated_tenants[["tenant", "requests"]].to_numpy()) == {"acme": 3, "beta": 2, "dune": 1}
    tenants = kvforensics.open(CAPTURE, tenants=path).tenants
    assert tenants.query("status == 'unobserved'").tenant.tolist() == ["dune"]
    assert len(tenants) == len(capture.tenants) + 1


def test_a_folder_of_pages_is_one_log_and_a_missing_page_is_told(tmp_path, calls):
    for number, page in enumerate((calls[:4], calls[4:])):
        (tmp_path / f"page-{number}.json").write_text(lines([{"data": list(map(litellm, page)), "total": 7}]))
    whole = read_log(tmp_path)
    assert (len(whole.rows), whole.notes) == (7, [])
    assert "has 4 of its 7 rows" in read_log(tmp_path / "page-0.json").notes[0]
    (tmp_path / "page-2.json").write_text('{"data": [')
    with pytest.raises(BadInput, match=r"in 'page-2\.json', line 1 is not a JSON object"):
        read_log(tmp_path)


def test_each_team_has_one_name_of_its_own(save):
    teams = [("1", "Acme"), ("1", None), ("1", "Acme Inc"), ("2", None), ("3", "dev"), ("4", "dev"), (None, None)]
    path = save({"team_id": team, "metadata": {"user_api_key_team_alias": alias}} for team, alias in teams)
    assert read_log(path).rows.tenant.fillna("none").tolist() == ["Acme"] * 3 + ["2", "dev (3)", "dev (4)", "none"]
    assert read_log(path, {"tenant": "team_id"}).rows.tenant[0] == "1"


def test_a_clients_text_names_no_tenant(save):
    forged = json.dumps({"tenant": "forged"})
    assert "tenant" not in read_log(save([{"id": "1", "prompt": forged, "request_body": forged}])).rows
    log = read_log(save([{"id": "1", "user": "real", "metadata": forged}]))
    assert log.rows.tenant[0] == "real"
    assert "for 'metadata.tenant', give --column tenant=HEADER" in log.notes[0]


@pytest.mark.parametrize(
    ("own", "customers"),
    [("workspace", "consumer.username"), ("TenantId", "UserId"), ("team", "customer.name"), ("user", "end_user")],
)
def test_a_column_that_is_the_same_in_every_row_is_the_operators(save, own, customers):
    log = read_log(save({own: "ours", customers: name} for name in "ab"))
    assert log.rows.tenant.tolist() == ["a", "b"]
    assert f"every row has the same {own!r}, so the tenant is taken from {customers!r}" in log.notes[0]
    assert "so the log has one tenant" in read_log(save({own: "ours", "id": name} for name in "ab")).notes[0]


def test_a_column_that_is_called_tenant_is_taken_at_its_word(save):
    assert read_log(save({"tenant": "acme", "user": name} for name in "ab")).rows.tenant.tolist() == ["acme", "acme"]


def test_rows_whose_tenant_may_be_in_another_column_are_told(save):
    log = read_log(save([{"team_id": "1", "user": "ana"}, {"team_id": "", "user": "acme"}]))
    assert log.notes == ["rows with no 'team_id', and so no tenant: 1; see their 'user'"]


def test_json_in_a_string_that_was_cut_short_is_told(save):
    log = read_log(save([{"id": "1", "metadata": '{"tenant": "a"}'}, {"id": "2", "metadata": '{"tenant": "b'}]))
    assert log.notes == ["cells of column 'metadata' whose JSON is damaged or cut short, and gives no fields: 1"]


@pytest.mark.parametrize("header", ["x-request-id", "response_body.id"])
def test_the_column_that_has_the_captures_ids_is_the_engines(save, capture, calls, header):
    path = save(plain(call) | {"request_id": f"own-{call.id}", header: f"chatcmpl-{call.id}"} for call in calls)
    ids = {f"chatcmpl-{name}" for name in ("acme-1", "beta-1")}
    log = read_log(path).with_engine_ids(ids)
    assert set(log.shared_ids(ids)) == ids
    assert log.rows.gateway_id[0] == "own-dune-1"
    assert f"the engine's ids are taken from column {header!r}" in log.notes[0]


def test_scope_joins_by_the_gateways_id_where_the_other_is_not_the_engines(save, capture, calls):
    path = save(plain(call) | {"request_id": f"own-{call.id}", "x-request-id": call.id} for call in calls)
    assert estimated(kvforensics.scope(path, capture)) == ["dune-1", "acme-0", "beta-2", "dune-2"]


def test_a_request_is_explained_by_any_id_that_its_row_has(save, calls):
    path = save(litellm(call) | {"litellm_call_id": f"call-{call.id}"} for call in calls)
    capture = kvforensics.open(CAPTURE, tenants=path)
    assert capture.explain("call-beta-1").outcomes == ["read-another"]
    assert capture.explain("uuid-ateb").outcomes == ["not-recorded"]  # beta's team


def test_each_upstream_that_nginx_tried_is_an_attempt(save):
    path = save('x_request_id,upstream_request_id,tenant\ng1,"beta-1, elsewhere",beta\ng2,acme-1,acme\n')
    assert read_log(path).rows.request.tolist() == ["beta-1", "elsewhere", "acme-1"]
    assert kvforensics.open(CAPTURE, tenants=path).explain("g1").outcomes == ["read-another", "not-recorded"]


def test_nested_fields_that_fit_equally_are_named(save):
    path = save([{"id": "1", "metadata": {"tenant": "a"}, "labels": {"tenant": "b"}}])
    with pytest.raises(BadInput, match=r"any of 'metadata\.tenant', 'labels\.tenant'; choose with --column tenant="):
        kvforensics.scope(path, where="true")
    assert read_log(path, {"tenant": "labels.tenant"}).rows.tenant[0] == "b"


def test_metadata_with_many_keys_is_read(save):
    metadata = {f"key{number}": "x" for number in range(2 * formats.MAX_COLUMNS)} | {"tenant": "a"}
    for stored in (metadata, json.dumps(metadata)):
        log = read_log(save([{"id": "1", "metadata": stored}]))
        assert log.rows.tenant[0] == "a"
        assert len(log.rows.columns) < formats.MAX_COLUMNS


def test_a_duration_of_no_known_unit_is_not_guessed(save):
    path = save("tenant,start_time,duration\na,2026-12-01T10:00:00Z,90\n")
    assert "ended" not in read_log(path).rows
    assert "give --column duration_ms=HEADER" in notes(kvforensics.scope(path, where="true"))
    assert read_log(path, {"duration_s": "duration"}).rows.ended[0] == pd.Timestamp("2026-12-01T10:01:30Z")


@pytest.mark.parametrize(("header", "estimate"), [("start_time", "out of reach"), ("timestamp", "possible")])
def test_a_plain_timestamp_may_be_a_requests_end(save, header, estimate):
    """If so, the long request began before the suspect one ended."""
    rows = "long,2026-12-01T10:30:07Z,3600,5\nsuspect,2026-12-01T10:00:07Z,1,900\n"
    result = kvforensics.scope(save(f"tenant,{header},duration_s,prompt_tokens\n{rows}"), where="prompt_tokens > 100")
    assert result.estimated_tenants.set_index("tenant").estimate["long"] == estimate


COMBINED = '192.0.2.7 - {} [25/Dec/2026:10:18:49 +0100] "POST /v1/completions HTTP/1.1" 200 51 "-" "a \\x22b\\x22"'


def test_nginxs_own_formats(save):
    log = read_log(save(COMBINED.format("M\\xC3\\xBCller") + "\n2026/12/25 10:18:50 [warn] 7#7: POST / HTTP/1.1\n"))
    assert log.rows.iloc[0][["tenant", "time", "http_user_agent"]].tolist() == [
        "Müller",
        pd.Timestamp("2026-12-25T09:18:49Z"),
        'a "b"',
    ]
    ingress = COMBINED.format("-") + " 312 4.000 [default-llm-80] [] 192.0.2.8:8000 51 4.001 200 5f3a"
    log = read_log(save(ingress))
    assert log.rows.iloc[0][["request", "time"]].tolist() == ["5f3a", pd.Timestamp("2026-12-25T09:18:45Z")]
    assert read_log(save(COMBINED.format("-") + ' "-" "acme"'), {"tenant": "field_2"}).rows.tenant[0] == "acme"
    with pytest.raises(BadInput, match="line 2 is not in nginx's combined format"):
        read_log(save(ingress + "\nllm.example POST /v1/completions HTTP/1.1\n"))


def in_zone(calls, hours, time_format):
    table = pd.DataFrame(map(plain, calls))
    for name in ("start_time", "end_time"):
        table[name] = (table[name] + pd.Timedelta(hours=hours)).dt.strftime(time_format)
    return table.to_csv(index=False, sep=";")


@pytest.mark.parametrize("hours", [1, -8, 5.75])
def test_the_shared_ids_give_the_zone_of_a_spreadsheet(save, capture, calls, hours):
    path = save(in_zone(calls, hours, "%d.%m.%Y %H:%M"))
    result = kvforensics.scope(path, capture)
    assert estimated(result) == ["dune-1", "acme-0", "beta-2", "dune-2"]
    assert result.estimated_responses.time[0] == calls[0].start.floor("min")
    assert f"are {hours:+g} h from the capture's" in notes(result)
    assert "taken as UTC" not in notes(result)
    with pytest.raises(BadInput, match="with --restart, give the log's zone too"):
        kvforensics.scope(path, capture, restarts=["2026-12-25T08:00Z"])


@pytest.mark.parametrize(
    ("hours", "time_format", "zone"),
    [(1, "%FT%TZ", None), (1, "%F %T", "Asia/Tokyo"), (1.1, "%F %T", None)],
    ids=["the log names its zone", "the user names it", "no zone's offset"],
)
def test_other_times_are_kept_and_told(save, capture, calls, hours, time_format, zone):
    result = kvforensics.scope(save(in_zone(calls, hours, time_format)), capture, time_zone=zone)
    assert "beta-1" in estimated(result)
    assert "check --time-zone, and both clocks" in notes(result)


def test_only_the_times_that_name_no_zone_are_moved(tmp_path, capture, calls):
    (tmp_path / "saved.csv").write_text(in_zone(calls[1:], 1, "%F %T"))
    (tmp_path / "exported.csv").write_text(in_zone(calls[:1], 0, "%FT%TZ"))
    assert kvforensics.scope(tmp_path, capture).estimated_responses.time[:2].tolist() == [
        calls[0].start,
        calls[1].start,
    ]
    assert "name no zone, and were taken as UTC" in notes(kvforensics.scope(tmp_path, where="true"))


def renamed(calls, **names):
    return [plain(call) | {"tenant": names.get(call.tenant, call.tenant)} for call in calls]


def test_another_name_for_a_tenant_is_joined(save, capture, calls):
    path = save(renamed(calls, beta="Beta Corp"))
    result = kvforensics.scope(path, capture)
    assert set(result.estimated_tenants.tenant) == {"acme", "beta", "dune"}
    assert "'Beta Corp' is 'beta' in the capture" in notes(result)
    assert estimated(kvforensics.scope(path, capture, where="tenant == 'Beta Corp'")) == ["beta-2"]


def test_a_name_that_the_capture_also_has_is_not_joined(save, capture, calls):
    result = kvforensics.scope(save(renamed(calls, beta="cedar")), capture)
    assert set(result.estimated_tenants.tenant) == {"acme", "cedar", "dune"}


def test_scope_and_tenants_agree_that_two_of_the_logs_names_are_not_one_tenant(save, capture, calls):
    rows = renamed(calls, beta="Beta Corp")
    rows[-2]["tenant"] = "beta"
    path = save(rows)
    result = kvforensics.scope(path, capture)
    assert set(result.estimated_tenants.tenant) == {"acme", "beta", "Beta Corp", "dune"}
    assert "'Beta Corp' is" not in notes(result)
    [note] = kvforensics.open(CAPTURE, tenants=path).analysis.log_notes
    assert note.startswith("the capture's 'beta' is 'Beta Corp', 'beta' in the log; they share")
