"""A strip of the whole capture: every finding, and the moments in view."""

import numpy as np
from matplotlib.axes import Axes

from kvforensics.plots.scene import Limits, Scene
from kvforensics.plots.style import FAINT, INK, RED, SMALL, integer_ticks

_RESOLUTION = 600  # findings that are closer than this part of the whole share a mark


class Overview:
    def __init__(self, axes: Axes, scene: Scene) -> None:
        self.axes = axes
        self._length = scene.clock.length
        first_reads = np.concatenate([boxes["left"] for boxes in scene.boxes.values()])
        moments = np.unique((first_reads / self._length * _RESOLUTION).round()) / _RESOLUTION * self._length
        axes.vlines(moments, 0, 1, color=RED, linewidth=1.5, zorder=3, clip_on=False, gid="all findings")
        self._window = axes.axvspan(
            0, 1, -0.15, 1.15, facecolor="white", edgecolor=INK, linewidth=1, clip_on=False, zorder=2.6
        )
        axes.set(xlim=(0, self._length), ylim=(0, 1), yticks=[], facecolor="#dddddd", navigate=False)
        axes.spines[:].set_visible(False)
        axes.tick_params(labelsize=SMALL - 1, length=2, pad=2, colors=FAINT)
        axes.set_ylabel("whole\ncapture", rotation=0, ha="right", va="center", fontsize=SMALL, color=FAINT)
        if not scene.clock.timed:
            integer_ticks(axes.xaxis)
        self._note = axes.text(1.025, 0.5, "", transform=axes.transAxes, va="center", fontsize=SMALL, color=INK)

    def refresh(self, moments: Limits, note: str) -> None:
        left, right = np.clip(moments, 0, self._length)
        width = max(right - left, self._length / 150)
        self._window.set(x=(left + right - width) / 2, width=width)
        self._note.set_text(note)
