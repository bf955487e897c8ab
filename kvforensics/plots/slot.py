"""One slot's life: whose KV it held, and what each request did with it."""

from collections import defaultdict
from numbers import Integral
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.results import Finding, Moment
from kvforensics.analysis.slots.history import slot_history
from kvforensics.errors import BadInput
from kvforensics.gateway.values import seconds
from kvforensics.plots import marks, style, texture
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Limits, Scene, ScenePool, parse_limits
from kvforensics.plots.style import DPI, HEADING, INK, RED, SMALL, WIDTH, Picture, Style
from kvforensics.text import counted

_MAX_LANES = 12
_LANE_HEIGHT = 0.34  # inches
_BAND_COLUMNS = 1100
_CLAIMS = ("alloc", "share")
# By label: the actions that a marker stands for, its shape, and its height in the lane, as several often coincide.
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
_MARKER_STYLE: Style = {"markersize": 4.5, "color": INK, "linestyle": "none", "zorder": 4}
_DRAWN = {"alloc", "release", *(what for actions, _, _ in _MARKERS.values() for what in actions)}


class _Action(NamedTuple):
    what: str
    start: float
    stop: float  # later than `start` only for repeated reads


Lanes = dict[tuple[str | None, str | None], list[_Action]]  # by a request's id and tenant


def plot_slot(
    capture: Capture, slot: int, pool: str | None = None, *, times: tuple[float, float] | None = None
) -> Picture:
    """A lane for each request. If there are many: those around the first finding, or the last, or those in `times`."""
    scene = Scene(capture)
    if not isinstance(slot, Integral):
        raise BadInput(f"a slot is a whole number, not {slot!r}")
    window = None if times is None else parse_limits("times", times)
    if not scene.pools:
        return style.notice("This capture has no pool, so there is no slot to draw.")
    scene_pool = scene.pool(pool)
    name = f"slot {slot:,} of pool {style.shorten(scene_pool.name, 3, HEADING)}"
    lanes = _lanes(scene, scene_pool, slot)
    boxes = scene.boxes[scene_pool.name]
    boxes = boxes[(boxes["low"] <= slot) & (slot < boxes["high"])]
    findings = [scene.findings[index] for index in np.unique(boxes["finding"])]
    shown = _choose_lanes(lanes, findings, window)
    if not shown:
        return style.notice(f"Nothing happened to {name} {'at those times' if window else 'in this capture'}.")
    actions = [action for lane in shown.values() for action in lane]
    if window is None:
        first = min(action.start for action in actions)
        last = max(action.stop for action in actions)
        margin = (last - first) * 0.06 or scene.clock.length * 0.02
        window = (max(first - margin, -margin / 6), last + margin)

    figure = Picture(figsize=(WIDTH, 1.5 + _LANE_HEIGHT * (len(shown) + 1.4)), layout="constrained")
    axes = figure.subplots()
    entries = _draw_content_band(axes, scene, scene_pool, slot, window, shown)
    labels = ["the slot holds"]
    for height, ((request, tenant), lane) in enumerate(shown.items(), 1):
        labels.append("the engine" if request is None else style.request_label(request, tenant, 1.5))
        _draw_lane(axes, height, lane, COLOURS[scene.palette.of(request, tenant)], window)
        own = [finding for finding in findings if (finding.reader.request, finding.reader.tenant) == (request, tenant)]
        if own:
            _draw_findings(axes, height, own, scene, window)
    axes.set_yticks([-0.2, *range(1, len(shown) + 1)], labels)
    axes.set(xlim=window, ylim=(len(shown) + 0.7, -0.7))
    style.open_frame(axes)
    style.time_axis(axes, scene.clock)
    title = f"The life of {name}"
    if len(shown) < len(lanes):
        title += f": {counted(len(findings), 'finding')}; "
        title += f"{len(shown)} of {len(lanes):,} requests shown, others with times="
    style.heading(figure, title)
    style.legend(figure, entries + _legend_entries({action.what for action in actions}, findings))
    return figure


def _legend_entries(drawn: set[str], findings: list[Finding]) -> list[Artist]:
    entries: list[Artist] = []
    if drawn.intersection(_CLAIMS):
        entries.append(Patch(facecolor="#bbbbbb", label="holds the slot"))
    for label, (actions, marker, _) in _MARKERS.items():
        if drawn.intersection(actions):
            entries.append(Line2D([], [], label=label, marker=marker, **_MARKER_STYLE))
    return [*entries, marks.legend_entry()] if findings else entries


