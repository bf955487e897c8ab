import pandas as pd
import pytest

from kvforensics.errors import BadInput
from kvforensics.gateway.values import parse_counts, parse_times

MOMENT = pd.Timestamp("2026-08-27T14:02:07Z")


def column(*cells):
    return pd.Series(cells, dtype="string[pyarrow]", name="c")


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "2026-08-27T14:02:07Z",
        "2026-08-27t14:02:07z",
        "2026-08-27 16:02:07+02:00",
        "2026-08-27 14:02:07,000 UTC",
        "2026-08-27 16:02:07 GMT+2",
        "2026-08-27 16:02:07 +0200 CEST",
        "[27/Aug/2026:07:02:07 -0700]",
        "Thu, 27 Aug 2026 14:02:07 GMT",
        "1787839327",
        "1787839327000",
        "1787839327000000000",
    ],
)
def test_times_that_name_their_zone(cell):
    notes = []
    assert (parse_times(column(cell), notes, "Asia/Tokyo").utc.tolist(), notes) == ([MOMENT], [])
    assert parse_times(column(cell), notes).zoneless.empty


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "2026-08-27 14:02:07",
        "2026/08/27 14:02:07",
        "27.08.2026 14:02:07",
        "8/27/26 2:02:07 PM",
        "Aug 27, 2026 2:02:07 PM",
        "20260827140207",
        "46261.58480324074",
    ],
)
def test_times_without_a_zone_say_what_was_assumed(cell):
    assert list(map(list, parse_times(column(cell), []))) == [[MOMENT], [0]]
    assert list(map(list, parse_times(column(cell), [], "Europe/Berlin"))) == [[MOMENT - pd.Timedelta(hours=2)], []]


def test_day_and_month_are_settled_by_the_column_or_by_the_user():
    assert parse_times(column("01/09/2026", "27/08/2026"), []).utc.dt.month.tolist() == [9, 8]
    assert parse_times(column("01/09/2026", "08/27/2026"), []).utc.dt.month.tolist() == [1, 8]
    assert parse_times(column("01/09/2026"), [], date_order="dmy").utc.dt.month.tolist() == [9]
    with pytest.raises(BadInput, match=r"row 2 .*'01/09/2026'.*--date-order"):
        parse_times(column("", "01/09/2026"), [])
    with pytest.raises(BadInput, match="no date and time"):
        parse_times(column("08/27/2026"), [], date_order="dmy")


@pytest.mark.parametrize(
    "cell", ["14:02:07", "02:07.1", "Aug 27 14:02:07", "2026-08-27 14:02:07 CST", "2026", "Aug 2026", "0202-08-27"]
)
def test_a_time_that_would_need_guessing_is_refused(cell):
    with pytest.raises(BadInput, match=r"row 2 .* no date and time"):
        parse_times(column("2026-08-27T14:02:07Z", cell), [])


def test_a_time_that_was_never_set_is_empty():
    assert parse_times(column("0", "0001-01-01T00:00:00Z", "1970-01-01 00:00:00", "-", None), []).utc.isna().all()


def test_an_hour_that_the_clocks_repeat_is_refused():
    with pytest.raises(BadInput, match="change of clocks"):
        parse_times(column("2026-10-25 02:30:00"), [], "Europe/Berlin")


def test_counts():
    spelled = ["681280", "681,280", "681.280", "681 280", "681\u202f280", "681280.0", "681.280,00", "6.8128e5"]
    assert parse_counts(column(*spelled)).tolist() == [681280] * len(spelled)
    assert parse_counts(column("12", "1.000", "-", "N/A", "-1", None)).tolist() == [12, 1000, *[pd.NA] * 4]


@pytest.mark.parametrize("cell", ["12.5", "many", "-7", "1e99", "253.000"])
def test_what_is_no_count_is_refused(cell):
    with pytest.raises(BadInput, match="row 1 of column 'c'"):
        parse_counts(column(cell))
