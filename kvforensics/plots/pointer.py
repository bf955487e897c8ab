"""What lies at one slot at one moment, in words."""

import numpy as np

from kvforensics.analysis.loading.slot_change_log import COPIED, NOBODY
from kvforensics.analysis.results import Finding
from kvforensics.analysis.slots.occupancy import (
    EMPTY,
    GARBAGE,
    HANDED_ON,
    IN_USE,
    LEFT_OVER,
    NOT_KNOWN,
    OVERWRITTEN,
    RESERVED,
)
from kvforensics.analysis.views import wording
from kvforensics.check.described import party
from kvforensics.plots.panel import PoolPanel
from kvforensics.plots.scene import Scene
from kvforensics.text import format_time, printable

_STATES = {
    EMPTY: "empty",
    RESERVED: "held by {holder}, nothing written",
    IN_USE: "KV of {writer}, {how} at {written}",
    LEFT_OVER: "KV of {writer}, {how} at {written}; left over",
    HANDED_ON: "KV of {writer}, {how} at {written}; handed on to {holder} at {claimed}, and not written since",
    OVERWRITTEN: "held by {holder} since {claimed}, but with the KV of {writer}, {how} by {written}",
    NOT_KNOWN: "not observed",
    GARBAGE: "bytes that match no known write",
}
_MAX_FINDINGS = 2


def finding_line(finding: Finding) -> str:
    return f"{finding.id}  {wording.finding_title(finding)}: {wording.what_happened(finding)}"


def describe(scene: Scene, panel: PoolPanel, moment: float, height: float) -> list[str]:
    """Lines of plain text: the place, what it holds, and any findings whose marks are there."""
    pool = panel.pool
    slot = int(np.floor(height))
    if not 0 <= slot < pool.size:
        return []
    grid = scene.sample(pool, range(slot, slot + 1), np.array([moment]))
    state, writer, holder, content_entry, holder_entry = (layer.item() for layer in grid)

    def name(request: int) -> str:
        return wording.name_and_tenant(party(pool.stream.results, request)) if request else ""

    def moment_text(at: float) -> str:
        return format_time(scene.clock.start + at, date=False) if scene.clock.timed else f"event {int(at):,}"

    def entry_text(entry: int) -> str:
        return moment_text(float(scene.clock.moments(pool.log.change_of(entry)))) if entry >= 0 else ""

    content = _STATES[state].format(
        writer=name(writer),
        holder=name(holder),
        how="copied here" if content_entry >= 0 and pool.log.ops[content_entry] == COPIED else "written",
        written=entry_text(content_entry),
        claimed=entry_text(holder_entry),
    )
    if state == LEFT_OVER and holder_entry > content_entry and pool.log.values[holder_entry] == NOBODY:
        content += f" since {entry_text(holder_entry)}"
    elif state in (IN_USE, NOT_KNOWN, GARBAGE) and holder not in (NOBODY, writer):
        content += f"; last claimed by {name(holder)}"
    boxes = panel.boxes
    here = (boxes["left"] <= moment) & (moment <= boxes["right"]) & (boxes["low"] <= height) & (height <= boxes["high"])
    findings = [scene.findings[index] for index in np.unique(boxes["finding"][here])]
    lines = [f"{printable(pool.name)}, slot {slot:,}, {moment_text(moment)}: {content}"]
    lines += map(finding_line, findings[:_MAX_FINDINGS])
    if len(findings) > _MAX_FINDINGS:
        lines.append(f"and {len(findings) - _MAX_FINDINGS:,} more findings")
    return lines
