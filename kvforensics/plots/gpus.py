"""A strip under the timeline, with a row for each GPU: its memory, ECC errors and other processes."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kvforensics.analysis.findings.devices import GpuHistory, gibibytes, short_uuid
from kvforensics.events.runs import Array
from kvforensics.plots.scene import Scene, ScenePool
from kvforensics.plots.style import FAINT, INK, SMALL, Style, shorten
from kvforensics.text import first_few

MAX_ROWS = 8
# In inches.
_ROW_HEIGHT = 0.36
_MIN_HEIGHT = 0.6
_NOTE_WIDTH = 1.95
# In parts of a row's height. Memory, sharing and errors each have their own, so that none hides another.
_MEMORY_TOP = 0.5
_SHARED_BAND = (0.54, 0.64)
_ERROR_LINE = 0.81
# In pixels.
_MIN_WIDTH = 3  # of a short stretch, so that it stays visible
_ERROR_SPACING = 14
_AREAS: dict[str, Style] = {
    "free": {"facecolor": "#eceff2", "linewidth": 0},
    "GPU memory in use": {"facecolor": "#8794a1", "linewidth": 0},
    "GPU memory not known": {"facecolor": "white", "edgecolor": FAINT, "hatch": "....", "linewidth": 0},
    "another process on the GPU": {"facecolor": INK, "linewidth": 0},
}
_FREE, _MEMORY, _UNKNOWN, _OTHERS = _AREAS
_ERRORS: dict[str, Style] = {
    "ecc_corrected": {"label": "corrected ECC error", "marker": "o", "markersize": 4, "markerfacecolor": "white"},
    "ecc_uncorrected": {"label": "uncorrected ECC error", "marker": "X", "markersize": 7, "markeredgewidth": 0},
}


def candidates(scene: Scene) -> list[GpuHistory]:
    """The GPUs that hold a pool or, if no pool names its GPU, all. There are none if events have no times."""
    sampled = [gpu for gpu in scene.analysis.gpus if gpu.uuid and gpu.samples and scene.clock.timed]
    return [gpu for gpu in sampled if gpu.pools] or sampled


def choose(scene: Scene, pools: list[ScenePool]) -> list[GpuHistory]:
    """As many as fit, preferring those that hold these pools."""
    gpus = candidates(scene)
    names = {pool.name for pool in pools}
    chosen = sorted(gpus, key=lambda gpu: names.isdisjoint(gpu.pools))[:MAX_ROWS]
    return [gpu for gpu in gpus if gpu in chosen]


def strip_height(rows: int) -> float:
    return max(rows * _ROW_HEIGHT, _MIN_HEIGHT) if rows else 0.0


class _GpuRow:
    """One GPU's samples as arrays, with their times on the time axis."""

    def __init__(self, scene: Scene, gpu: GpuHistory) -> None:
        self.gpu = gpu
        start = scene.clock.start
        samples = [sample for sample in gpu.samples if "error" not in sample]
        self.starts = np.array([sample["time"] - start for sample in samples])
        self.stops = np.array([sample["until"] - start for sample in samples])
        self.used = np.array([sample.get("memory_used", np.nan) for sample in samples], float)
        self.shared = np.array([bool(sample.get("other_processes")) for sample in samples], bool)
        self.unsampled = np.array([(hole.since, hole.until) for hole in gpu.unsampled()]).reshape(-1, 2) - start
        # A MIG instance has no ECC counts of its own.
        parent = next(
            (other for other in scene.analysis.gpus if other.uuid and other.uuid == gpu.latest("parent")), gpu
        )
        self.errors = {key: np.array([when - start for when, _ in parent.increases(key)]) for key in _ERRORS}

    def note(self, left: float, right: float) -> str:
        used = self.used[(self.starts <= right) & (self.stops >= left)]
        total = self.gpu.latest("memory_total")
        memory = "memory not known" if len(used) else "no sample in view"
        if total and np.isfinite(used).any():
            memory = f"at most {gibibytes(np.nanmax(used))} of {gibibytes(total)} GiB"
        if self.gpu.latest("mig"):
            memory = f"MIG; {memory}"
        title = f"pool {first_few(self.gpu.pools, 1)}" if self.gpu.pools else self.gpu.latest("name")
        return f"{shorten(title or 'no recorded pool', _NOTE_WIDTH)}\n{memory}"


