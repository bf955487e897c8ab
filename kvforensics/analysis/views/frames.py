"""Results as the DataFrames of a Capture."""

from typing import Any

import pandas as pd

from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.findings import devices
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.results import Finding, JsonFields, Request, Summary
from kvforensics.analysis.tenants.exposure import Exposure
from kvforensics.analysis.tenants.notification import TenantStatus
from kvforensics.analysis.views import wording


def _row(result: JsonFields, **tenant_columns: str) -> dict[str, Any]:
    """Its fields, with each named party split in two: the id stays, and the tenant goes to the given column."""
    row = dict(vars(result))
    if "when" in row:
        row |= vars(row["when"])
    for party_column, tenant_column in tenant_columns.items():
        party = getattr(result, party_column)
        row[party_column] = party.request if party else None
        row[tenant_column] = party.tenant if party else None
    return row


def requests(results: list[Request]) -> pd.DataFrame:
    columns = (
        "number request tenant verdict exposed status arrived ended prompt_length length reads "
        "verified wrong unverified sequence response"
    )
    return frame(map(vars, results), columns).set_index("number")


def findings(summary: Summary) -> pd.DataFrame:
    rows = (
        _row(finding, reader="reader_tenant", writer="writer_tenant", left_by="left_by_tenant")
        | {"first_read": finding.first_read.time, "last_read": finding.last_read.time}
        for finding in summary.findings
    )
    columns = (
        "id kind cause reader reader_tenant writer writer_tenant token_count positions writer_positions pool slots "
        "steps first_read last_read left_by reader_number writer_number pools node contained"
    )
    return frame(rows, columns).set_index("id")


def outputs(summary: Summary) -> pd.DataFrame:
    rows = [*summary.guard.stopped, *summary.guard.unchecked] if summary.guard else []
    columns = "request tenant outcome reason tokens too_late time number"
    return frame(map(vars, rows), columns).astype({"number": "Int64"})


def witness(finding: Finding) -> pd.DataFrame:
    rows = (_row(event, by="tenant") | {"what": wording.witness_line(finding, event)} for event in finding.witness)
    return frame(rows, "event time step role by tenant slots what")


def hazards(summary: Summary) -> pd.DataFrame:
    rows = (
        _row(hazard, request="tenant", other="other_tenant")
        | {"meaning": HAZARDS.get(hazard.kind), "requests": [party.request for party in hazard.parties()]}
        for hazard in summary.hazards
    )
    return frame(rows, "kind pool request tenant other other_tenant slots time event meaning requests")


def coverage(summary: Summary) -> pd.DataFrame:
    rows = (
        pool.to_dict() | {"gaps": sum(gap.pool in (None, pool.pool) for gap in summary.coverage.gaps)}
        for pool in summary.coverage.pools
    )
    columns = (
        "pool engine slots page witnesses gaps fingerprints fingerprints_skipped tensors tensors_skipped node observed"
    )
    return frame(rows, columns).set_index("pool")


def gaps(summary: Summary) -> pd.DataFrame:
    return frame((gap.to_dict() for gap in summary.coverage.gaps), "why pool slots time event since until")


def gpu_samples(gpus: list[devices.GpuHistory]) -> pd.DataFrame:
    samples = sorted((sample for gpu in gpus for sample in gpu.samples), key=lambda sample: sample["time"])
    counts = ("memory_used", "memory_total", "ecc_corrected", "ecc_uncorrected", "processes", "other_processes")
    return frame(samples, devices.COLUMNS).astype({**dict.fromkeys(counts, "Int64"), "mig": "boolean"})


def exposures(results: list[Exposure]) -> pd.DataFrame:
    columns = (
        "finding tenant requests wrote private_tokens shared_tokens common_tokens "
        "reader reader_tenant first_read last_read contained"
    )
    rows = (vars(exposure) | {"requests": exposure.requests(), "wrote": exposure.wrote} for exposure in results)
    return frame(rows, columns)


def tenants(results: list[TenantStatus]) -> pd.DataFrame:
    columns = (
        "tenant status requests requests_exposed private_tokens shared_tokens common_tokens unknown_tokens "
        "read_by first_read last_read requests_reading_others requests_served_tainted why observed requests_contained "
        "requests_served_wrong"
    )
    return frame((status.to_dict() for status in results), columns)
