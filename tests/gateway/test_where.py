import pandas as pd
import pytest

from kvforensics.errors import BadInput
from kvforensics.gateway.reading import read_log
from kvforensics.gateway.where import select

LOG = """account,timestamp,end_time,input_tokens,output_tokens,status,Model name,class,stream
007,2026-08-27T10:00:00Z,2026-08-27T10:00:05Z,32,1,200,a = b,x,TRUE
7,2026-08-28T10:00:00Z,2026-08-28T10:09:00Z,700000,9,error,glm,y,false
AND,,,,,499,,y,
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").write_text(LOG)
    return read_log(tmp_path / "log")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("true", "yyy"),
        ("prompt_tokens > 681_280", "ny?"),
        ("Input_Tokens + output_tokens = 33", "yn?"),
        ("not prompt_tokens % 16 == 0", "nn?"),
        ("-1 < prompt_tokens / 2 <= 16", "yn?"),
        ("prompt_tokens > 99 OR tenant == 'AND'", "nyy"),
        ("prompt_tokens > 99 and tenant != 'AND'", "nyn"),
        ("tenant in ('007')", "ynn"),
        ("tenant not in ['007', '7']", "nny"),
        ("status in (200, 204)", "y?n"),
        ("status == 'error'", "nyn"),
        ("`model name` == \"a = b\" and class == 'x'", "ynn"),
        ("stream == true", "yn?"),
        ("time >= '2026-08-28'", "ny?"),
        ("time + 3600 > '2026-08-27T12:30:00+02:00'", "yy?"),
        ("ended - time > 60", "ny?"),
    ],
)
def test_conditions_are_true_false_or_open(log, condition, expected):
    assert "".join("?" if each is pd.NA else "ny"[int(each)] for each in select(log, condition, [])) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "cannot read the condition"),
        ("prompt_tokens", "cannot read the condition"),
        ("prompt_tokens > 681,280", "cannot read the condition"),
        ("prompt_tokens > 1 # and false", "cannot read the condition"),
        ("prompt_tokens ** 99 > 1", "cannot read the condition"),
        ("prompt_tokens is 32", "cannot read the condition"),
        ("len(tenant) > 1", "cannot read the condition"),
        ("not " * 4000 + "true", "cannot read the condition"),
        ("1" * 30_000, "longer than the limit"),
        ("class == y", "no column 'y'; put text in quotes.*'Model name'"),
        ("request == 'a'", "--column request=HEADER"),
        ("tenant == 7", "put the value in quotes"),
        ("prompt_tokens > '7'", "leave out the quotes"),
        ("time > '01/09/2026'", "cannot tell what time"),
        ("time > 2026-10-27", "put the time in quotes"),
    ],
    ids=lambda each: each[:30],
)
def test_anything_else_is_refused(log, condition, message):
    with pytest.raises(BadInput, match=message):
        select(log, condition, [])


def test_code_is_not_run(log, tmp_path):
    with pytest.raises(BadInput):
        select(log, f"open({str(tmp_path / 'made')!r}, 'w') == 1", [])
    assert not (tmp_path / "made").exists()


def test_a_value_that_no_row_has_is_told(log):
    notes = []
    assert not select(log, "`Model name` == 'GLM'", notes).any()
    assert notes == ["no row has 'GLM' in column 'Model name'; check its spelling"]
