"""The reuse timeline: slots against time, coloured by whose KV they hold."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.slots.occupancy import GARBAGE, HANDED_ON, LEFT_OVER, NOT_KNOWN, RESERVED
from kvforensics.analysis.views import wording
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.plots import arrows, framing, gpus, marks, texture
from kvforensics.plots.overview import Overview
from kvforensics.plots.panel import Panel
from kvforensics.plots.scene import Pool, Scene, span
from kvforensics.plots.style import HEADING, INK, WIDTH, Picture, legend, legend_shape, notice, time_axis

NOTHING_USED = "No slot of any pool was used in this capture, so there is no timeline."
# In inches. A layout engine would take longer than the drawing, and shift the panels at each zoom.
_LEFT, _RIGHT, _TOP, _STRIP, _GAP, _AXIS, _LEGEND_ROW = 1.15, 2.15, 0.45, 0.55, 0.3, 0.55, 0.19
_PANEL_HEIGHTS = (3.6, 2.4, 1.8, 1.55)


class Timeline(Picture):
    """Whenever its limits have changed, it draws itself anew at the detail that they allow."""

    def __init__(self, scene: Scene, pools: list[Pool], with_overview: bool, **options: Any) -> None:
        super().__init__(**options)
        self.scene, self._with_overview = scene, with_overview
        self.focus: Record | None = None
        self.arrange(pools)

    def arrange(self, pools: list[Pool]) -> None:
        self.clear()
        self._drawn: object = None
        self._arrows: list[Artist] = []
        self._gpu_rows = [gpus.Row(self.scene, device) for device in gpus.choose(self.scene, pools)]
        high, rows = _PANEL_HEIGHTS[len(pools) - 1], legend_shape(self._possible_keys(pools))[0]
        top = _TOP + _STRIP * self._with_overview
        under, strip = top + len(pools) * (high + _GAP), gpus.height(len(self._gpu_rows))
        height = under + (strip or -_GAP) + _AXIS + rows * _LEGEND_ROW + 0.05
        self.set_size_inches(WIDTH, height)

        def place(below: float, tall: float, **options: Any) -> Axes:
            box = _LEFT / WIDTH, 1 - (below + tall) / height, 1 - (_LEFT + _RIGHT) / WIDTH, tall / height
            return self.add_axes(box, **options)

        self.panels: list[Panel] = []
        for index, pool in enumerate(pools):
            axes = place(top + index * (high + _GAP), high, sharex=self.panels[0].axes if index else None)
            axes.tick_params(labelbottom=index == len(pools) - 1 and not strip)
            self.panels.append(Panel(axes, self.scene, pool))
        self.gpus = gpus.Strip(place(under, strip, sharex=self.panels[0].axes), self._gpu_rows) if strip else None
        time_axis((self.gpus or self.panels[-1]).axes, self.scene.clock)
        self.overview = Overview(place(_TOP + 0.05, 0.18), self.scene) if self._with_overview else None
        summary = self.scene.capture._summary
        title = f"{summary['verdict'].upper()}  {wording.headline(summary)}"
        self.text(_LEFT / WIDTH, 1 - 0.22 / height, title, fontsize=HEADING, color=INK, va="center")
        self._legend_top = (rows * _LEGEND_ROW + 0.1) / height

    def look_at(self, view: framing.View, focus: Record | None) -> None:
        self.focus = focus
        for panel in self.panels:
            panel.axes.set(xlim=view.moments, ylim=view.slots[panel.pool])

    def draw(self, renderer: Any) -> None:
        self.refresh()
        super().draw(renderer)

    def refresh(self) -> None:
        if self.gpus:
            # Its rows stay put when the toolbar pans or zooms there.
            self.gpus.axes.set_ylim(0, len(self._gpu_rows))
        view = [(*each.axes.viewLim.extents, *each.axes.bbox.size) for each in self.panels], self.focus
        if view == self._drawn:
            return
        self._drawn = view
        for panel in self.panels:
            panel.refresh(self.focus)
        if self.gpus:
            self.gpus.refresh()
        for artist in [*self._arrows, *self.legends]:
            artist.remove()
        chosen, left_out = arrows.choose(self.panels, self.scene)
        self._arrows, faults = arrows.draw(chosen, self.panels), [each.fault for each in chosen]
        for panel in self.panels:
            panel.name_requests([each.ends for each in chosen])
        if self.overview:
            self.overview.refresh(self.panels[0].axes.get_xlim(), self._left_out())
        keys = [
            *self.scene.palette.entries(index for panel in self.panels for index in panel.colours),
            *texture.entries({state for panel in self.panels for state in panel.states}),
            *arrows.entries(not all(faults), any(faults), left_out),
            *[marks.entry()] * bool(self.scene.findings),
            *(self.gpus.keys if self.gpus else ()),
        ]
        if keys:
            legend(self, keys, loc="upper center", bbox_to_anchor=(0.5, self._legend_top), borderaxespad=0)

    def _possible_keys(self, pools: list[Pool]) -> list[Artist]:
        """The legend gets room for all that any view may need."""
        rare = any(pool.trail.values.min(initial=0) < 0 for pool in pools)
        rare = rare or any(map(self.scene.unobserved, pools))
        transfers = max(
            len(pool.part.transfers(each.number for each in pools if each.part is pool.part)) for pool in pools
        )
        return [
            *self.scene.palette.entries(self.scene.palette.all),
            *texture.entries([LEFT_OVER, HANDED_ON, RESERVED, *[NOT_KNOWN, GARBAGE] * rare]),
            *arrows.entries(transfers > 0, transfers > 0, transfers * (transfers > arrows.MAX_ARROWS)),
            *[marks.entry()] * bool(self.scene.findings),
            *gpus.entries() * bool(self._gpu_rows),
        ]

    def _left_out(self) -> str:
        seen = len(np.unique(np.concatenate([panel.boxes["finding"] for panel in self.panels])))
        findings, pools = len(self.scene.findings), len(framing.used_pools(self.scene))
        lines = [f"{seen:,} of {wording.counted(findings, 'finding')} in view"] * bool(findings)
        lines += [f"{len(self.panels)} of {pools:,} pools shown"] * (len(self.panels) < pools)
        return "\n".join(lines + gpus.left_out(self.scene, len(self._gpu_rows)))


def timeline(
    capture: Capture,
    pool: str | Iterable[str] | None = None,
    slots: tuple[int, int] | None = None,
    *,
    times: tuple[float, float] | None = None,
    finding: str | None = None,
    whole: bool = False,
) -> Picture:
    """Up to four pools, or those named. It opens on the first finding, on the one named, or on the `whole` capture.

    `slots` and `times` are each a `(start, stop)` to zoom to, in the units of their axes.
    """
    scene = Scene(capture)
    named = _named(scene, pool)
    focus = _focus(scene, named, finding)
    rows = None if slots is None else span("slots", slots, whole_numbers=True)
    moments = None if times is None else span("times", times)
    if not (pools := named or framing.choose_pools(scene, focus)):
        return notice(NOTHING_USED)
    everything = framing.whole(scene, pools)
    if whole or (finding is None and (rows or moments)):
        view = everything
    else:
        view = framing.on_finding(scene, pools, focus) if finding and focus else framing.opening(scene, pools, focus)
    if rows:
        if rows[0] >= (size := max(each.size for each in pools)):
            raise BadInput(f"no pool drawn has more than {size} slots; zoom to some of those")
        zoomed = {each: (rows[0], min(rows[1], each.size)) for each in pools if rows[0] < each.size}
        view = view._replace(slots=view.slots | zoomed)
    view = view._replace(moments=moments or view.moments)
    partial = len(pools) < len(framing.used_pools(scene)) or len(gpus.candidates(scene)) > gpus.MAX_ROWS
    figure = Timeline(scene, pools, with_overview=view != everything or partial)
    figure.look_at(view, focus)
    figure.refresh()
    return figure


def _named(scene: Scene, pool: str | Iterable[str] | None) -> list[Pool]:
    given = [] if pool is None else pool if isinstance(pool, Iterable) and not isinstance(pool, str) else [pool]
    names = list(dict.fromkeys(map(str, given)))
    if len(names) > framing.MAX_POOLS:
        raise BadInput(f"a timeline has room for {framing.MAX_POOLS} pools, not {len(names)}")
    return [scene.pool(name) for name in names]


def _focus(scene: Scene, named: list[Pool], finding: str | None) -> Record | None:
    if finding is not None:
        return scene.finding(finding)
    return next(
        (each for each in scene.findings if not named or any(pool.name in each["pools"] for pool in named)), None
    )
