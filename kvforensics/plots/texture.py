"""How a slot's state is drawn: in its writer's colour, with a pattern unless it is in use."""

from collections.abc import Collection

import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.slots.occupancy import GARBAGE, HANDED_ON, IN_USE, LEFT_OVER, NOT_KNOWN, RESERVED, SlotGrid
from kvforensics.events.runs import Array
from kvforensics.plots.palette import COLOURS, Palette
from kvforensics.plots.style import Style

PALE = 0.72  # the share of white in the colour of KV that is no longer in use
UNOBSERVED_STYLE: Style = {"facecolor": "#e3dfd3", "edgecolor": "#857f6e", "hatch": "....", "linewidth": 0}
LEFT_OVER_STYLE: Style = {"facecolor": "#dddddd", "edgecolor": "#777777", "hatch": "////", "linewidth": 0}
_RESERVED_FILL = "#e6e6e6"
_STRIPE_PERIOD = 12  # pixels
_LEGEND: dict[int, tuple[str, Style]] = {
    LEFT_OVER: ("left over after release", LEFT_OVER_STYLE),
    HANDED_ON: ("handed on, old KV still in it", LEFT_OVER_STYLE | {"edgecolor": "#222222", "hatch": "\\\\\\\\"}),
    RESERVED: ("held, nothing written", {"facecolor": _RESERVED_FILL, "linewidth": 0}),
    NOT_KNOWN: ("not observed", UNOBSERVED_STYLE),
    GARBAGE: ("garbage", {"facecolor": "black", "linewidth": 0}),
}


def _pixel_table() -> Array:
    """RGBA by state, by whether the pixel is on the state's pattern, and by colour."""
    full = to_rgba_array(COLOURS)
    table = np.ones((GARBAGE + 1, 2, *full.shape))
    table[IN_USE] = full
    table[[LEFT_OVER, HANDED_ON]] = full + (1 - full) * PALE
    table[LEFT_OVER, 1] = full + (1 - full) * 0.25
    table[HANDED_ON, 1] = full
    table[RESERVED] = to_rgba_array(_RESERVED_FILL)
    table[GARBAGE] = to_rgba_array("black")
    table[NOT_KNOWN] = to_rgba_array([UNOBSERVED_STYLE["facecolor"], UNOBSERVED_STYLE["edgecolor"]])[:, None]
    return (table * 255).round().astype(np.uint8)


_PIXELS = _pixel_table()


def paint(grid: SlotGrid, rows: Array, stream: CheckedStream, palette: Palette) -> tuple[Array, set[int]]:
    """An image whose rows of pixels show these rows of the grid, and the colours in it."""
    writers = palette.by_number(stream, grid.writers)
    holders = palette.by_number(stream, grid.holders)
    used = np.bincount(np.append(writers[grid.writers > 0], holders[grid.states == HANDED_ON]))
    states = grid.states[rows]
    y = np.arange(len(rows))[:, None]
    x = np.arange(states.shape[1])
    holder_stripes = (states == HANDED_ON) & ((x + y) % _STRIPE_PERIOD < 3)
    writer_stripes = (states == LEFT_OVER) & ((x - y) % _STRIPE_PERIOD < 2)
    dots = (states == NOT_KNOWN) & (x % 7 < 2) & (y % 7 < 2)
    on_pattern = holder_stripes | writer_stripes | dots
    image = _PIXELS[states, on_pattern.view(np.uint8), np.where(holder_stripes, holders[rows], writers[rows])]
    image[1:][_seams(grid.writers[rows], states)] = 255
    return image, set(np.flatnonzero(used).tolist())


def _seams(writers: Array, states: Array) -> Array:
    """A white line between two requests, which may have one colour, where both are thick enough to spare it."""
    changes = writers[1:] != writers[:-1]
    seams: Array = changes & (states[1:] == IN_USE) & (states[:-1] == IN_USE)
    for distance in (1, 2, 3):
        seams[distance:] &= ~changes[:-distance]
        seams[:-distance] &= ~changes[distance:]
    return seams


def legend_entries(states: Collection[int]) -> list[Artist]:
    return [Patch(label=text, **style) for state, (text, style) in _LEGEND.items() if state in states]
