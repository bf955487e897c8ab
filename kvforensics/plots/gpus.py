"""A strip under the timeline, with a row for each GPU: its memory, ECC errors and other processes."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kvforensics.analysis.findings.devices import GpuHistory, gibibytes, short_uuid
from kvforensics.analysis.views import wording
from kvforensics.events.runs import Array
from kvforensics.plots.scene import Pool, Scene
from kvforensics.plots.style import FAINT, INK, SMALL, label

MAX_ROWS = 8
_ROW, _LEAST = 0.36, 0.6  # inches
# Parts of a row's height. Memory, sharing and errors each have their own, so that none hides another.
_FULL, _SHARED, _MARKS = 0.5, (0.54, 0.64), 0.81
_NOTE_ROOM = 1.95  # inches
_THINNEST = 3  # pixels, for what must not fall between two
_MARK_PIXELS = 14
_AREAS: dict[str, dict[str, Any]] = {
    "free": {"facecolor": "#eceff2", "linewidth": 0},
    "GPU memory in use": {"facecolor": "#8794a1", "linewidth": 0},
    "GPU memory not known": {"facecolor": "white", "edgecolor": FAINT, "hatch": "....", "linewidth": 0},
    "another process on the GPU": {"facecolor": INK, "linewidth": 0},
}
_FREE, _MEMORY, _UNKNOWN, _OTHERS = _AREAS
_ERRORS: dict[str, dict[str, Any]] = {
    "ecc_corrected": {"label": "corrected ECC error", "marker": "o", "markersize": 4, "markerfacecolor": "white"},
    "ecc_uncorrected": {"label": "uncorrected ECC error", "marker": "X", "markersize": 7, "markeredgewidth": 0},
}


def candidates(scene: Scene) -> list[GpuHistory]:
    """Those that hold a pool or, if no pool names its GPU, all. A clock that counts events cannot place a sample."""
    sampled = [each for each in scene.capture._devices if each.uuid and each.samples and scene.clock.timed]
    return [each for each in sampled if each.pools] or sampled


def choose(scene: Scene, pools: list[Pool]) -> list[GpuHistory]:
    every, names = candidates(scene), {pool.name for pool in pools}
    chosen = sorted(every, key=lambda each: names.isdisjoint(each.pools))[:MAX_ROWS]
    return [each for each in every if each in chosen]


def height(rows: int) -> float:
    return max(rows * _ROW, _LEAST) if rows else 0.0


class Row:
    def __init__(self, scene: Scene, device: GpuHistory) -> None:
        self.device, start = device, scene.clock.start
        self.end = max(part.results.last_time for part in scene.capture._parts) - start
        samples = [each for each in device.samples if "error" not in each]
        self.times, self.untils = (np.array([each[key] - start for each in samples]) for key in ("time", "until"))
        self.used = np.array([each.get("memory_used", np.nan) for each in samples], float)
        self.shared = np.array([bool(each.get("other_processes")) for each in samples], bool)
        self.holes = np.array([(each["since"], each["until"]) for each in device.unsampled()]).reshape(-1, 2) - start
        # An instance has no counts of its own.
        parent = next(
            (each for each in scene.capture._devices if each.uuid and each.uuid == device.last("parent")), None
        )
        self.errors = {key: np.array([when - start for when, _ in (parent or device).rises(key)]) for key in _ERRORS}

    def note(self, left: float, right: float) -> str:
        used, total = self.used[(self.times <= right) & (self.untils >= left)], self.device.last("memory_total")
        memory = "memory not known" if len(used) else "no sample in view"
        if total and np.isfinite(used).any():
            memory = f"at most {gibibytes(np.nanmax(used))} of {gibibytes(total)} GiB"
        pools = self.device.pools
        held = f"pool {pools[0]}" + f" and {len(pools) - 1} more" * (len(pools) > 1) if pools else None
        what = held or self.device.last("name") or "no recorded pool"
        return f"{label(what, _NOTE_ROOM)}\n{'MIG; ' * bool(self.device.last('mig'))}{memory}"


class Strip:
    def __init__(self, axes: Axes, rows: list[Row]) -> None:
        self.axes, self.rows = axes, rows
        self.keys: list[Artist] = []  # for what is in view
        self._artists: list[Artist] = []
        axes.set_autoscale_on(False)
        axes.set_facecolor("white")
        axes.set_yticks(self._floors + 0.5, [label(short_uuid(row.device.uuid), 1.0) for row in rows])
        axes.tick_params(labelsize=SMALL)
        axes.tick_params(axis="y", length=0)
        for floor in self._floors:
            axes.axhline(floor, color=FAINT, linewidth=0.5)

    @property
    def _floors(self) -> Array:
        return np.arange(len(self.rows))[::-1]

    def refresh(self) -> None:
        for artist in self._artists:
            artist.remove()
        left, right = self.axes.get_xlim()
        edges = np.linspace(left, right, max(round(self.axes.bbox.width), 8) + 1)
        self._artists = []
        for row, floor in zip(self.rows, self._floors.tolist(), strict=True):
            self._draw(row, floor, edges)
            place = self.axes.get_yaxis_transform()
            self._artists.append(
                self.axes.text(
                    1.01, floor + 0.5, row.note(left, right), transform=place, va="center", size=SMALL, c=INK
                )
            )
        drawn = {artist.get_gid() for artist in self._artists}
        self.keys = [key for key in entries() if key.get_label() in drawn]

    def _draw(self, row: Row, floor: int, edges: Array) -> None:
        known = np.zeros(len(edges) - 1, bool)
        if (total := row.device.last("memory_total")) and len(row.times):
            used = row.used[(np.searchsorted(row.times, edges[1:], side="right") - 1).clip(0)]
            known = _touched(edges, row.times, row.untils) & np.isfinite(used)
            self._fill(_FREE, edges, known, floor, floor + _FULL)
            self._fill(_MEMORY, edges, known, floor, floor + _FULL * used / total)
        holes = _touched(edges, row.holes[:, 0], row.holes[:, 1], _THINNEST)
        self._fill(_UNKNOWN, edges, holes | (~known & (edges[1:] <= row.end)), floor, floor + _FULL)
        shared = _touched(edges, row.times[row.shared], row.untils[row.shared], _THINNEST)
        self._fill(_OTHERS, edges, shared, floor + _SHARED[0], floor + _SHARED[1])
        room, taken = (edges[1] - edges[0]) * _MARK_PIXELS, np.empty(0)
        for key, look in reversed(_ERRORS.items()):
            moments = _spaced(row.errors[key], edges[0], edges[-1], room)
            moments = moments[(abs(moments[:, None] - taken) >= room).all(axis=1)]
            if len(moments):
                heights, taken = np.full(len(moments), floor + _MARKS), moments
                self._artists += self.axes.plot(moments, heights, linestyle="", color=INK, gid=look["label"], **look)

    def _fill(self, name: str, edges: Array, where: Array, low: float, high: float | Array) -> None:
        if where.any():
            tops = np.broadcast_to(high, where.shape).repeat(2)
            corners = np.column_stack([edges[:-1], edges[1:]]).ravel()
            self._artists.append(
                self.axes.fill_between(corners, low, tops, where=where.repeat(2).tolist(), gid=name, **_AREAS[name])
            )


def _touched(edges: Array, starts: Array, stops: Array, thinnest: int = 1) -> Array:
    """Which pixels any of these stretches lies in."""
    pixels, seen = len(edges) - 1, (stops >= edges[0]) & (starts <= edges[-1])
    first = (np.searchsorted(edges, starts[seen], side="right") - 1).clip(0, pixels - thinnest)
    last = np.maximum(np.searchsorted(edges, stops[seen]), first + thinnest).clip(max=pixels)
    depth = np.bincount(first, minlength=pixels + 1) - np.bincount(last, minlength=pixels + 1)
    touched: Array = depth.cumsum()[:-1] > 0
    return touched


def _spaced(moments: Array, left: float, right: float, room: float) -> Array:
    """Those in view. One mark stands for all that follow it too closely."""
    kept: list[float] = []
    index = np.searchsorted(moments, left)
    while index < len(moments) and moments[index] <= right:
        kept.append(moments[index])
        index = max(index + 1, np.searchsorted(moments, moments[index] + room))
    return np.array(kept)


def entries() -> list[Artist]:
    return [
        *(Patch(label=name, **_AREAS[name]) for name in (_MEMORY, _UNKNOWN)),
        Line2D([], [], color=INK, linewidth=2.5, label=_OTHERS),
        *(Line2D([], [], linestyle="", color=INK, **look) for look in _ERRORS.values()),
    ]


def left_out(scene: Scene, shown: int) -> list[str]:
    every = len(candidates(scene))
    return [f"{shown} of {wording.counted(every, 'GPU')} shown"] * (shown < every)
