"""The pools: how they were reused, how much lingers in them, and the GPUs that they are on."""

import pandas as pd

from kvforensics.analysis.results import Finding
from kvforensics.analysis.slots.health import HealthFigures, pool_health
from kvforensics.analysis.views import display, wording
from kvforensics.notebook.findings import verdict
from kvforensics.notebook.output import Output, Table, banner, sentences
from kvforensics.plots.explore import explore
from kvforensics.plots.health import plot_health
from kvforensics.plots.kv import plot_kv
from kvforensics.plots.slot import plot_slot
from kvforensics.report.case_folder import Case
from kvforensics.text import counted, run_total


def reuse(case: Case) -> Output:
    return Output(verdict(case), sentences(wording.closing_line(case.capture.analysis.summary)), explore(case.capture))


def slot(case: Case, number: int | None = None, pool: str | None = None) -> Output:
    """By default, the first slot that was read wrongly, or else the first that was used."""
    analysis = case.capture.analysis
    drawn = [finding for finding in analysis.summary.findings if not finding.segment_gone]
    pool = pool or (drawn[0].pool if drawn else next(iter(pool_health(analysis)), None))
    if pool is None:
        return Output(sentences("The capture has no pool."))
    if number is None:
        stream, pool_number = analysis.pool(pool)
        used = stream.results.pools[pool_number]
        wrong = [finding.slots[0][0] for finding in drawn if pool in finding.pools]
        number = wrong[0] if wrong else min(used.low, used.high)
    history = case.capture.slot_history(number, pool)
    history = history[["event", "time", "what", "request", "tenant", "position", "times", "detail"]]
    history.insert(0, "finding", _wrong_reads(history, drawn, pool, number))
    words = f"{counted(len(history), 'event')} touched slot {number:,} of pool {pool}."
    return Output(
        sentences(words),
        plot_slot(case.capture, number, pool),
        Table(history.rename(columns=str.capitalize), "`case.capture.slot_history`"),
    )


def _wrong_reads(history: pd.DataFrame, findings: list[Finding], pool: str, slot: int) -> pd.Series:
    """A mark on each row of a slot's history that is a finding's read."""
    marks = pd.Series("", history.index, object)
    for finding in findings:
        if finding.pool == pool and any(start <= slot < stop for start, stop in finding.slots):
            is_read = history["what"].eq("read") & history["request"].eq(finding.reader.request)
            in_time = history["event"].between(finding.first_read.event, finding.last_read.event)
            marks[is_read & in_time] = f"WRONG ({finding.id})"
    return marks


def raw_kv(case: Case, show: bool) -> Output:
    stored = case.capture.tensors
    if stored.empty:
        return Output(sentences("The capture has no raw KV. Only --tensors findings or all stores it."))
    words = f"The capture has the raw KV of {counted(sum(map(run_total, stored['slots'])), 'slot')}."
    if not show:
        return Output(sentences(words, "It is as sensitive as the prompt, so it is drawn only once you ask for it."))
    return Output(
        sentences(words, "This picture is saved with the notebook, until you clear it."), plot_kv(case.capture)
    )


def health(case: Case) -> Output:
    pools = [pool.figures() for pool in pool_health(case.capture.analysis).values()]
    known = [pool for pool in pools if pool.peak_unscrubbed is not None]
    if not known:
        head = banner("open", display.DOUBT, "The capture does not show how much old KV lies in the pools.")
        return Output(head, plot_health(case.capture), Table(map(_health_row, pools), "`case.capture.health`"))
    worst = max(known, key=lambda pool: pool.peak_unscrubbed or 0)
    words = (
        f"Up to {counted(worst.peak_unscrubbed or 0, 'token')} of earlier requests' KV lay unscrubbed in pool "
        f"{worst.pool}. That is what a wrong read of its free slots could have exposed."
    )
    return Output(
        banner("residue", display.PLAIN, words),
        sentences(*_meaning(worst)),
        plot_health(case.capture),
        Table(map(_health_row, pools), "`case.capture.health`"),
    )


def _meaning(pool: HealthFigures) -> list[str]:
    lines = []
    if pool.reused_slots == 0:
        lines.append("No slot of it was used twice. So old KV stays there, and this capture has not tested reuse.")
    elif pool.min_seconds_to_reuse is not None and pool.max_seconds_to_reuse is not None:
        lines.append(
            f"A slot passed to its next request after {pool.min_seconds_to_reuse:,.3f} to "
            f"{pool.max_seconds_to_reuse:,.3f} s. The shorter, the sooner a late write meets another request; the "
            "longer, the older the text that a stale read finds."
        )
    if pool.hit_ratio:
        lines.append(f"{pool.hit_ratio:.0%} of prompt tokens were cache hits, which a wrong cache key would expose.")
    if pool.peak_unobserved:
        lines.append(
            f"For a time it is not known what {counted(pool.peak_unobserved, 'slot')} held, so it may be more."
        )
    return lines


def _health_row(pool: HealthFigures) -> dict[str, object]:
    def shown(value: float | None, spec: str) -> str:
        return "not known" if value is None else format(value, spec)

    return {
        "Pool": pool.pool,
        "Slots": pool.slots,
        "Fullest": shown(pool.peak_occupancy, ".0%"),
        "Cache hits": shown(pool.hit_ratio, ".0%"),
        "Slots reused": shown(pool.reused_slots, ","),
        "Median seconds to reuse": "never" if pool.reused_slots == 0 else shown(pool.median_seconds_to_reuse, ",.3f"),
        "Most unscrubbed": shown(pool.peak_unscrubbed, ","),
    }


def hazards(case: Case) -> Output:
    table = case.capture.hazards
    if table.empty:
        return Output(
            sentences("No hazard was seen, such as a release during a transfer or a prefix that tenants share.")
        )
    shown = table[["kind", "meaning", "pool", "request", "other"]].rename(columns=str.capitalize)
    words = f"{counted(len(table), 'hazard')}. A hazard is no wrong read, and does not change the verdict."
    return Output(sentences(words), Table(shown, "`case.capture.hazards`"))


def gpus(case: Case) -> Output:
    last = case.capture.devices.groupby("uuid").tail(1)
    if last.empty:
        return Output(sentences("No GPU was sampled: the engine ran on a CPU, or NVML was not there."))
    gibibytes = (last[["memory_used", "memory_total"]] / 2**30).round(1)
    shown = pd.DataFrame(
        {
            "GPU": last["uuid"],
            "Sampled (UTC)": last["time"],
            "GiB used": gibibytes["memory_used"],
            "GiB in all": gibibytes["memory_total"],
            "Other processes": last["other_processes"],
            "Corrected ECC errors": last["ecc_corrected"],
            "Uncorrected": last["ecc_uncorrected"],
        }
    )
    words = f"The last sample of {counted(len(last), 'GPU')}."
    return Output(
        sentences(words), Table(shown.astype(object).where(shown.notna(), "not told"), "`case.capture.devices`")
    )
