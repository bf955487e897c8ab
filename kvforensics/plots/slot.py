"""One slot's life: whose KV it held, and what each request did with it."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.views.wording import counted
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.gateway.values import seconds
from kvforensics.plots import marks, texture
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Pool, Scene, Span, span
from kvforensics.plots.style import (
    DPI,
    HEADING,
    INK,
    RED,
    SMALL,
    WIDTH,
    Picture,
    heading,
    label,
    legend,
    notice,
    time_axis,
    who,
)

Lane = tuple[str | None, str | None]  # a request's id and tenant

_MAX_LANES = 12
_LANE_HEIGHT = 0.34  # inches
_BAND_COLUMNS = 1100
_CLAIMS = ("alloc", "share")
# Each has a height of its own in the lane, as several often fall in one step.
_MARKERS = {
    "written": (("write",), "v", -0.3),
    "copied in": (("copy", "received"), "D", -0.3),
    "sent or copied out": (("sent", "copied out"), ">", -0.3),
    "cache hit": (("share",), "s", 0),
    "read": (("read",), "o", 0.3),
    "scrubbed": (("scrub",), "x", 0),
    "changed unseen": (("changed unseen", "overlay", "nan"), "*", 0),
    "gap": (("gap",), "d", 0),
}
_DRAWN = {"alloc", "release", *(what for whats, _, _ in _MARKERS.values() for what in whats)}


def plot_slot(
    capture: Capture, slot: int, pool: str | None = None, *, times: tuple[float, float] | None = None
) -> Picture:
    """Of many requests, those around the slot's first finding or else the last. `times` chooses others."""
    scene = Scene(capture)
    if not isinstance(slot, Integral):
        raise BadInput(f"a slot is a whole number, not {slot!r}")
    window = None if times is None else span("times", times)
    if not scene.pools:
        return notice("This capture has no pool, so there is no slot to draw.")
    place = scene.pool(pool)
    name = f"slot {slot:,} of pool {label(place.name, 3, HEADING)}"
    lanes = _lanes(capture.slot_history(slot, pool), scene, place)
    boxes = scene.boxes[place.name]
    findings = [
        scene.findings[each] for each in np.unique(boxes["finding"][(boxes["low"] <= slot) & (slot < boxes["high"])])
    ]
    shown = _choose(lanes, findings, window)
    if not shown:
        return notice(f"Nothing happened to {name} {'at those times' if window else 'in this capture'}.")
    if window is None:
        moments = [row[end] for rows in shown.values() for row in rows for end in ("at", "until")]
        margin = (max(moments) - min(moments)) * 0.06 or scene.clock.length * 0.02
        window = max(min(moments) - margin, -margin / 6), max(moments) + margin

    figure = Picture(figsize=(WIDTH, 1.5 + _LANE_HEIGHT * (len(shown) + 1.4)), layout="constrained")
    axes = figure.subplots()
    keys = _band(axes, scene, place, slot, window, shown)
    for height, (lane, rows) in enumerate(shown.items(), 1):
        _draw_lane(axes, height, rows, COLOURS[scene.palette.of(*lane)], window)
        if its := [each for each in findings if _lane(each["reader"]) == lane]:
            _mark(axes, height, its, scene, window)
    names = ["the engine" if request is None else who(request, tenant, 1.5) for request, tenant in shown]
    axes.set_yticks([-0.2, *range(1, len(shown) + 1)], ["the slot holds", *names])
    axes.set(xlim=window, ylim=(len(shown) + 0.7, -0.7))
    axes.tick_params(labelsize=SMALL)
    axes.spines[["top", "right"]].set_visible(False)
    time_axis(axes, scene.clock)
    more = f": {counted(len(findings), 'finding')}; {len(shown)} of {len(lanes):,} requests shown, others with times="
    heading(figure, f"The life of {name}{more * (len(shown) < len(lanes))}")
    done = {row["what"] for rows in shown.values() for row in rows}
    keys += [Patch(facecolor="#bbbbbb", label="holds the slot")] * (not done.isdisjoint(_CLAIMS))
    keys += [
        Line2D([], [], label=text, **_look(marker)) for text, (whats, marker, _) in _MARKERS.items() if done & {*whats}
    ]
    legend(figure, keys + [marks.entry()] * bool(findings))
    return figure


