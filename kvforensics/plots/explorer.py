"""The timeline as a widget. Its canvas belongs to this figure alone, so pyplot and its backend know nothing of it."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets
from ipympl.backend_nbagg import Canvas, FigureManager
from matplotlib.backend_bases import MouseEvent

from kvforensics.analysis.results import Finding
from kvforensics.analysis.views import wording
from kvforensics.plots import framing
from kvforensics.plots.pointer import describe, finding_line
from kvforensics.plots.scene import Limits, Scene
from kvforensics.plots.timeline import Timeline

_HINT = "Point at a slot to name it. The wheel zooms; over an axis, along that axis alone. Click the strip to go there."
# 828 pixels, which a cell has in a window of 1280 with JupyterLab's file browser open.
_DPI = 92
_WIDTH = 9.0
_MAX_LISTED = 200
_WHEEL_ZOOM = 1.5


class Explorer:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._index = 0  # of the current finding
        first = scene.findings[0] if scene.findings else None
        pools = framing.choose_pools(scene, first)
        self.figure = Timeline(scene, pools, with_overview=True, width=_WIDTH, dpi=_DPI)
        self.figure.set_view(framing.initial_view(scene, pools, first), first)
        self._canvas = self._make_canvas()

        # Not a Label, which would typeset mathematics.
        self._readout = ipywidgets.HTML(layout={"height": "4.5em", "overflow": "auto"}).add_class("kvforensics-readout")
        self._set_readout([])
        self._menu = ipywidgets.Dropdown(layout={"width": "26em"})
        self._fill_menu()
        self._menu.observe(self._on_menu, "value")
        controls = []
        if scene.findings:
            controls = [
                self._menu,
                _button("Previous", lambda: self._go_to((self._index - 1) % len(scene.findings))),
                _button("Next", lambda: self._go_to((self._index + 1) % len(scene.findings))),
                _button("Zoom to finding", lambda: self._go_to(self._index)),
            ]
        controls.append(_button("Whole capture", self.show_all))
        self.widget = ipywidgets.VBox(
            [ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"}), self._readout, self._canvas]
        )

    def _make_canvas(self) -> Any:
        canvas = Canvas(self.figure)
        FigureManager(canvas, 0)
        canvas.header_visible = False
        canvas.footer_visible = False
        canvas.resizable = False
        canvas.toolbar_visible = "visible"
        canvas.toolbar_position = "top"
        canvas.capture_scroll = True
        canvas.pan_zoom_throttle = 150
        canvas.mpl_connect("motion_notify_event", self._on_motion)
        canvas.mpl_connect("scroll_event", self._on_wheel)
        canvas.mpl_connect("button_press_event", self._on_click)
        return canvas

    def jump(self, finding: str) -> None:
        """Zoom to a finding, such as `"F2"`."""
        self._go_to(self._scene.findings.index(self._scene.finding(finding)))

    def show_all(self) -> None:
        self._show(framing.whole_view(self._scene, self.figure.pools), self.figure.focus)

    def png(self) -> bytes:
        return self.figure.png()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The widget, and a PNG for viewers that have no running kernel."""
        picture = self._canvas._repr_mimebundle_(**options)["image/png"]
        return {**self.widget._repr_mimebundle_(**options), "image/png": picture, "text/plain": "<reuse timeline>"}

    def _fill_menu(self) -> None:
        """List only the findings near the current one, as a browser cannot list them all."""
        start = max(0, self._index - _MAX_LISTED // 2)
        findings = enumerate(self._scene.findings[start : start + _MAX_LISTED], start)
        self._filling_menu = True
        self._menu.options = [(_menu_text(finding), index) for index, finding in findings]
        self._menu.value = self._index if self._scene.findings else None
        self._filling_menu = False

    def _on_menu(self, change: Any) -> None:
        if not self._filling_menu:
            self._go_to(change.new)

    def _go_to(self, index: int) -> None:
        self._index = index
        finding = self._scene.findings[index]
        if self._scene.pools[finding.pool] not in self.figure.pools:
            self.figure.arrange(framing.choose_pools(self._scene, finding))
            self._canvas.toolbar.update()
        self._fill_menu()
        self._set_readout([finding_line(finding)])
        self._show(framing.finding_view(self._scene, self.figure.pools, finding), finding)

    def _show(self, view: framing.View, focus: Finding | None) -> None:
        self._canvas.toolbar.push_current()
        self.figure.set_view(view, focus)
        self._canvas.toolbar.push_current()
        self._canvas.draw_idle()

    def _set_readout(self, lines: list[str]) -> None:
        text = html.escape("\n".join(lines or [_HINT]))
        self._readout.value = (
            f'<pre style="white-space: pre-wrap; word-break: normal; line-height: 1.4; margin: 0">{text}</pre>'
        )

    def _on_motion(self, event: MouseEvent) -> None:
        for panel in self.figure.panels:
            if panel.axes is event.inaxes and event.xdata is not None and event.ydata is not None:
                self._set_readout(describe(self._scene, panel, event.xdata, event.ydata))

    def _on_click(self, event: MouseEvent) -> None:
        if self.figure.overview and event.inaxes is self.figure.overview.axes and event.xdata is not None:
            left, right = self.figure.panels[0].axes.get_xlim()
            moments = (event.xdata - (right - left) / 2, event.xdata + (right - left) / 2)
            slots = {panel.pool: panel.axes.get_ylim() for panel in self.figure.panels}
            self._show(framing.View(moments, slots), self.figure.focus)

    def _on_wheel(self, event: MouseEvent) -> None:
        factor = 1 / _WHEEL_ZOOM if event.step > 0 else _WHEEL_ZOOM
        clock = self._scene.clock
        for index, panel in enumerate(self.figure.panels):
            axes = panel.axes
            moment, slot = axes.transData.inverted().transform((event.x, event.y))
            if not index and axes.bbox.containsx(event.x):  # the panels share their time axis
                axes.set_xlim(_zoomed(axes.get_xlim(), moment, factor, 1e-4 if clock.timed else 4, clock.length))
            if axes.bbox.containsy(event.y):
                axes.set_ylim(_zoomed(axes.get_ylim(), slot, factor, 4, panel.pool.size))
        self._canvas.draw_idle()


def _zoomed(limits: Limits, centre: float, factor: float, min_width: float, end: float) -> Limits:
    """The limits, scaled by `factor` around `centre`, and kept between 0 and `end`."""
    width = min(max((limits[1] - limits[0]) * factor, min_width), end)
    start = min(max(centre - (centre - limits[0]) * width / (limits[1] - limits[0]), 0), end - width)
    return start, start + width


def _menu_text(finding: Finding) -> str:
    whose = wording.name_and_tenant(finding.writer) if finding.writer else "no request's KV"
    return f"{finding.id}  {finding.cause}: {wording.name_and_tenant(finding.reader)} read {whose}"[:160]


def _button(text: str, action: Callable[[], None]) -> Any:
    button = ipywidgets.Button(description=text, layout={"width": "auto"})
    button.on_click(lambda _: action())
    return button
