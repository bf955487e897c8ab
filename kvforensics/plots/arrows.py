"""Transfers, from where and when their bytes left to where and when they landed."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.patheffects import withStroke
from matplotlib.text import Text

from kvforensics.analysis.views.wording import counted
from kvforensics.events.runs import Array
from kvforensics.plots.panel import Panel
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import BACKING, INK, SMALL

MAX_ARROWS = 30
_MAX_NOTES = 4
_STUB = 0.3  # inches, for a transfer whose other end is not on show


class Arrow(NamedTuple):
    ends: Array  # its tail and its head, in fractions of the figure
    fault: str
    weight: int


def entries(whole: bool, faulty: bool, left_out: int) -> list[Artist]:
    look: dict[str, Any] = {"color": INK, "linewidth": 1, "marker": ">", "markersize": 4}
    return [
        *[Line2D([], [], label="transfer or copy", **look)] * whole,
        *[Line2D([], [], label="short or late transfer", linestyle="dashed", **look)] * faulty,
        *[Line2D([], [], label=f"{counted(left_out, 'transfer')} not drawn", linestyle="none")] * bool(left_out),
    ]


def _points(ends: Array, panels: list[Panel], scene: Scene) -> tuple[Array, Array]:
    """Each end in fractions of the figure, at the panel's edge if out of view, and whether it is in view."""
    points, timely = np.full((len(ends), 2), np.nan), np.zeros(len(ends), np.bool_)
    for panel in panels:
        here, axes = ends["pool"] == panel.pool.number, panel.axes
        (left, right), (low, high), box = axes.get_xlim(), axes.get_ylim(), axes.get_position()
        x = (scene.clock.moments(ends[here]) - left) / (right - left)
        y = ((ends["low"][here].clip(low, high) + ends["high"][here].clip(low, high)) / 2 - low) / (high - low)
        points[here] = box.p0 + box.size * np.column_stack([x.clip(0, 1), y])
        timely[here] = (x >= 0) & (x <= 1) & (ends["high"][here] > low) & (ends["low"][here] < high)
    return points, timely


def _fault(transfer: Array) -> str:
    if transfer["late"]:
        return "landed after its abort"
    short = transfer["filled"] < transfer["wanted"]
    return f"filled {transfer['filled']:,} of {transfer['wanted']:,} slots" if short else ""


def choose(panels: list[Panel], scene: Scene) -> tuple[list[Arrow], int]:
    """The arrows to draw, and how many more are in view. Of many, only the faulty and those of findings are drawn."""
    figure, arrows, total = panels[0].axes.figure, list[Arrow](), 0
    stub = np.array([0, _STUB * figure.dpi / figure.bbox.height])
    in_view = {index for panel in panels for index in np.unique(panel.boxes["finding"])[:MAX_ARROWS].tolist()}
    involved = [number for index in in_view for number in scene.involved(scene.findings[index])]
    for part in dict.fromkeys(panel.pool.part for panel in panels):
        own = [panel for panel in panels if panel.pool.part is part]
        transfers = part.transfers(panel.pool.number for panel in own)
        (tails, sent), (heads, landed) = (_points(transfers[end], own, scene) for end in ("origin", "target"))
        faulty = transfers["late"] | (transfers["filled"] < transfers["wanted"])
        weights = 2 * np.isin(transfers["request"] + part.offset, involved) + faulty
        seen = np.flatnonzero(landed | sent & np.isnan(heads[:, 0]))
        total += len(seen)
        for index in seen[np.argsort(-weights[seen], kind="stable")][:MAX_ARROWS]:
            tail, head = tails[index], heads[index]
            ends = np.array([np.where(np.isnan(tail), head + stub, tail), np.where(np.isnan(head), tail - stub, head)])
            arrows.append(Arrow(ends, _fault(transfers[index]), weights[index]))
    # A sample of a crowd would suggest a pattern that is not there.
    arrows = sorted((each for each in arrows if each.weight or total <= MAX_ARROWS), key=lambda each: -each.weight)
    return arrows[:MAX_ARROWS], total - len(arrows[:MAX_ARROWS])


def draw(arrows: list[Arrow], panels: list[Panel]) -> list[Artist]:
    figure, artists, notes = panels[0].axes.figure, list[Artist](), list[Array]()
    size = np.divide(figure.bbox.size, figure.dpi)
    look: dict[str, Any] = {"color": INK, "linewidth": 1, "arrowstyle": "-|>", "mutation_scale": 9}
    look |= {"path_effects": [withStroke(linewidth=2.4, foreground="white")], "shrinkA": 0, "shrinkB": 0}
    for (tail, head), fault, _ in arrows:
        artists.append(FancyArrowPatch(tuple(tail), tuple(head), linestyle="dashed" if fault else "solid", **look))
        place = _in_a_gap(tail, head, panels)
        if fault and len(notes) < _MAX_NOTES and all((abs(place - other) * size > (1.9, 0.2)).any() for other in notes):
            notes.append(place)
            x, y = place + np.array([0.1, 0]) / size
            artists.append(Text(x, y, fault, fontsize=SMALL, color=INK, va="center", bbox=BACKING, zorder=3))
    for artist in artists:
        artist.set_transform(figure.transFigure)
        figure.add_artist(artist)
    return artists


def _in_a_gap(start: Array, stop: Array, panels: list[Panel]) -> Array:
    """Where the arrow crosses the last gap between two panels, or else its tail."""
    boxes = [panel.axes.get_position() for panel in panels]
    gaps = [(above.y0 + below.y1) / 2 for above, below in pairwise(boxes)]
    crossed = [gap for gap in gaps if min(start[1], stop[1]) < gap < max(start[1], stop[1])]
    if not crossed:
        return start
    gap = min(crossed, key=lambda each: abs(each - stop[1]))
    place: Array = start + (stop - start) * (gap - start[1]) / (stop[1] - start[1])
    return place