class GpuStrip:
    def __init__(self, axes: Axes, scene: Scene, gpus: list[GpuHistory]) -> None:
        self.axes = axes
        self.shown_entries: list[Artist] = []  # the legend's entries for what is in view
        # Keyed by the y coordinate of the row's bottom edge.
        self.rows = {len(gpus) - 1 - index: _GpuRow(scene, gpu) for index, gpu in enumerate(gpus)}
        self._end = max(stream.results.last_time for stream in scene.analysis.streams) - scene.clock.start
        self._artists: list[Artist] = []
        axes.set_autoscale_on(False)
        axes.set_facecolor("white")
        axes.set_yticks([floor + 0.5 for floor in self.rows], [shorten(short_uuid(gpu.uuid), 1.0) for gpu in gpus])
        axes.tick_params(labelsize=SMALL)
        axes.tick_params(axis="y", length=0)
        for floor in self.rows:
            axes.axhline(floor, color=FAINT, linewidth=0.5)

    def refresh(self) -> None:
        for artist in self._artists:
            artist.remove()
        self._artists = []
        left, right = self.axes.get_xlim()
        edges = np.linspace(left, right, max(round(self.axes.bbox.width), 8) + 1)
        note_style: Style = {"transform": self.axes.get_yaxis_transform(), "va": "center", "size": SMALL, "color": INK}
        for floor, row in self.rows.items():
            self._draw_areas(row, floor, edges)
            self._draw_errors(row, floor, edges)
            self._artists.append(self.axes.text(1.01, floor + 0.5, row.note(left, right), **note_style))
        drawn = {artist.get_gid() for artist in self._artists}
        self.shown_entries = [entry for entry in legend_entries() if entry.get_label() in drawn]

    def _draw_areas(self, row: _GpuRow, floor: int, edges: Array) -> None:
        known = np.zeros(len(edges) - 1, bool)
        total = row.gpu.latest("memory_total")
        if total and len(row.starts):
            used = row.used[(np.searchsorted(row.starts, edges[1:], side="right") - 1).clip(0)]
            known = _pixels_within(edges, row.starts, row.stops) & np.isfinite(used)
            self._fill(_FREE, edges, known, floor, floor + _MEMORY_TOP)
            self._fill(_MEMORY, edges, known, floor, floor + _MEMORY_TOP * used / total)
        unsampled = _pixels_within(edges, row.unsampled[:, 0], row.unsampled[:, 1], _MIN_WIDTH)
        self._fill(_UNKNOWN, edges, unsampled | (~known & (edges[1:] <= self._end)), floor, floor + _MEMORY_TOP)
        shared = _pixels_within(edges, row.starts[row.shared], row.stops[row.shared], _MIN_WIDTH)
        self._fill(_OTHERS, edges, shared, floor + _SHARED_BAND[0], floor + _SHARED_BAND[1])

    def _draw_errors(self, row: _GpuRow, floor: int, edges: Array) -> None:
        spacing = (edges[1] - edges[0]) * _ERROR_SPACING
        taken = np.empty(0)
        for key, style in reversed(_ERRORS.items()):  # an uncorrected error wins the place
            moments = _spaced(row.errors[key], edges[0], edges[-1], spacing)
            moments = moments[(abs(moments[:, None] - taken) >= spacing).all(axis=1)]
            if len(moments):
                heights = np.full(len(moments), floor + _ERROR_LINE)
                self._artists += self.axes.plot(moments, heights, linestyle="", color=INK, gid=style["label"], **style)
                taken = moments

    def _fill(self, name: str, edges: Array, where: Array, low: float, high: float | Array) -> None:
        if where.any():
            tops = np.broadcast_to(high, where.shape).repeat(2)
            corners = np.column_stack([edges[:-1], edges[1:]]).ravel()
            self._artists.append(
                self.axes.fill_between(corners, low, tops, where=where.repeat(2).tolist(), gid=name, **_AREAS[name])
            )


def _pixels_within(edges: Array, starts: Array, stops: Array, min_width: int = 1) -> Array:
    """Which pixels any of these stretches of time lies in."""
    pixels = len(edges) - 1
    in_view = (stops >= edges[0]) & (starts <= edges[-1])
    first = (np.searchsorted(edges, starts[in_view], side="right") - 1).clip(0, pixels - min_width)
    last = np.maximum(np.searchsorted(edges, stops[in_view]), first + min_width).clip(max=pixels)
    depth = np.bincount(first, minlength=pixels + 1) - np.bincount(last, minlength=pixels + 1)
    within: Array = depth.cumsum()[:-1] > 0
    return within


def _spaced(moments: Array, left: float, right: float, spacing: float) -> Array:
    """The moments in view, without any that follows the previous one by less than `spacing`."""
    kept: list[float] = []
    index = np.searchsorted(moments, left)
    while index < len(moments) and moments[index] <= right:
        kept.append(moments[index])
        index = max(index + 1, np.searchsorted(moments, moments[index] + spacing))
    return np.array(kept)


def legend_entries() -> list[Artist]:
    return [
        *(Patch(label=name, **_AREAS[name]) for name in (_MEMORY, _UNKNOWN)),
        Line2D([], [], color=INK, linewidth=2.5, label=_OTHERS),
        *(Line2D([], [], linestyle="", color=INK, **style) for style in _ERRORS.values()),
    ]
