"""Findings on a pool's panel. However many or small they are, each leaves red pixels."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from kvforensics.analysis.results import Finding
from kvforensics.check.results import MISPLACED
from kvforensics.events.runs import Array
from kvforensics.plots.style import FAINT, RED, SMALL, Style, shorten, text_inches

OUTLINE: Style = {"facecolor": "none", "edgecolor": RED, "hatch": "xx", "linewidth": 1.8, "zorder": 3}
_SPAN_STYLE: Style = {"facecolor": (1, 1, 1, 0.55), "edgecolor": FAINT, "hatch": "----", "linewidth": 0, "zorder": 2}
_MAX_OUTLINES = 200
# In inches.
_MIN_BOX = 0.055
_CAPTION_HEIGHT = 0.48
_CAPTION_WIDTH = 1.85


def legend_entry() -> Artist:
    return Patch(facecolor="none", edgecolor=RED, hatch="xxx", linewidth=1.5, label="bad read")


def _in_time(boxes: Array, axes: Axes) -> Array:
    left, right = axes.get_xlim()
    kept: Array = boxes[(boxes["right"] >= left) & (boxes["left"] <= right)]
    return kept


def visible(boxes: Array, axes: Axes) -> Array:
    """The boxes in view, clipped to it, and enlarged where they would be too small to see."""
    low, high = axes.get_ylim()
    boxes = _in_time(boxes, axes)
    boxes = boxes[(boxes["high"] > low) & (boxes["low"] < high)]
    _fit(boxes["left"], boxes["right"], axes.get_xlim(), axes.bbox.width / axes.figure.dpi)
    _fit(boxes["low"], boxes["high"], axes.get_ylim(), axes.bbox.height / axes.figure.dpi)
    return boxes


def _fit(starts: Array, stops: Array, limits: tuple[float, float], inches: float) -> None:
    """Clip the boxes along one axis, and widen those that are too thin, in place."""
    first, last = limits
    least = (last - first) * _MIN_BOX / inches
    starts.clip(first, last, out=starts)
    stops.clip(first, last, out=stops)
    thin = stops - starts < least
    middles = ((starts + stops)[thin] / 2).clip(first + least / 2, last - least / 2)
    starts[thin] = middles - least / 2
    stops[thin] = middles + least / 2


def covered_pixels(boxes: Array, axes: Axes, shape: tuple[int, ...]) -> Array:
    """Which pixels of an image of the view lie in any box."""
    left, right = axes.get_xlim()
    low, high = axes.get_ylim()
    rows = [((boxes[side] - low) / (high - low) * shape[0]).round().astype(int) for side in ("low", "high")]
    columns = [((boxes[side] - left) / (right - left) * shape[1]).round().astype(int) for side in ("left", "right")]
    corners = np.zeros((shape[0] + 1, shape[1] + 1), np.int32)
    for row, column in np.ndindex(2, 2):
        np.add.at(corners, (rows[row], columns[column]), 1 if row == column else -1)
    covered: Array = corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1] > 0
    return covered


def draw_outlines(axes: Axes, boxes: Array, image: Array) -> list[Artist]:
    """Outline each box or, if there are too many, fill them in red in `image`."""
    if len(boxes) > _MAX_OUTLINES:
        image[covered_pixels(boxes, axes, image.shape)] = np.multiply(to_rgba(RED), 255).round()
        return []
    corners = [[(left, low), (right, low), (right, high), (left, high)] for _, left, right, low, high in boxes.tolist()]
    halo = PolyCollection(corners, facecolor="none", edgecolor="white", linewidth=4, zorder=4)
    style: Style = OUTLINE | {"hatch": "x", "zorder": 5}
    outlines = PolyCollection(corners, gid="findings", **style)
    return [axes.add_collection(halo, autolim=False), axes.add_collection(outlines, autolim=False)]


def span_entry() -> Artist:
    return Patch(label="changed at some time in this span", **_SPAN_STYLE)


def draw_spans(axes: Axes, spans: Array) -> list[Artist]:
    corners = [[(left, low), (right, low), (right, high), (left, high)] for _, left, right, low, high in spans.tolist()]
    return [axes.add_collection(PolyCollection(corners, gid="spans", **_SPAN_STYLE), autolim=False)] if corners else []


def draw_edge_markers(axes: Axes, boxes: Array) -> list[Artist]:
    """Arrowheads on the edges, for findings of these moments in slots above or below the view."""
    left, right = axes.get_xlim()
    low, high = axes.get_ylim()
    boxes = _in_time(boxes, axes)
    style: Style = {"color": RED, "markeredgecolor": "white", "markersize": 8, "linestyle": "none", "zorder": 6}
    artists: list[Artist] = []
    for outside, edge, marker in [(boxes["low"] >= high, 1, "^"), (boxes["high"] <= low, 0, "v")]:
        xs = np.unique(((boxes["left"][outside] - left) / (right - left)).clip(0, 1).round(2))
        if len(xs):
            artists += axes.plot(xs, [edge] * len(xs), marker=marker, transform=axes.transAxes, clip_on=False, **style)
    return artists


def _caption(finding: Finding) -> str:
    if finding.kind == MISPLACED or finding.writer_number == finding.reader_number:
        whose = "its own KV, misplaced"
    else:
        whose = shorten(finding.writer.request, _CAPTION_WIDTH - 0.35) if finding.writer else "no request's KV"
    reader = shorten(finding.reader.request, _CAPTION_WIDTH)
    space = " " if text_inches(f"{reader} read {whose}") <= _CAPTION_WIDTH else "\n"
    cause = "tainted" if finding.origin else finding.cause
    if finding.contained:
        cause += ", contained"
    return f"{finding.id}  {cause}\n{reader}{space}read {whose}"


def draw_captions(axes: Axes, boxes: Array, findings: list[Finding], focus: Finding | None) -> list[Artist]:
    """Caption as many findings as fit beside the panel, starting with the one in focus."""
    capacity = max(1, int(axes.bbox.height / axes.figure.dpi / _CAPTION_HEIGHT))
    indices = np.unique(boxes["finding"]).tolist()
    shown = sorted(indices, key=lambda index: findings[index] is not focus)
    if len(shown) > capacity:
        shown = shown[: max(1, capacity - 1)]  # a line is needed to count the rest
    left, right = axes.get_xlim()
    low, high = axes.get_ylim()
    anchors = []  # in fractions of the panel
    for index in shown:
        own = boxes[boxes["finding"] == index]
        box = own[(own["high"] - own["low"]).argmax()]
        middle = (box["low"] + box["high"]) / 2
        anchors.append(((middle - low) / (high - low), (box["right"] - left) / (right - left), index))

    artists: list[Artist] = []
    style: Style = {"fontsize": SMALL, "color": RED, "va": "center"}
    leader: Style = {"arrowstyle": "-", "color": RED, "linewidth": 0.7, "relpos": (0, 0.5), "shrinkB": 0}
    leader["path_effects"] = [withStroke(linewidth=2, foreground="white")]
    left_out = len(indices) - len(shown)
    if left_out:
        artists.append(axes.text(1.025, 0.03, f"and {left_out:,} more in view", transform=axes.transAxes, **style))
    height = 0 if left_out else -0.5 / capacity
    for rank, (y, x, index) in enumerate(sorted(anchors)):
        # Level with its box if possible, but above the last caption, and with room left for the next ones.
        height = min(max(height + 1 / capacity, y), 1 - (len(shown) - rank - 0.5) / capacity)
        text = _caption(findings[index])
        artists.append(
            axes.annotate(
                text, (x, y), (1.025, height), "axes fraction", arrowprops=leader, annotation_clip=False, **style
            )
        )
    return artists
