"""One pool on a timeline. It is sampled anew for each view, a cell to a pixel."""

import math
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.text import Annotation

from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.plots import marks, texture
from kvforensics.plots.scene import Pool, Scene
from kvforensics.plots.style import BACKING, INK, NORMAL, SMALL, counting, inches, label

_MAX_PIXELS = 1600  # along either side
_MAX_NAMES = 40
_CELL = 3  # pixels; room for names is sought on a grid of these
_NAME_HEIGHT = 0.15  # inches
_NAME_LOOK: dict[str, Any] = {
    "fontsize": SMALL,
    "color": INK,
    "ha": "center",
    "va": "center",
    "bbox": BACKING,
    "zorder": 7,
}


class Panel:
    def __init__(self, axes: Axes, scene: Scene, pool: Pool) -> None:
        self.axes, self.pool, self._scene = axes, pool, scene
        self.states: set[int] = set()
        self.colours: set[int] = set()
        self.boxes = scene.boxes[pool.name][:0]  # as drawn
        self._artists: list[Artist] = []
        self._image = axes.imshow(np.zeros((1, 1, 4), np.uint8), origin="lower", aspect="auto", interpolation="nearest")
        axes.set_autoscale_on(False)
        axes.set_facecolor("white")
        axes.tick_params(labelsize=SMALL)
        counting(axes.yaxis)
        name = label(pool.name, axes.bbox.height / axes.figure.dpi - 0.35, NORMAL)
        axes.set_ylabel(f"pool {name}\nslot, of {pool.size:,}", fontsize=NORMAL)

    def refresh(self, focus: Record | None) -> None:
        axes, all_boxes = self.axes, self._scene.boxes[self.pool.name]
        for artist in self._artists:
            artist.remove()
        (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
        width, height = (min(max(round(pixels), 8), _MAX_PIXELS) for pixels in axes.bbox.size)
        first = min(max(math.floor(low), 0), self.pool.size - 1)
        stop = min(max(math.ceil(high), first + 1), self.pool.size)
        slots = range(first, stop, -(-(stop - first) // height))
        grid = self._scene.sample(self.pool, slots, left + (np.arange(width) + 0.5) / width * (right - left))
        heights = low + (np.arange(height) + 0.5) / height * (high - low)
        rows = ((heights - first) // slots.step).clip(0, len(slots) - 1).astype(np.intp)
        image, self.colours = texture.paint(grid, rows, self.pool.part, self._scene.palette)
        image[(heights < 0) | (heights >= self.pool.size)] = 255
        self.states = set(np.flatnonzero(np.bincount(grid.states.ravel())).tolist())

        self.boxes = marks.visible(all_boxes, axes)
        self._unmarked = np.where(marks.cover(self.boxes, axes, image.shape), 0, grid.writers[rows])[::_CELL, ::_CELL]
        self._artists = [
            *marks.outline(axes, self.boxes, image),
            *marks.beyond(axes, all_boxes),
            *marks.captions(axes, self.boxes, self._scene.findings, focus),
        ]
        self._image.set_data(image)
        self._image.set_extent((left, right, low, high))

    def _clear_of(self, lines: list[Array]) -> Array:
        """The writers of the cells that no mark, caption's line or given line touches."""
        writers, to_axes = self._unmarked.copy(), self.axes.figure.transFigure - self.axes.transAxes
        leaders = [np.array([each.xy, each.xyann]) for each in self._artists if isinstance(each, Annotation)]
        for start, stop in [*leaders, *map(to_axes.transform, lines)]:
            cells = np.floor(np.linspace(start, stop, 1500)[:, ::-1] * writers.shape).astype(np.intp)
            writers[tuple(cells[((cells >= 0) & (cells < writers.shape)).all(axis=1)].T)] = 0
        return writers

    def name_requests(self, arrows: list[Array]) -> None:
        """Write each request's id on its KV, at the left of the first stretch with room for it."""
        axes, artists, writers = self.axes, self._artists, self._clear_of(arrows)
        per_inch = np.divide(writers.shape, axes.bbox.size[::-1]) * axes.figure.dpi
        areas, tall = np.bincount(writers.ravel()), math.ceil(_NAME_HEIGHT * per_inch[0])
        areas[0] = 0
        for writer in np.argsort(-areas)[:_MAX_NAMES].tolist():
            if areas[writer] < tall * tall:
                break
            text = label(self.pool.part.name(writer), 1.3)
            wide = math.ceil((inches(text) + 0.12) * per_inch[1])
            sums = np.pad((writers == writer).cumsum(axis=0).cumsum(axis=1), (1, 0))
            fits = sums[tall:, wide:] - sums[:-tall, wide:] - sums[tall:, :-wide] + sums[:-tall, :-wide] == tall * wide
            if fits.any():
                column = int(fits.any(axis=0).argmax())
                rows = np.flatnonzero(fits[:, column])
                place = (column + wide / 2) / writers.shape[1], (rows[len(rows) // 2] + tall / 2) / writers.shape[0]
                artists.append(axes.text(*place, text, transform=axes.transAxes, **_NAME_LOOK))