def _lanes(scene: Scene, pool: ScenePool, slot: int) -> Lanes:
    history = slot_history(pool.stream, pool.number, slot)
    history = history[history.what.isin(_DRAWN)]
    history = history.assign(time=seconds(history.time), last_time=seconds(history.last_time))
    lanes: Lanes = defaultdict(list)
    for row in history.astype(object).where(history.notna(), None).to_dict("records"):
        start = scene.moment(pool, Moment(row["event"], row["time"]))
        stop = max(start, row["last_time"] - scene.clock.start) if scene.clock.timed and row["last_time"] else start
        lanes[row["request"], row["tenant"]].append(_Action(row["what"], start, stop))
    return lanes


def _choose_lanes(lanes: Lanes, findings: list[Finding], window: Limits | None) -> Lanes:
    """The lanes of the findings' readers and writers, and then the lanes nearest to the first of those."""
    if window:
        lanes = {key: lane for key, lane in lanes.items() if lane[0].start <= window[1] and lane[-1].stop >= window[0]}
    keys = list(lanes)
    parties = [party for finding in findings for party in (finding.reader, finding.writer) if party]
    involved = [(party.request, party.tenant) for party in parties if (party.request, party.tenant) in lanes]
    centre = keys.index(involved[0]) if involved else len(keys)
    nearest = [keys[index] for index in sorted(range(len(keys)), key=lambda index: abs(index - centre))]
    chosen = list(dict.fromkeys([*involved, *nearest]))[:_MAX_LANES]
    return {key: lane for key, lane in lanes.items() if key in chosen}


def _draw_content_band(
    axes: Axes, scene: Scene, pool: ScenePool, slot: int, window: Limits, lanes: Lanes
) -> list[Artist]:
    """Returns the legend's entries for its states, and for its colours and those of the lanes."""
    grid = scene.sample(pool, range(slot, slot + 1), np.linspace(*window, _BAND_COLUMNS))
    image, colours = texture.paint(grid, np.zeros(round(_LANE_HEIGHT * DPI * 0.8), np.intp), pool.stream, scene.palette)
    axes.imshow(image, origin="lower", aspect="auto", extent=(*window, 0.2, -0.6))
    colours |= {scene.palette.of(request, tenant) for request, tenant in lanes if request is not None}
    return [*scene.palette.legend_entries(colours), *texture.legend_entries(np.unique(grid.states).tolist())]


def _draw_lane(axes: Axes, height: int, lane: list[_Action], colour: str, window: Limits) -> None:
    axes.axhline(height, color="#eeeeee", linewidth=0.6, zorder=0)
    bars = []
    held_since = None
    for action in [*lane, _Action("release", window[1], window[1])]:
        if action.what in _CLAIMS and held_since is None:
            held_since = action.start
        elif action.what == "release" and held_since is not None:
            bars.append((held_since, max(action.start - held_since, (window[1] - window[0]) / 400)))
            held_since = None
    axes.broken_barh(bars, (height - 0.16, 0.32), facecolor=colour, gid="held")
    for label, (whats, marker, offset) in _MARKERS.items():
        spans = np.array([(action.start, action.stop) for action in lane if action.what in whats])
        if len(spans):
            axes.plot(spans.ravel(), np.full(spans.size, height + offset), gid=label, marker=marker, **_MARKER_STYLE)
            axes.hlines([height + offset] * len(spans), spans[:, 0], spans[:, 1], color=INK, linewidth=0.9, zorder=4)


def _draw_findings(axes: Axes, height: int, findings: list[Finding], scene: Scene, window: Limits) -> None:
    min_width = (window[1] - window[0]) / 70
    bars = [(first - min_width / 2, last - first + min_width) for first, last in map(scene.read_span, findings)]
    outline: Style = marks.OUTLINE | {"linewidth": 1.5}
    axes.broken_barh(bars, (height - 0.46, 0.92), gid="findings", **outline)
    text = f"{findings[0].id}  {findings[0].cause}"
    if len(findings) > 1:
        text += f"\nand {len(findings) - 1:,} more"
    axes.text(1.012, height, text, transform=axes.get_yaxis_transform(), va="center", fontsize=SMALL, color=RED)
