import gzip
import json

import pandas as pd
import pytest

from kvforensics.errors import BadInput
from kvforensics.gateway import formats
from kvforensics.gateway.reading import read_log

CSV = """gateway_id,request,tenant,time,prompt_tokens,model
007,NA,null,2026-08-27T14:02:07Z,1234,x
007,1e5,Müller & Söhne,2026-08-28T09:00:00Z,,y
"""
ROWS = [
    ["007", "NA", "null", pd.Timestamp("2026-08-27T14:02:07Z"), 1234, "x"],
    ["007", "1e5", "Müller & Söhne", pd.Timestamp("2026-08-28T09:00:00Z"), None, "y"],
]
HEADERS = CSV.splitlines()[0].split(",")
JSONL = "".join(json.dumps(dict(zip(HEADERS, row, strict=True)), default=str) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, *arguments, **options):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(tmp_path / "log", *arguments, **options)

    return read


def cells(log):
    return log.rows.astype(object).where(log.rows.notna(), None).to_numpy().tolist()


SAVED = {
    "csv": CSV,
    "semicolons": CSV.replace(",", ";"),
    "tabs in UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "spaces after commas": CSV.replace(",", ", "),
    "BOM and CRLF": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CSV.replace("\n", "\r"),
    "cp1252": CSV.encode("cp1252"),
    "titles": 'Requests, "August\nTenant,all\n\n' + CSV + ",,,\n",
    "other spellings": CSV.replace("gateway_id,request,tenant,time", "CF-Ray,Request ID,Account ID,Timestamp (UTC)"),
    "two files joined": "\n".join(CSV.splitlines()[index] for index in (0, 1, 0, 2)),
    "gzip": gzip.compress(CSV.encode()),
    "jsonl": JSONL,
    "a JSON array": json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
    "parquet": pd.DataFrame(ROWS, columns=HEADERS).to_parquet(),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, form):
    log = read(SAVED[form])
    assert (list(log.rows), cells(log)) == (HEADERS, ROWS)
    assert bool(log.notes) == (form in ("cp1252", "titles", "two files joined"))


def test_nested_fields_are_flattened_and_numeric_ids_keep_every_digit(read):
    record = {"id": 2**62 + 1, "user": {"id": 7}, "usage": {"prompt_tokens": 5}, "stream": True}
    for content in (json.dumps(record), pd.DataFrame([record]).to_parquet()):
        log = read(content)
        assert list(log.rows) == ["request", "tenant", "prompt_tokens", "stream"]
        assert cells(log) == [[str(2**62 + 1), "7", 5, "true"]]


def test_a_bare_id_is_the_one_that_the_log_does_not_name(read):
    assert read("request_id,upstream_request_id\ng,e").rows.iloc[0].to_dict() == {"gateway_id": "g", "request": "e"}
    assert read("request_id,ray_id\ne,g").rows.iloc[0].to_dict() == {"gateway_id": "g", "request": "e"}


def test_an_ambiguous_or_missing_column_stops_only_those_who_need_it(read):
    content = "id,account,org\n1,a,b\n"
    read(content).require("gateway_id", "request")
    with pytest.raises(BadInput, match="any of 'account', 'org'; choose with --column tenant=HEADER"):
        read(content).require("tenant")
    with pytest.raises(BadInput, match=r"its headers are 'id', 'account', 'org'\. Name one with --column time=HEADER"):
        read(content).require("time")
    with pytest.raises(BadInput, match="could be any of"):
        read("tenant,tenant\na,b").require("tenant")
    assert read(content, {"tenant": "ORG"}).rows.iloc[0].to_dict() == {"request": "1", "tenant": "b", "account": "a"}
    assert read("tenant,org\na,b", {"tenant": "org"}).rows.iloc[0].to_dict() == {"tenant": "b", "log.tenant": "a"}


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", {}, "it is empty"),
        ("id,tenant\n1,a,b\n", {}, "line 2 is not CSV .*3 cells under 2 headers"),
        ('id,tenant\n1,"a\n2,b\n', {}, "line 3 is not CSV"),
        ('{"id": 1}\n\n{"id": ', {}, "line 3 is not a JSON object"),
        ('# export\n{"id": 1}', {}, "line 1 is not a JSON object"),
        ('# export\n[\n {\n  "id": 1\n }\n]', {}, "line 1 is not a JSON object"),
        ('[\n {"id": 1},\n {"id" 2}\n]', {}, "line 1 is not a JSON object .* on line 3"),
        ('{"id": 1}\n7', {}, "line 2 is not a JSON object"),
        pytest.param('{"a":' * 200 + "1" + "}" * 200, {}, "nested over", id="deep"),
        (b"PK\x03\x04", {}, "a workbook"),
        (b"PAR1 nonsense PAR1", {}, "Parquet data is damaged"),
        (SAVED["gzip"][:-9], {}, "gzip data is damaged"),
        (CSV, {"tenant": "who"}, "no column 'who'.*'gateway_id'"),
        (CSV, {"who": "tenant"}, "one of gateway_id, request"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(read, content, columns, message):
    with pytest.raises(BadInput, match=message):
        read(content, columns)


def test_a_row_of_totals_is_kept_and_told(read):
    log = read(CSV + "Total,,,,1234,\n")
    assert len(log.rows) == 3
    assert "neither tenant nor time: 1, from row 3" in log.notes[0]


def test_a_stray_nul_does_not_make_a_log_utf_16(read):
    log = read("id,tenant,agent\n" + "1,a,curl\n" * 20 + "2,b,x\0y\n")
    assert (len(log.rows), log.notes) == (21, [])


def test_parquet_types(read):
    assert cells(read(pd.DataFrame({"id": [123456789012345, None]}).to_parquet())) == [["123456789012345"], [None]]
    table = pd.DataFrame({"tenant": pd.Categorical(["a", None]), "tags": [[1], None], "input_tokens": [5.0, None]})
    times = pd.DatetimeIndex([ROWS[0][3], None], name="time").as_unit("ns").tz_convert("Asia/Tokyo")
    assert cells(read(table.set_index(times).to_parquet())) == [["a", ROWS[0][3], 5, "[1]"], [None] * 4]


def test_a_short_row_is_kept_and_told(read):
    log = read("id,tenant\n1,a\n2")
    assert cells(log) == [["1", "a"], ["2", None]]
    assert "too few cells" in log.notes[0]


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS"])
@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_limits(read, monkeypatch, limit, form):
    monkeypatch.setattr(formats, limit, 1)
    with pytest.raises(BadInput, match="over the limit"):
        read(SAVED[form])


def test_a_small_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="over the limit"):
        read(gzip.compress(CSV.encode() * 100))


def test_a_date_and_a_time_in_two_columns(read):
    assert read("Date,Time\n27/08/2026,14:02:07").rows.time.tolist() == [ROWS[0][3]]
