"""Findings on a pool's panel. However many or small they are, each leaves red pixels."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from kvforensics.check.results import MISPLACED
from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.plots.style import RED, SMALL, inches, label

_SMALLEST = 0.055  # inches
_MAX_OUTLINES = 200
_CAPTION_HEIGHT = 0.48  # inches
CAPTION_WIDTH = 1.85


def entry() -> Artist:
    return Patch(facecolor="none", edgecolor=RED, hatch="xxx", linewidth=1.5, label="bad read")


def in_time(boxes: Array, axes: Axes) -> Array:
    left, right = axes.get_xlim()
    kept: Array = boxes[(boxes["right"] >= left) & (boxes["left"] <= right)]
    return kept


def in_view(boxes: Array, axes: Axes) -> Array:
    (low, high), boxes = axes.get_ylim(), in_time(boxes, axes)
    kept: Array = boxes[(boxes["high"] > low) & (boxes["low"] < high)]
    return kept


def visible(boxes: Array, axes: Axes) -> Array:
    """The boxes in view, cut to it and no smaller than can be seen."""
    boxes = in_view(boxes, axes)
    sides = [("left", "right", axes.get_xlim(), axes.bbox.width), ("low", "high", axes.get_ylim(), axes.bbox.height)]
    for first, last, (start, stop), pixels in sides:
        least = (stop - start) * _SMALLEST * axes.figure.dpi / pixels
        boxes[first], boxes[last] = boxes[first].clip(start, stop), boxes[last].clip(start, stop)
        short = boxes[last] - boxes[first] < least
        middles = ((boxes[first] + boxes[last])[short] / 2).clip(start + least / 2, stop - least / 2)
        boxes[first][short], boxes[last][short] = middles - least / 2, middles + least / 2
    return boxes


def cover(boxes: Array, axes: Axes, shape: tuple[int, ...]) -> Array:
    """Which pixels of an image of the view lie in any box."""
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    rows = [((boxes[side] - low) / (high - low) * shape[0]).round().astype(int) for side in ("low", "high")]
    columns = [((boxes[side] - left) / (right - left) * shape[1]).round().astype(int) for side in ("left", "right")]
    corners = np.zeros((shape[0] + 1, shape[1] + 1), np.int32)
    for row, column in np.ndindex(2, 2):
        np.add.at(corners, (rows[row], columns[column]), 1 if row == column else -1)
    covered: Array = corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1] > 0
    return covered


def outline(axes: Axes, boxes: Array, image: Array) -> list[Artist]:
    """Too many to outline are painted into the image."""
    if len(boxes) > _MAX_OUTLINES:
        image[cover(boxes, axes, image.shape)] = np.multiply(to_rgba(RED), 255).round()
        return []
    corners = [[(left, low), (right, low), (right, high), (left, high)] for _, left, right, low, high in boxes.tolist()]
    halo = PolyCollection(corners, facecolor="none", edgecolor="white", linewidth=4, zorder=4)
    outlines = PolyCollection(
        corners, facecolor="none", edgecolor=RED, linewidth=1.8, hatch="x", zorder=5, gid="findings"
    )
    return [axes.add_collection(each, autolim=False) for each in (halo, outlines)]


def beyond(axes: Axes, boxes: Array) -> list[Artist]:
    """Arrowheads on the edges, for findings of these moments in slots above or below the view."""
    (left, right), (low, high), boxes = axes.get_xlim(), axes.get_ylim(), in_time(boxes, axes)
    artists: list[Artist] = []
    for outside, edge, marker in [(boxes["low"] >= high, 1, "^"), (boxes["high"] <= low, 0, "v")]:
        if len(places := np.unique(((boxes["left"][outside] - left) / (right - left)).clip(0, 1).round(2))):
            look: dict[str, Any] = {"color": RED, "markeredgecolor": "white", "markersize": 8, "linestyle": "none"}
            artists += axes.plot(
                places, [edge] * len(places), marker=marker, transform=axes.transAxes, clip_on=False, zorder=6, **look
            )
    return artists


def _caption(finding: Record) -> str:
    if finding["kind"] == MISPLACED or finding["writer_number"] == finding["reader_number"]:
        whose = "its own KV, misplaced"
    else:
        whose = label(finding["writer"]["request"], CAPTION_WIDTH - 0.35) if finding["writer"] else "no request's KV"
    reader = label(finding["reader"]["request"], CAPTION_WIDTH)
    space = " " if inches(f"{reader} read {whose}") <= CAPTION_WIDTH else "\n"
    cause = "tainted" if finding["origin"] else finding["cause"]
    return f"{finding['id']}  {cause}\n{reader}{space}read {whose}"


def captions(axes: Axes, boxes: Array, findings: list[Record], first: Record | None) -> list[Artist]:
    """Beside the panel, as many as fit, starting with `first`."""
    room = max(1, int(axes.bbox.height / axes.figure.dpi / _CAPTION_HEIGHT))
    indices = np.unique(boxes["finding"]).tolist()
    shown = sorted(indices, key=lambda index: findings[index] is not first)[: max(1, room - (len(indices) > room))]
    (left, right), (low, high), anchors = axes.get_xlim(), axes.get_ylim(), []
    for index in shown:
        its = boxes[boxes["finding"] == index]
        box = its[(its["high"] - its["low"]).argmax()]
        anchors.append(((box["low"] + box["high"]) / 2, box["right"], index))

    artists: list[Artist] = []
    look: dict[str, Any] = {"fontsize": SMALL, "color": RED, "va": "center"}
    if more := len(indices) - len(shown):
        artists.append(axes.text(1.025, 0.03, f"and {more:,} more in view", transform=axes.transAxes, **look))
    height = 0 if more else -0.5 / room
    for place, (slot, moment, index) in enumerate(sorted(anchors)):
        height = min(max(height + 1 / room, (slot - low) / (high - low)), 1 - (len(shown) - place - 0.5) / room)
        line = {"arrowstyle": "-", "color": RED, "linewidth": 0.7, "relpos": (0, 0.5), "shrinkB": 0}
        artists.append(
            axes.annotate(
                _caption(findings[index]),
                ((moment - left) / (right - left), (slot - low) / (high - low)),
                (1.025, height),
                xycoords="axes fraction",
                arrowprops=line | {"path_effects": [withStroke(linewidth=2, foreground="white")]},
                annotation_clip=False,
                **look,
            )
        )
    return artists
