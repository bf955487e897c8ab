"""One row for each attempt: not two for one on two pages, none for a trace's other spans, not one for two retries."""

import pandas as pd

from kvforensics.gateway.columns import find_header, normalize
from kvforensics.gateway.formats import LogTable

_NEXT_UPSTREAM = ", | : "


def without_repeats(read: LogTable, id_headers: list[str], notes: list[str]) -> pd.DataFrame:
    """Pages overlap if requests arrive during the export."""
    table = read.table
    if read.pages > 1:
        repeated = table.duplicated() & table[id_headers].notna().any(axis=1)
        if repeated.any():
            notes.append(f"rows that are on two pages, and count once: {repeated.sum():,}")
            table = table[~repeated].reset_index(drop=True)
    if read.total > len(table):
        notes.append(
            f"the log has {len(table):,} of its {read.total:,} rows, so requests and tenants are missing; "
            "put all its pages in a folder, and give that"
        )
    return table


def one_per_attempt(table: pd.DataFrame, id_headers: list[str], notes: list[str]) -> pd.DataFrame:
    """nginx puts the values of all the upstream servers that it tried in one cell."""
    if len(id_headers) != 1 or "upstream" not in normalize(header := id_headers[0]):
        return table
    if not (count := table[header].str.contains(_NEXT_UPSTREAM).sum()):
        return table
    notes.append(f"rows with several ids in {header!r}, which count as one row for each: {count:,}")
    attempts = table[header].str.split(_NEXT_UPSTREAM, regex=True).explode().astype(table[header].dtype)
    return table.loc[attempts.index].assign(**{header: attempts.array}).reset_index(drop=True)


def model_calls(table: pd.DataFrame, tenant_headers: list[str], notes: list[str]) -> pd.DataFrame:
    """Of spans, those with GenAI attributes. The tenant is often on the trace's HTTP span alone."""
    headers = list(table.columns)
    trace = find_header("trace_id", headers)
    is_call = table.filter(like="gen_ai.").notna().any(axis=1)
    if not trace or not find_header("span_id", headers) or not is_call.any() or is_call.all():
        return table
    for header in tenant_headers:
        of_trace = table[header].groupby(table[trace])
        only_tenant = of_trace.transform("first").where(of_trace.transform("nunique") == 1)
        table = table.assign(**{header: table[header].fillna(only_tenant)})
    notes.append(f"spans with no gen_ai attribute, which were skipped: {(~is_call).sum():,}")
    return table[is_call].reset_index(drop=True)
