"""The timeline as a widget, where ipympl is installed."""

from typing import TYPE_CHECKING
from unittest import mock

from kvforensics.analysis.capture import Capture
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import FAINT, SMALL, Picture
from kvforensics.plots.timeline import timeline

if TYPE_CHECKING:
    from kvforensics.plots.explorer import Explorer

NO_WIDGET = "To zoom and point in JupyterLab: pip install ipympl, then restart JupyterLab."


def explore(capture: Capture) -> "Explorer | Picture":
    """A timeline that zooms, names what is under the pointer, and jumps to a finding."""
    scene = Scene(capture)
    if not scene.used_pools:
        return timeline(capture)
    try:
        # Importing ipympl makes it the backend of all the user's figures.
        with mock.patch("matplotlib.use"):
            from kvforensics.plots.explorer import Explorer
    except ImportError:
        figure = timeline(capture)
        figure.text(0.995, 0.995, NO_WIDGET, ha="right", va="top", fontsize=SMALL - 1, color=FAINT)
        return figure
    return Explorer(scene)
