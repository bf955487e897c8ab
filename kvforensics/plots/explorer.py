"""The widget. Its canvas belongs to this figure alone, so pyplot and its backend know nothing of it."""

import html
from typing import Any

import ipywidgets
from ipympl.backend_nbagg import Canvas, FigureManager
from matplotlib.backend_bases import MouseEvent

from kvforensics.analysis.views import wording
from kvforensics.events.model import Record
from kvforensics.plots import framing
from kvforensics.plots.panel import Panel
from kvforensics.plots.pointer import describe
from kvforensics.plots.scene import Scene, Span
from kvforensics.plots.timeline import Timeline

_HINT = "Point at a slot to name it. The wheel zooms; over an axis, along that axis alone. Click the strip to go there."
_DPI = 86  # fits a notebook on a laptop
_MAX_LISTED = 200
_WHEEL = 1.5


class Explorer:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._index = scene, 0
        first = scene.findings[0] if scene.findings else None
        pools = framing.choose_pools(scene, first)
        self.figure = Timeline(scene, pools, with_overview=True, dpi=_DPI)
        self.figure.look_at(framing.opening(scene, pools, first), first)

        self._canvas = canvas = Canvas(self.figure)
        FigureManager(canvas, 0)
        canvas.header_visible = canvas.footer_visible = canvas.resizable = False
        canvas.toolbar_visible, canvas.toolbar_position, canvas.capture_scroll = "visible", "left", True
        canvas.pan_zoom_throttle = 150
        canvas.mpl_connect("motion_notify_event", self._on_motion)
        canvas.mpl_connect("scroll_event", self._on_wheel)
        canvas.mpl_connect("button_press_event", self._on_click)

        # Not a Label, which would typeset mathematics.
        self._readout = ipywidgets.HTML(layout={"min_height": "4.5em"}).add_class("kvforensics-readout")
        self._say([])
        self._choice = ipywidgets.Dropdown(layout={"width": "38em"})
        self._list()
        self._choice.observe(self._on_choice, "value")
        steps = [
            self._choice,
            _button("Previous", lambda: self._go((self._index - 1) % len(scene.findings))),
            _button("Next", lambda: self._go((self._index + 1) % len(scene.findings))),
            _button("Zoom to finding", lambda: self._go(self._index)),
        ]
        controls = ipywidgets.HBox([*steps * bool(scene.findings), _button("Whole capture", self.show_all)])
        self.widget = ipywidgets.VBox([controls, canvas, self._readout])

    def jump(self, finding: str) -> None:
        """To a finding, such as `"F2"`."""
        self._go(self._scene.findings.index(self._scene.finding(finding)))

    def show_all(self) -> None:
        self._show(framing.whole(self._scene, [panel.pool for panel in self.figure.panels]), self.figure.focus)

    def png(self) -> bytes:
        return self.figure.png()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a picture, for wherever no kernel runs."""
        picture = self._canvas._repr_mimebundle_(**options)["image/png"]
        return {**self.widget._repr_mimebundle_(**options), "image/png": picture, "text/plain": "<reuse timeline>"}

    def _list(self) -> None:
        """A menu of the findings near the current one, as a browser cannot list them all."""
        start = max(0, self._index - _MAX_LISTED // 2)
        findings = enumerate(self._scene.findings[start : start + _MAX_LISTED], start)
        self._listing = True
        self._choice.options = [(_option(finding), index) for index, finding in findings]
        self._choice.value = self._index if self._scene.findings else None
        self._listing = False

    def _on_choice(self, change: Any) -> None:
        if not self._listing:
            self._go(change.new)

    def _go(self, index: int) -> None:
        self._index, finding = index, self._scene.findings[index]
        pools = [panel.pool for panel in self.figure.panels]
        if self._scene.pools[finding["pool"]] not in pools:
            self.figure.arrange(pools := framing.choose_pools(self._scene, finding))
            self._canvas.toolbar.update()
        self._list()
        self._say([f"{finding['id']}  {wording.finding_title(finding)}: {wording.what_happened(finding)}"])
        self._show(framing.on_finding(self._scene, pools, finding), finding)

    def _show(self, view: framing.View, focus: Record | None) -> None:
        self._canvas.toolbar.push_current()
        self.figure.look_at(view, focus)
        self._canvas.toolbar.push_current()
        self._canvas.draw_idle()

    def _say(self, lines: list[str]) -> None:
        text = html.escape("\n".join(lines or [_HINT]))
        self._readout.value = f'<pre style="white-space: pre-wrap; line-height: 1.4; margin: 0">{text}</pre>'

    def _panel(self, event: MouseEvent) -> Panel | None:
        return next((panel for panel in self.figure.panels if panel.axes is event.inaxes), None)

    def _on_motion(self, event: MouseEvent) -> None:
        if (panel := self._panel(event)) and event.xdata is not None and event.ydata is not None:
            self._say(describe(self._scene, panel, event.xdata, event.ydata))

    def _on_click(self, event: MouseEvent) -> None:
        if self.figure.overview and event.inaxes is self.figure.overview.axes and event.xdata is not None:
            left, right = self.figure.panels[0].axes.get_xlim()
            moments = event.xdata - (right - left) / 2, event.xdata + (right - left) / 2
            slots = {panel.pool: panel.axes.get_ylim() for panel in self.figure.panels}
            self._show(framing.View(moments, slots), self.figure.focus)

    def _on_wheel(self, event: MouseEvent) -> None:
        factor = 1 / _WHEEL if event.step > 0 else _WHEEL
        for index, panel in enumerate(self.figure.panels):
            axes, clock = panel.axes, self._scene.clock
            moment, slot = axes.transData.inverted().transform((event.x, event.y))
            if not index and axes.bbox.containsx(event.x):
                axes.set_xlim(_zoomed(axes.get_xlim(), moment, factor, 1e-4 if clock.timed else 4, clock.length))
            if axes.bbox.containsy(event.y):
                axes.set_ylim(_zoomed(axes.get_ylim(), slot, factor, 4, panel.pool.size))
        self._canvas.draw_idle()


def _zoomed(limits: Span, centre: float, factor: float, least: float, end: float) -> Span:
    """About a point that stays where it is, and within 0 and `end`."""
    width = min(max((limits[1] - limits[0]) * factor, least), end)
    start = min(max(centre - (centre - limits[0]) * width / (limits[1] - limits[0]), 0), end - width)
    return start, start + width


def _option(finding: Record) -> str:
    whose = wording.name_and_tenant(finding["writer"]) if finding["writer"] else "no request's KV"
    return f"{finding['id']}  {finding['cause']}: {wording.name_and_tenant(finding['reader'])} read {whose}"[:160]


def _button(text: str, action: Any) -> Any:
    button = ipywidgets.Button(description=text, layout={"width": "auto"})
    button.on_click(lambda _: action())
    return button
