"""How a slot's state is drawn: in its writer's colour, with stripes in its holder's if that is another request."""

from collections.abc import Collection

import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.slots.occupancy import (
    GARBAGE,
    HANDED_ON,
    IN_USE,
    LEFT_OVER,
    NOT_KNOWN,
    OVERWRITTEN,
    RESERVED,
    SlotGrid,
)
from kvforensics.events.runs import Array
from kvforensics.plots.palette import COLOURS, Palette
from kvforensics.plots.style import Style

PALE = 0.72  # the share of white in the colour of KV that is no longer in use
UNOBSERVED_STYLE: Style = {"facecolor": "#e3dfd3", "edgecolor": "#857f6e", "hatch": "....", "linewidth": 0}
LEFT_OVER_STYLE: Style = {"facecolor": "#dddddd", "edgecolor": "#777777", "hatch": "////", "linewidth": 0}
_HELD_STYLE = LEFT_OVER_STYLE | {"edgecolor": "#222222", "hatch": "\\\\\\\\"}
_RESERVED_FILL = "#f4f4f4"
_STRIPE_PERIOD = 12  # pixels
_LEGEND: dict[int, tuple[str, Style]] = {
    LEFT_OVER: ("left over after release", LEFT_OVER_STYLE),
    HANDED_ON: ("handed on, old KV still in it", _HELD_STYLE),
    OVERWRITTEN: ("held, and overwritten for another", _HELD_STYLE | {"facecolor": "#999999"}),
    RESERVED: ("held, nothing written", _HELD_STYLE | {"facecolor": _RESERVED_FILL}),
    NOT_KNOWN: ("not observed", UNOBSERVED_STYLE),
    GARBAGE: ("garbage", {"facecolor": "black", "linewidth": 0}),
}


def _pixel_table() -> Array:
    """RGBA by state, by whether the pixel is on the state's pattern, and by colour."""
    full = to_rgba_array(COLOURS)
    table = np.ones((GARBAGE + 1, 2, *full.shape))
    table[[IN_USE, OVERWRITTEN]] = full
    table[[LEFT_OVER, HANDED_ON]] = full + (1 - full) * PALE
    table[LEFT_OVER, 1] = full + (1 - full) * 0.25
    table[RESERVED] = to_rgba_array(_RESERVED_FILL)
    table[GARBAGE] = to_rgba_array("black")
    table[NOT_KNOWN] = to_rgba_array([UNOBSERVED_STYLE["facecolor"], UNOBSERVED_STYLE["edgecolor"]])[:, None]
    return (table * 255).round().astype(np.uint8)


_PIXELS = _pixel_table()


def paint(grid: SlotGrid, rows: Array, stream: CheckedStream, palette: Palette) -> tuple[Array, set[int]]:
    """An image whose rows of pixels show these rows of the grid, and the colours in it."""
    writers = palette.by_number(stream, grid.writers)
    holders = palette.by_number(stream, grid.holders)
    used = np.bincount(np.append(writers[grid.writers > 0], holders[_has_other_holder(grid)]))
    states = grid.states[rows]
    y = np.arange(len(rows))[:, None]
    x = np.arange(states.shape[1])
    holder_stripes = _has_other_holder(grid)[rows] & ((x + y) % _STRIPE_PERIOD < 3)
    writer_stripes = (states == LEFT_OVER) & ((x - y) % _STRIPE_PERIOD < 2)
    dots = (states == NOT_KNOWN) & (x % 7 < 2) & (y % 7 < 2)
    image = _PIXELS[states, (writer_stripes | dots).view(np.uint8), writers[rows]]
    image[holder_stripes] = _PIXELS[IN_USE, 0, holders[rows][holder_stripes]]
    image[1:][_seams(grid.writers[rows], states)] = 255
    return image, set(np.flatnonzero(used).tolist())


def _has_other_holder(grid: SlotGrid) -> Array:
    has_other: Array = (grid.holders > 0) & (grid.states != IN_USE)
    return has_other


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
