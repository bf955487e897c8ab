"""A summary's records as DataFrames, with the same columns whether or not there are rows."""

from collections.abc import Iterable

import pandas as pd

from kvforensics.analysis.findings import devices
from kvforensics.analysis.views import wording
from kvforensics.events.model import Record

_TIMES = {"time", "arrived", "ended", "first_read", "last_read", "since", "until", "last_time"}
_NULLABLE_NUMBERS = {"step", "last_step", "position", "reader_number", "writer_number"}


def frame(rows: Iterable[Record], columns: str) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=columns.split())
    for column in _TIMES.intersection(table.columns):
        seconds = table[column].astype(float)
        table[column] = pd.to_datetime(seconds.where(seconds > 0), unit="s", utc=True).dt.round("us")
    return table.astype(dict.fromkeys(_NULLABLE_NUMBERS.intersection(table.columns), "Int64"))


def _flat(record: Record, *roles: str) -> Record:
    flat = dict(record)
    for role in roles:
        who = record[role] or {}
        flat[role], flat["tenant" if role in ("request", "by") else f"{role}_tenant"] = (
            who.get("request"),
            who.get("tenant"),
        )
    return flat


def requests(records: list[Record]) -> pd.DataFrame:
    columns = "number request tenant verdict exposed status arrived ended prompt_length length reads"
    return frame(records, f"{columns} verified wrong unverified sequence response").set_index("number")


def findings(summary: Record) -> pd.DataFrame:
    rows = (
        _flat(each, "reader", "writer", "left_by") | {key: each[key]["time"] for key in ("first_read", "last_read")}
        for each in summary["findings"]
    )
    columns = (
        "id kind cause reader reader_tenant writer writer_tenant token_count positions writer_positions pool slots"
    )
    return frame(
        rows, f"{columns} steps first_read last_read left_by reader_number writer_number pools node"
    ).set_index("id")


def witness(finding: Record) -> pd.DataFrame:
    rows = (_flat(line, "by") | {"what": wording.witness_line(finding, line)} for line in finding["witness"])
    return frame(rows, "event time step role by tenant slots what")


def hazards(summary: Record) -> pd.DataFrame:
    rows = (
        _flat(each, "request", "other") | {"meaning": wording.HAZARDS.get(each["kind"])} for each in summary["hazards"]
    )
    return frame(rows, "kind pool request tenant other other_tenant slots time event meaning")


def coverage(summary: Record) -> pd.DataFrame:
    gaps = summary["coverage"]["gaps"]
    rows = (
        pool | {"gaps": sum(gap["pool"] in (None, pool["pool"]) for gap in gaps)}
        for pool in summary["coverage"]["pools"]
    )
    columns = (
        "pool engine slots page witnesses gaps fingerprints fingerprints_skipped tensors tensors_skipped node observed"
    )
    return frame(rows, columns).set_index("pool")


def gaps(summary: Record) -> pd.DataFrame:
    return frame(summary["coverage"]["gaps"], "why pool slots time event since until")


def gpu_samples(found: list[devices.GpuHistory]) -> pd.DataFrame:
    samples = sorted((sample for each in found for sample in each.samples), key=lambda sample: sample["time"])
    counts = ("memory_used", "memory_total", "ecc_corrected", "ecc_uncorrected", "processes", "other_processes")
    return frame(samples, devices.COLUMNS).astype({**dict.fromkeys(counts, "Int64"), "mig": "boolean"})


def exposures(records: list[Record]) -> pd.DataFrame:
    tokens = "private_tokens shared_tokens common_tokens"
    return frame(records, f"finding tenant requests wrote {tokens} reader reader_tenant first_read last_read")


def tenants(records: list[Record]) -> pd.DataFrame:
    own = "requests_exposed private_tokens shared_tokens common_tokens unknown_tokens read_by first_read last_read"
    return frame(records, f"tenant status requests {own} requests_reading_others requests_served_tainted why observed")
