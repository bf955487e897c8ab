"""The reuse timeline: slots against time, coloured by whose KV they hold."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.results import Finding
from kvforensics.analysis.slots.occupancy import GARBAGE, HANDED_ON, LEFT_OVER, NOT_KNOWN, OVERWRITTEN, RESERVED
from kvforensics.analysis.views import wording
from kvforensics.errors import BadInput
from kvforensics.plots import arrows, framing, gpus, marks, texture
from kvforensics.plots.overview import Overview
from kvforensics.plots.panel import PoolPanel
from kvforensics.plots.scene import Limits, Scene, ScenePool, parse_limits
from kvforensics.plots.style import HEADING, INK, WIDTH, Picture, legend, legend_shape, notice, text_inches, time_axis
from kvforensics.text import counted

# In inches. A layout engine would take longer than the drawing, and shift the panels at each zoom.
_LEFT = 1.15
_RIGHT = 2.15
_TOP = 0.45
_MARGIN = 0.3
_OVERVIEW = 0.55
_GAP = 0.3
_TIME_AXIS = 0.55
_LEGEND_ROW = 0.19
_PANEL_HEIGHTS = (3.6, 2.4, 1.8, 1.55)  # for one to four pools


class Timeline(Picture):
    """Whenever its limits have changed, it draws itself again at the detail that they allow."""

    def __init__(
        self, scene: Scene, pools: list[ScenePool], with_overview: bool, width: float = WIDTH, **options: Any
    ) -> None:
        super().__init__(**options)
        self.scene = scene
        self._width = width
        self.focus: Finding | None = None
        self._with_overview = with_overview
        self.arrange(pools)

    def arrange(self, pools: list[ScenePool]) -> None:
        self.clear()
        width = self._width
        self.pools = pools
        self._drawn_view: object = None
        self._arrows: list[Artist] = []
        self._shown_gpus = gpus.choose(self.scene, pools)
        panel_height = _PANEL_HEIGHTS[len(pools) - 1]
        legend_height = legend_shape(self._possible_legend(), width)[0] * _LEGEND_ROW
        panels_top = _TOP + _OVERVIEW if self._with_overview else _TOP
        strip_top = panels_top + len(pools) * (panel_height + _GAP)
        strip_height = gpus.strip_height(len(self._shown_gpus))
        height = strip_top + (strip_height or -_GAP) + _TIME_AXIS + legend_height + 0.05
        self.set_size_inches(width, height)

        def place_axes(top: float, tall: float, **options: Any) -> Axes:
            box = (_LEFT / width, 1 - (top + tall) / height, 1 - (_LEFT + _RIGHT) / width, tall / height)
            return self.add_axes(box, **options)

        self.panels: list[PoolPanel] = []
        for index, pool in enumerate(pools):
            top = panels_top + index * (panel_height + _GAP)
            axes = place_axes(top, panel_height, sharex=self.panels[0].axes if index else None)
            axes.tick_params(labelbottom=index == len(pools) - 1 and not strip_height)
            self.panels.append(PoolPanel(axes, self.scene, pool))
        self.gpus = None
        if strip_height:
            axes = place_axes(strip_top, strip_height, sharex=self.panels[0].axes)
            self.gpus = gpus.GpuStrip(axes, self.scene, self._shown_gpus)
        time_axis(axes, self.scene.clock)
        self.overview = Overview(place_axes(_TOP + 0.05, 0.18), self.scene) if self._with_overview else None
        summary = self.scene.analysis.summary
        title = f"{summary.verdict.upper()}  {wording.headline(summary)}"
        size = HEADING * min(1, (width - _LEFT - _MARGIN) / text_inches(title, HEADING))
        self.text(_LEFT / width, 1 - 0.22 / height, title, fontsize=size, color=INK, va="center")
        self._legend_top = (legend_height + 0.1) / height

    def set_view(self, view: framing.View, focus: Finding | None) -> None:
        self.focus = focus
        for panel in self.panels:
            panel.axes.set(xlim=view.moments, ylim=view.slots[panel.pool])

    def draw(self, renderer: Any) -> None:
        self.refresh()
        super().draw(renderer)

    def refresh(self) -> None:
        if self.gpus:
            # Its rows stay put when the toolbar pans or zooms there.
            self.gpus.axes.set_ylim(0, len(self._shown_gpus))
        view = ([(*panel.axes.viewLim.extents, *panel.axes.bbox.size) for panel in self.panels], self.focus)
        if view == self._drawn_view:
            return
        self._drawn_view = view
        for panel in self.panels:
            panel.refresh(self.focus)
        for artist in [*self._arrows, *self.legends]:
            artist.remove()
        chosen, left_out = arrows.choose(self.panels, self.scene)
        self._arrows = arrows.draw(chosen, self.panels)
        for panel in self.panels:
            panel.name_requests([arrow.ends for arrow in chosen])
        if self.overview:
            self.overview.refresh(self.panels[0].axes.get_xlim(), self._how_much_is_shown())
        faults = [arrow.fault for arrow in chosen]
        entries = self._legend_entries(
            {colour for panel in self.panels for colour in panel.colours},
            {state for panel in self.panels for state in panel.states},
            arrows.legend_entries(not all(faults), any(faults), left_out),
        )
        if any(len(panel.spans) for panel in self.panels):
            entries.append(marks.span_entry())
        if self.gpus:
            self.gpus.refresh()
            entries += self.gpus.shown_entries
        if entries:
            legend(self, entries, loc="upper center", bbox_to_anchor=(0.5, self._legend_top), borderaxespad=0)

    def _legend_entries(self, colours: set[int], states: set[int], arrow_entries: list[Artist]) -> list[Artist]:
        entries = [*self.scene.palette.legend_entries(colours), *texture.legend_entries(states), *arrow_entries]
        return [*entries, marks.legend_entry()] if self.scene.findings else entries

    def _possible_legend(self) -> list[Artist]:
        """The legend gets room for all that any view may need."""
        states = {LEFT_OVER, HANDED_ON, RESERVED}
        if self.scene.findings:
            states.add(OVERWRITTEN)
        if any(pool.log.values.min(initial=0) < 0 or self.scene.unobserved(pool) for pool in self.pools):
            states |= {NOT_KNOWN, GARBAGE}
        transfers = max(
            len(stream.transfers(pool.number for pool in self.pools if pool.stream is stream))
            for stream in {pool.stream for pool in self.pools}
        )
        left_out = transfers if transfers > arrows.MAX_ARROWS else 0
        arrow_entries = arrows.legend_entries(transfers > 0, transfers > 0, left_out)
        entries = self._legend_entries(self.scene.palette.used_indices, states, arrow_entries)
        if any(len(self.scene.spans(pool)) for pool in self.pools):
            entries.append(marks.span_entry())
        return entries + gpus.legend_entries() if self._shown_gpus else entries

    def _how_much_is_shown(self) -> str:
        lines = []
        if self.scene.findings:
            in_view = len(np.unique(np.concatenate([panel.boxes["finding"] for panel in self.panels])))
            lines.append(f"{in_view:,} of {counted(len(self.scene.findings), 'finding')} in view")
        if len(self.pools) < len(self.scene.used_pools):
            lines.append(f"{len(self.pools)} of {len(self.scene.used_pools):,} pools shown")
        gpu_count = len(gpus.candidates(self.scene))
        if len(self._shown_gpus) < gpu_count:
            lines.append(f"{len(self._shown_gpus)} of {counted(gpu_count, 'GPU')} shown")
        return "\n".join(lines)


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
    named_pools = _named_pools(scene, pool)
    focus = _first_finding(scene, named_pools) if finding is None else scene.finding(finding)
    slot_limits = None if slots is None else parse_limits("slots", slots, whole_numbers=True)
    time_limits = None if times is None else parse_limits("times", times)
    pools = named_pools or framing.choose_pools(scene, focus)
    if not pools:
        return notice("No slot of any pool was used in this capture, so there is no timeline.")
    everything = framing.whole_view(scene, pools)
    if whole or (finding is None and (slot_limits or time_limits)):
        view = everything
    elif finding and focus:
        view = framing.finding_view(scene, pools, focus)
    else:
        view = framing.initial_view(scene, pools, focus)
    zoomed = _zoomed_slots(pools, slot_limits) if slot_limits else {}
    view = framing.View(time_limits or view.moments, view.slots | zoomed)
    partial = len(pools) < len(scene.used_pools) or len(gpus.candidates(scene)) > gpus.MAX_ROWS
    figure = Timeline(scene, pools, with_overview=view != everything or partial)
    figure.set_view(view, focus)
    figure.refresh()
    return figure


def _named_pools(scene: Scene, pool: str | Iterable[str] | None) -> list[ScenePool]:
    if pool is None:
        return []
    given = pool if isinstance(pool, Iterable) and not isinstance(pool, str) else [pool]
    names = list(dict.fromkeys(map(str, given)))
    if len(names) > framing.MAX_POOLS:
        raise BadInput(f"a timeline has room for {framing.MAX_POOLS} pools, not {len(names)}")
    return [scene.pool(name) for name in names]


def _first_finding(scene: Scene, pools: list[ScenePool]) -> Finding | None:
    """In these pools or, if none are given, in any."""
    for finding in scene.findings:
        if not pools or any(pool.name in finding.pools for pool in pools):
            return finding
    return None


def _zoomed_slots(pools: list[ScenePool], limits: Limits) -> dict[ScenePool, Limits]:
    start, stop = limits
    largest = max(pool.size for pool in pools)
    if start >= largest:
        raise BadInput(f"no pool drawn has more than {largest} slots; zoom to some of those")
    return {pool: (start, min(stop, pool.size)) for pool in pools if start < pool.size}
