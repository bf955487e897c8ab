"""Building the DataFrames that a Capture returns, with the same columns whether or not there are rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

_TIME_COLUMNS = {"time", "arrived", "ended", "first_read", "last_read", "since", "until", "last_time"}
_NULLABLE_INT_COLUMNS = {"step", "last_step", "position", "reader_number", "writer_number"}


def frame(rows: Iterable[Mapping[str, Any]], columns: str) -> pd.DataFrame:
    """`columns` are separated by spaces, and other keys are dropped. Unix seconds become UTC timestamps."""
    table = pd.DataFrame(list(rows), columns=columns.split())
    for column in _TIME_COLUMNS.intersection(table.columns):
        seconds = table[column].astype(float)
        table[column] = pd.to_datetime(seconds.where(seconds > 0), unit="s", utc=True).dt.round("us")
    return table.astype(dict.fromkeys(_NULLABLE_INT_COLUMNS.intersection(table.columns), "Int64"))