def _lane(request: Record) -> Lane:
    return request["request"], request["tenant"]


def _lanes(history: pd.DataFrame, scene: Scene, pool: Pool) -> dict[Lane, list[Record]]:
    history = history[history.what.isin(_DRAWN)]
    history = history.assign(time=seconds(history.time), last_time=seconds(history.last_time))
    lanes: dict[Lane, list[Record]] = {}
    for row in history.astype(object).where(history.notna(), None).to_dict("records"):
        at = scene.moment(pool, {"time": row["time"], "event": row["event"]})
        until = max(at, row["last_time"] - scene.clock.start) if scene.clock.timed and row["last_time"] else at
        lanes.setdefault((row["request"], row["tenant"]), []).append({"what": row["what"], "at": at, "until": until})
    return lanes


def _choose(lanes: dict[Lane, list[Record]], findings: list[Record], window: Span | None) -> dict[Lane, list[Record]]:
    keys = [
        key
        for key, rows in lanes.items()
        if not window or (rows[0]["at"] <= window[1] and rows[-1]["until"] >= window[0])
    ]
    involved = [_lane(each[role]) for each in findings for role in ("reader", "writer") if each[role]]
    involved = [key for key in dict.fromkeys(involved) if key in keys]
    centre = keys.index(involved[0]) if involved else len(keys)
    nearest = [keys[index] for index in sorted(range(len(keys)), key=lambda index: abs(index - centre))]
    chosen = list(dict.fromkeys([*involved, *nearest]))[:_MAX_LANES]
    return {key: lanes[key] for key in keys if key in chosen}


def _band(axes: Axes, scene: Scene, pool: Pool, slot: int, window: Span, lanes: dict[Lane, Any]) -> list[Artist]:
    grid = scene.sample(pool, range(slot, slot + 1), np.linspace(*window, _BAND_COLUMNS))
    image, colours = texture.paint(grid, np.zeros(round(_LANE_HEIGHT * DPI * 0.8), np.intp), pool.part, scene.palette)
    axes.imshow(image, origin="lower", aspect="auto", extent=(*window, 0.2, -0.6))
    colours |= {scene.palette.of(*lane) for lane in lanes if lane[0] is not None}
    return [*scene.palette.entries(colours), *texture.entries(np.unique(grid.states).tolist())]


def _look(marker: str) -> dict[str, Any]:
    return {"marker": marker, "markersize": 4.5, "color": INK, "linestyle": "none", "zorder": 4}


def _draw_lane(axes: Axes, height: int, rows: list[Record], colour: str, window: Span) -> None:
    axes.axhline(height, color="#eeeeee", linewidth=0.6, zorder=0)
    held, since = [], None
    for row in [*rows, {"what": "release", "at": window[1]}]:
        if row["what"] in _CLAIMS and since is None:
            since = row["at"]
        elif row["what"] == "release" and since is not None:
            held.append((since, max(row["at"] - since, (window[1] - window[0]) / 400)))
            since = None
    axes.broken_barh(held, (height - 0.16, 0.32), facecolor=colour, gid="held")
    for text, (whats, marker, offset) in _MARKERS.items():
        if moments := [row[end] for row in rows if row["what"] in whats for end in ("at", "until")]:
            axes.plot(moments, [height + offset] * len(moments), gid=text, **_look(marker))
            axes.hlines(
                [height + offset] * (len(moments) // 2), moments[::2], moments[1::2], color=INK, linewidth=0.9, zorder=4
            )


def _mark(axes: Axes, height: int, findings: list[Record], scene: Scene, window: Span) -> None:
    least = (window[1] - window[0]) / 70
    bars = [(first - least / 2, last - first + least) for first, last in map(scene.reading, findings)]
    look: dict[str, Any] = {"facecolor": "none", "edgecolor": RED, "hatch": "xx", "linewidth": 1.5, "zorder": 3}
    axes.broken_barh(bars, (height - 0.46, 0.92), gid="findings", **look)
    text = f"{findings[0]['id']}  {findings[0]['cause']}" + f"\nand {len(findings) - 1:,} more" * (len(findings) > 1)
    axes.text(1.012, height, text, transform=axes.get_yaxis_transform(), va="center", fontsize=SMALL, color=RED)
