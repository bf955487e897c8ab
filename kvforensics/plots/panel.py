"""One pool's panel on a timeline. After each zoom it is sampled again, at the resolution of its pixels."""

import math

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.text import Annotation

from kvforensics.analysis.results import Finding
from kvforensics.events.runs import Array
from kvforensics.plots import marks, texture
from kvforensics.plots.scene import Scene, ScenePool
from kvforensics.plots.style import INK, NORMAL, SMALL, TEXT_BACKGROUND, Style, integer_ticks, shorten, text_inches

_MAX_PIXELS = 1600  # along either side
_MAX_NAMES = 40
_MAX_SPANS = 2000
_CELL = 3  # pixels; room for names is sought on a grid of these
_NAME_HEIGHT = 0.15  # inches
_NAME_STYLE: Style = {"size": SMALL, "color": INK, "ha": "center", "va": "center", "bbox": TEXT_BACKGROUND, "zorder": 7}


class PoolPanel:
    def __init__(self, axes: Axes, scene: Scene, pool: ScenePool) -> None:
        self.axes = axes
        self.pool = pool
        # What is in view.
        self.states: set[int] = set()
        self.colours: set[int] = set()
        self.boxes = scene.boxes[pool.name][:0]
        self.spans = scene.spans(pool)[:0]
        self._scene = scene
        self._artists: list[Artist] = []
        self._image = axes.imshow(np.zeros((1, 1, 4), np.uint8), origin="lower", aspect="auto", interpolation="nearest")
        axes.set_autoscale_on(False)
        axes.set_facecolor("white")
        axes.tick_params(labelsize=SMALL)
        integer_ticks(axes.yaxis)
        name = shorten(pool.name, axes.bbox.height / axes.figure.dpi - 0.35, NORMAL)
        axes.set_ylabel(f"pool {name}\nslot, of {pool.size:,}", fontsize=NORMAL)

    def refresh(self, focus: Finding | None) -> None:
        for artist in self._artists:
            artist.remove()
        left, right = self.axes.get_xlim()
        low, high = self.axes.get_ylim()
        width, height = (min(max(round(pixels), 8), _MAX_PIXELS) for pixels in self.axes.bbox.size)
        first = min(max(math.floor(low), 0), self.pool.size - 1)
        stop = min(max(math.ceil(high), first + 1), self.pool.size)
        slots = range(first, stop, math.ceil((stop - first) / height))
        pixel_moments = left + (np.arange(width) + 0.5) / width * (right - left)
        pixel_slots = low + (np.arange(height) + 0.5) / height * (high - low)
        grid = self._scene.sample(self.pool, slots, pixel_moments)
        rows = ((pixel_slots - first) // slots.step).clip(0, len(slots) - 1).astype(np.intp)
        image, self.colours = texture.paint(grid, rows, self.pool.stream, self._scene.palette)
        image[(pixel_slots < 0) | (pixel_slots >= self.pool.size)] = 255
        self.states = set(np.flatnonzero(np.bincount(grid.states.ravel())).tolist())

        all_boxes = self._scene.boxes[self.pool.name]
        self.boxes = marks.visible(all_boxes, self.axes)
        marked = marks.covered_pixels(self.boxes, self.axes, image.shape)
        self._unmarked_writers = np.where(marked, 0, grid.writers[rows])[::_CELL, ::_CELL]
        self.spans = marks.visible(self._scene.spans(self.pool), self.axes)[:_MAX_SPANS]
        self._artists = [
            *marks.draw_spans(self.axes, self.spans),
            *marks.draw_outlines(self.axes, self.boxes, image),
            *marks.draw_edge_markers(self.axes, all_boxes),
            *marks.draw_captions(self.axes, self.boxes, self._scene.findings, focus),
        ]
        self._image.set_data(image)
        self._image.set_extent((left, right, low, high))

    def _writers_clear_of(self, lines: list[Array]) -> Array:
        """Each cell's writer, or 0 where a finding, a caption's line or one of the given lines touches it."""
        writers = self._unmarked_writers.copy()
        to_axes = self.axes.figure.transFigure - self.axes.transAxes
        leaders = [np.array([artist.xy, artist.xyann]) for artist in self._artists if isinstance(artist, Annotation)]
        for start, stop in [*leaders, *map(to_axes.transform, lines)]:
            cells = np.floor(np.linspace(start, stop, 1500)[:, ::-1] * writers.shape).astype(np.intp)
            inside = ((cells >= 0) & (cells < writers.shape)).all(axis=1)
            writers[tuple(cells[inside].T)] = 0
        return writers

    def name_requests(self, arrows: list[Array]) -> None:
        """Write each request's id on its KV, at the left of the first stretch with room for it."""
        writers = self._writers_clear_of(arrows)
        rows_per_inch, columns_per_inch = np.divide(writers.shape, self.axes.bbox.size[::-1]) * self.axes.figure.dpi
        tall = math.ceil(_NAME_HEIGHT * rows_per_inch)
        areas = np.bincount(writers.ravel())
        areas[0] = 0
        for writer in np.argsort(-areas)[:_MAX_NAMES].tolist():
            if areas[writer] < tall * tall:
                break
            text = shorten(self.pool.stream.name(writer), 1.3)
            wide = math.ceil((text_inches(text) + 0.12) * columns_per_inch)
            # A summed-area table finds the rectangles that are all this writer's.
            sums = np.pad((writers == writer).cumsum(axis=0).cumsum(axis=1), (1, 0))
            fits = sums[tall:, wide:] - sums[:-tall, wide:] - sums[tall:, :-wide] + sums[:-tall, :-wide] == tall * wide
            if fits.any():
                column = int(fits.any(axis=0).argmax())
                rows = np.flatnonzero(fits[:, column])
                x = (column + wide / 2) / writers.shape[1]
                y = (rows[len(rows) // 2] + tall / 2) / writers.shape[0]
                self._artists.append(self.axes.text(x, y, text, transform=self.axes.transAxes, **_NAME_STYLE))
