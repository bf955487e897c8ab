"""What lies at one slot at one moment, in words."""

import numpy as np

from kvforensics.analysis.loading.slot_change_log import COPIED, NOBODY
from kvforensics.analysis.slots.occupancy import EMPTY, GARBAGE, HANDED_ON, IN_USE, LEFT_OVER, NOT_KNOWN, RESERVED
from kvforensics.analysis.views import wording
from kvforensics.plots.panel import Panel
from kvforensics.plots.scene import Scene

_STATES = {
    EMPTY: "empty",
    RESERVED: "held by {holder}, nothing written",
    IN_USE: "KV of {writer}, {how} at {written}",
    LEFT_OVER: "KV of {writer}, {how} at {written}; left over",
    HANDED_ON: "KV of {writer}, {how} at {written}; handed on to {holder} at {claimed}, and not written since",
    NOT_KNOWN: "not observed",
    GARBAGE: "bytes that match no known write",
}
_MAX_FINDINGS = 2


def describe(scene: Scene, panel: Panel, moment: float, height: float) -> list[str]:
    """Lines of plain text: the place, what it holds, and any findings whose marks are there."""
    pool, slot = panel.pool, int(np.floor(height))
    if not 0 <= slot < pool.size:
        return []
    grid = scene.sample(pool, range(slot, slot + 1), np.array([moment]))
    state, writer, holder, written, claimed = (each.item() for each in grid)

    def who(request: int) -> str:
        return wording.name_and_tenant({"request": pool.part.name(request), "tenant": pool.part.tenant(request)})

    def when(at: float) -> str:
        timed = scene.clock.timed
        return wording.format_moment({"time": scene.clock.start + at}) if timed else f"event {int(at):,}"

    def at(entry: int) -> str:
        return when(float(scene.clock.moments(pool.trail.change_of(entry)))) if entry >= 0 else ""

    how = "copied here" if written >= 0 and pool.trail.ops[written] == COPIED else "written"
    holds = _STATES[state].format(
        writer=who(writer), holder=who(holder), how=how, written=at(written), claimed=at(claimed)
    )
    if state == LEFT_OVER and claimed > written and pool.trail.values[claimed] == NOBODY:
        holds += f" since {at(claimed)}"
    elif state == IN_USE and holder not in (NOBODY, writer):
        holds += f"; last claimed by {who(holder)}"
    boxes = panel.boxes
    here = (boxes["left"] <= moment) & (moment <= boxes["right"]) & (boxes["low"] <= height) & (height <= boxes["high"])
    findings = [scene.findings[index] for index in np.unique(boxes["finding"][here])]
    return [
        f"{wording.printable(pool.name)}, slot {slot:,}, {when(moment)}: {holds}",
        *(
            f"{each['id']}  {wording.finding_title(each)}: {wording.what_happened(each)}"
            for each in findings[:_MAX_FINDINGS]
        ),
        *[f"and {len(findings) - _MAX_FINDINGS:,} more findings"] * (len(findings) > _MAX_FINDINGS),
    ]
