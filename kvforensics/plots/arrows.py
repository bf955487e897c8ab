"""Transfers, from where and when their bytes left to where and when they arrived."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.patheffects import withStroke
from matplotlib.text import Text

from kvforensics.events.runs import Array
from kvforensics.plots.panel import PoolPanel
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import INK, SMALL, TEXT_BACKGROUND, Style
from kvforensics.text import counted

MAX_ARROWS = 30
_MAX_NOTES = 4
_NOTE_SIZE = (1.9, 0.2)  # inches
_STUB = 0.3  # inches, for a transfer whose other end is not in a panel
_ARROW_STYLE: Style = {
    "color": INK,
    "linewidth": 1,
    "arrowstyle": "-|>",
    "mutation_scale": 9,
    "path_effects": [withStroke(linewidth=2.4, foreground="white")],
    "shrinkA": 0,
    "shrinkB": 0,
}


class Arrow(NamedTuple):
    ends: Array  # its tail and its head, in fractions of the figure
    fault: str
    priority: int


def legend_entries(any_sound: bool, any_faulty: bool, left_out: int) -> list[Artist]:
    style: Style = {"color": INK, "linewidth": 1, "marker": ">", "markersize": 4}
    entries: list[Artist] = []
    if any_sound:
        entries.append(Line2D([], [], label="transfer or copy", **style))
    if any_faulty:
        entries.append(Line2D([], [], label="short or late transfer", linestyle="dashed", **style))
    if left_out:
        entries.append(Line2D([], [], label=f"{counted(left_out, 'transfer')} not drawn", linestyle="none"))
    return entries


def _locate(ends: Array, panels: list[PoolPanel], scene: Scene) -> tuple[Array, Array]:
    """Each end in fractions of the figure, and whether it is in view. One in a pool with no panel is NaN."""
    points = np.full((len(ends), 2), np.nan)
    in_view = np.zeros(len(ends), np.bool_)
    for panel in panels:
        here = ends["pool"] == panel.pool.number
        left, right = panel.axes.get_xlim()
        low, high = panel.axes.get_ylim()
        box = panel.axes.get_position()
        x = (scene.clock.moments(ends[here]) - left) / (right - left)
        y = ((ends["low"][here].clip(low, high) + ends["high"][here].clip(low, high)) / 2 - low) / (high - low)
        points[here] = box.p0 + box.size * np.column_stack([x.clip(0, 1), y])
        in_view[here] = (x >= 0) & (x <= 1) & (ends["high"][here] > low) & (ends["low"][here] < high)
    return points, in_view


def _into_spans(targets: Array, is_late: Array, panels: list[PoolPanel], scene: Scene) -> Array:
    """A late copy landed at some time before the fingerprint that showed it. Its arrow ends amid that span."""
    moved = targets.copy()
    for panel in panels:
        spans = scene.spans(panel.pool)
        for index in np.flatnonzero(is_late & (targets["pool"] == panel.pool.number)):
            if len(own := spans[(spans["seq"] == targets["seq"][index]) & (spans["low"] <= targets["low"][index])]):
                moved[scene.clock.field][index] = scene.clock.start + (own["left"].min() + own["right"].max()) / 2
    return moved


def _fault(transfer: Array) -> str:
    if transfer["late"]:
        return "landed after its abort"
    short = transfer["filled"] < transfer["wanted"]
    return f"filled {transfer['filled']:,} of {transfer['wanted']:,} slots" if short else ""


def choose(panels: list[PoolPanel], scene: Scene) -> tuple[list[Arrow], int]:
    """The arrows to draw, and how many more are in view. Of many, only the faulty and those of findings are drawn."""
    figure = panels[0].axes.figure
    stub = np.array([0, _STUB * figure.dpi / figure.bbox.height])
    findings = {index for panel in panels for index in np.unique(panel.boxes["finding"])[:MAX_ARROWS].tolist()}
    involved = [number for index in findings for number in scene.involved(scene.findings[index])]
    arrows = []
    total = 0
    for stream in dict.fromkeys(panel.pool.stream for panel in panels):
        own_panels = [panel for panel in panels if panel.pool.stream is stream]
        transfers = stream.transfers(panel.pool.number for panel in own_panels)
        tails, tail_in_view = _locate(transfers["origin"], own_panels, scene)
        heads, head_in_view = _locate(
            _into_spans(transfers["target"], transfers["late"], own_panels, scene), own_panels, scene
        )
        faulty = transfers["late"] | (transfers["filled"] < transfers["wanted"])
        priorities = np.where(np.isin(transfers["request"] + stream.offset, involved), 2, 0) + np.where(faulty, 1, 0)
        in_view = np.flatnonzero(head_in_view | (tail_in_view & np.isnan(heads[:, 0])))
        total += len(in_view)
        for index in in_view[np.argsort(-priorities[in_view], kind="stable")][:MAX_ARROWS]:
            tail = np.where(np.isnan(tails[index]), heads[index] + stub, tails[index])
            head = np.where(np.isnan(heads[index]), tails[index] - stub, heads[index])
            arrows.append(Arrow(np.array([tail, head]), _fault(transfers[index]), priorities[index]))
    if total > MAX_ARROWS:  # a sample of the ordinary ones would suggest a pattern that is not there
        arrows = [arrow for arrow in arrows if arrow.priority]
    arrows = sorted(arrows, key=lambda arrow: -arrow.priority)[:MAX_ARROWS]
    return arrows, total - len(arrows)


def draw(arrows: list[Arrow], panels: list[PoolPanel]) -> list[Artist]:
    figure = panels[0].axes.figure
    inches = np.divide(figure.bbox.size, figure.dpi)
    artists: list[Artist] = []
    notes: list[Array] = []
    for (tail, head), fault, _ in arrows:
        linestyle = "dashed" if fault else "solid"
        artists.append(FancyArrowPatch(tuple(tail), tuple(head), linestyle=linestyle, **_ARROW_STYLE))
        point = _note_point(tail, head, panels)
        has_room = all((abs(point - other) * inches > _NOTE_SIZE).any() for other in notes)
        if fault and len(notes) < _MAX_NOTES and has_room:
            notes.append(point)
            x, y = point + np.array([0.1, 0]) / inches
            artists.append(Text(x, y, fault, fontsize=SMALL, color=INK, va="center", bbox=TEXT_BACKGROUND, zorder=3))
    for artist in artists:
        artist.set_transform(figure.transFigure)
        figure.add_artist(artist)
    return artists


def _note_point(tail: Array, head: Array, panels: list[PoolPanel]) -> Array:
    """Where the arrow crosses the last gap between two panels, or else its tail."""
    boxes = [panel.axes.get_position() for panel in panels]
    gaps = [(above.y0 + below.y1) / 2 for above, below in pairwise(boxes)]
    crossed = [gap for gap in gaps if min(tail[1], head[1]) < gap < max(tail[1], head[1])]
    if not crossed:
        return tail
    last_gap = min(crossed, key=lambda gap: abs(gap - head[1]))
    point: Array = tail + (head - tail) * (last_gap - tail[1]) / (head[1] - tail[1])
    return point
