"""What the samples of the GPUs showed, and when there were none."""

from collections import defaultdict
from collections.abc import Iterator

from kvforensics.analysis.findings.devices import gibibytes, short_uuid
from kvforensics.analysis.results import GpuSummary
from kvforensics.events.gpus import NOT_RECORDED
from kvforensics.events.model import Record
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Bullets, Heading, Line, Paragraph, Strong, Table
from kvforensics.report.phrases import listed, short, truncation_note
from kvforensics.text import counted, plural

_MAX_ROWS = 64
_MAX_STRETCHES = 10
_UNKNOWN = "not known"
_HEADS = ["GPU", "Pools", "MIG", "Peak memory, GiB", "Corrected ECC", "Uncorrected", "Other processes"]


def models_and_drivers(data: ReportData, headers: list[Record]) -> str:
    """Each model and driver, with its GPUs' whole UUIDs."""
    # Joined captures keep only one list of devices, so each file's own header is read too.
    described = [gpu.to_dict() for gpu in data.summary.devices.gpus]
    described += [gpu for header in headers for gpu in header.get("devices", ())]
    uuids_by_model: dict[str, list[str]] = defaultdict(list)
    for uuid, gpu in {gpu.get("uuid"): gpu for gpu in described}.items():
        if not gpu.get("parent"):  # not a MIG instance
            model = short(gpu.get("name") or "a model that is not on record")
            driver = f" with driver {short(gpu['driver'])}" if gpu.get("driver") else ""
            uuids_by_model[model + driver].append(str(uuid))
    lines = (f"{model}: {listed(uuids, _MAX_ROWS)}" for model, uuids in uuids_by_model.items())
    return "; ".join(lines) or "no GPU is on record"


def blocks(data: ReportData) -> Iterator[Block]:
    devices = data.summary.devices
    sampled = sorted((gpu for gpu in devices.gpus if gpu.samples), key=lambda gpu: not gpu.pools)
    if sampled or devices.unsampled:
        yield Heading("GPUs")
    if sampled:
        yield Table(_HEADS, list(map(_row, sampled[:_MAX_ROWS])), "wtwnnnt")
        yield from truncation_note(len(sampled), _MAX_ROWS, "GPUs")
        yield Paragraph(
            "Memory is that of all processes. ECC errors are those counted while recording. Other processes are "
            "looked for only on a GPU with a recorded pool, and from inside a container they cannot always be told.",
            "aside",
        )
    stretches: dict[tuple[float, float, str], list[str | None]] = defaultdict(list)
    for stretch in devices.unsampled:
        stretches[stretch.since, stretch.until, stretch.why].append(stretch.uuid)
    if lines := [_unsampled_line(data, *key, uuids) for key, uuids in sorted(stretches.items())]:
        yield Bullets(lines[:_MAX_STRETCHES])
        yield from truncation_note(len(lines), _MAX_STRETCHES, "stretches")


def _row(gpu: GpuSummary) -> list[Line]:
    mig = {True: "on", False: "off", None: _UNKNOWN}[gpu.mig]
    memory = _UNKNOWN
    if gpu.peak_memory_used is not None and gpu.memory_total is not None:
        memory = f"{gibibytes(gpu.peak_memory_used)} of {gibibytes(gpu.memory_total)}"
    uncorrected = _count(gpu.new_ecc_uncorrected)
    return [
        short(short_uuid(gpu.uuid)),
        listed(gpu.pools, 3) or "none",
        f"part of {short(short_uuid(gpu.parent))}" if gpu.parent else mig,
        memory,
        _count(gpu.new_ecc_corrected),
        Strong(uncorrected, "doubt") if gpu.new_ecc_uncorrected else uncorrected,
        _other_processes(gpu),
    ]


def _count(number: int | None) -> str:
    return _UNKNOWN if number is None else f"{number:,}"


def _other_processes(gpu: GpuSummary) -> Line:
    if gpu.other_processes is None:
        return _UNKNOWN if gpu.pools else ""
    if gpu.other_processes == 0:
        return "none seen"
    pids = f" ({plural(len(gpu.other_pids), 'PID')} {listed(map(str, gpu.other_pids), 3)})" if gpu.other_pids else ""
    return Strong(f"at least {gpu.other_processes:,}", "doubt"), pids


def _unsampled_line(data: ReportData, since: float, until: float, why: str, uuids: list[str | None]) -> str:
    names = [short(short_uuid(uuid)) for uuid in uuids if uuid]
    which = ""
    if names:
        which = f" of {names[0] if len(names) == 1 else counted(len(names), 'GPU')}"
    cause = "that time is not in the capture" if why == NOT_RECORDED else f"NVML failed ({short(why)})"
    zone = " UTC" if data.has_dates else ""
    return f"No samples{which} for {until - since:,.1f} s from {data.format_time(since)}{zone}: {cause}."
