"""What the samples of the GPUs showed, and when there were none."""

from collections import defaultdict
from collections.abc import Iterator

from kvforensics.analysis.findings.devices import gibibytes, short_uuid
from kvforensics.analysis.views.wording import counted
from kvforensics.events.gpus import NOT_RECORDED
from kvforensics.events.model import Record
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Bullets, Heading, Line, Paragraph, Strong, Table
from kvforensics.report.phrases import left_out, listed, short

MAX_ROWS = 64
_MAX_STRETCHES = 10
_UNKNOWN = "not known"
_HEADS = ["GPU", "Pools", "MIG", "Peak memory, GiB", "Corrected ECC", "Uncorrected", "Other processes"]


def described(inquiry: ReportData, recorded: list[Record]) -> str:
    """Each model and driver, with its GPUs' whole UUIDs."""
    # Captures that are joined keep one description between them, so each file's own is read too.
    named = [each for info in recorded for each in info.get("devices", ())]
    gpus = {each.get("uuid"): each for each in [*inquiry.summary["devices"]["gpus"], *named]}
    kinds: dict[str, list[str]] = defaultdict(list)
    for uuid, gpu in gpus.items():
        if not gpu.get("parent"):
            driver = f" with driver {short(gpu['driver'])}" if gpu.get("driver") else ""
            kinds[f"{short(gpu.get('name') or 'a model that is not on record')}{driver}"].append(str(uuid))
    lines = (f"{kind}: {listed(uuids, MAX_ROWS)}" for kind, uuids in kinds.items())
    return "; ".join(lines) or "no GPU is on record"


def blocks(inquiry: ReportData) -> Iterator[Block]:
    devices = inquiry.summary["devices"]
    sampled = sorted((each for each in devices["gpus"] if each["samples"]), key=lambda each: not each["pools"])
    if sampled or devices["unsampled"]:
        yield Heading("GPUs")
    if sampled:
        yield Table(_HEADS, list(map(_row, sampled[:MAX_ROWS])), "wtwnnnt")
        yield from left_out(sampled, MAX_ROWS, "GPUs", "kvforensics analyze --json")
        yield Paragraph(
            "Memory is that of all processes. ECC errors are those counted while recording. Other processes are "
            "looked for only on a GPU with a recorded pool, and from inside a container they cannot always be told.",
            "aside",
        )
    stretches: dict[tuple[float, float, str], list[str | None]] = defaultdict(list)
    for each in devices["unsampled"]:
        stretches[each["since"], each["until"], each["why"]].append(each["uuid"])
    if lines := [_stretch(inquiry, *key, uuids) for key, uuids in sorted(stretches.items())]:
        yield Bullets(lines[:_MAX_STRETCHES])
        yield from left_out(lines, _MAX_STRETCHES, "stretches", "kvforensics analyze --json")


def _row(gpu: Record) -> list[Line]:
    used, total = gpu["peak_memory_used"], gpu["memory_total"]
    corrected, uncorrected = (gpu[f"new_ecc_{kind}"] for kind in ("corrected", "uncorrected"))
    mig = {True: "on", False: "off", None: _UNKNOWN}[gpu["mig"]]
    return [
        short(short_uuid(gpu["uuid"])),
        listed(gpu["pools"], 3) or "none",
        f"part of {short(short_uuid(gpu['parent']))}" if gpu["parent"] else mig,
        _UNKNOWN if used is None or total is None else f"{gibibytes(used)} of {gibibytes(total)}",
        _count(corrected),
        Strong(_count(uncorrected), "doubt") if uncorrected else _count(uncorrected),
        _others(gpu),
    ]


def _count(number: int | None) -> str:
    return _UNKNOWN if number is None else f"{number:,}"


def _others(gpu: Record) -> Line:
    if not (most := gpu["other_processes"]):
        return "none seen" if most == 0 else _UNKNOWN if gpu["pools"] else ""
    pids = gpu["other_pids"]
    named = f" (PID{'s' * (len(pids) > 1)} {listed(map(str, pids), 3)})" * bool(pids)
    return Strong(f"at least {most:,}", "doubt"), named


def _stretch(inquiry: ReportData, since: float, until: float, why: str, uuids: list[str | None]) -> str:
    named = [short(short_uuid(each)) for each in uuids if each]
    which = "" if not named else f" of {named[0] if len(named) == 1 else counted(len(named), 'GPU')}"
    cause = "that time is not in the capture" if why == NOT_RECORDED else f"NVML failed ({short(why)})"
    zone = " UTC" * inquiry.dated
    return f"No samples{which} for {until - since:,.1f} s from {inquiry.when(since)}{zone}: {cause}."
