"""The look of a slot's state: its writer's colour, and a pattern for all that is not in use."""

from collections.abc import Collection

import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.slots.occupancy import EMPTY, GARBAGE, HANDED_ON, IN_USE, LEFT_OVER, NOT_KNOWN, RESERVED, Grid
from kvforensics.events.runs import Array
from kvforensics.plots.palette import COLOURS, Palette

PALE = 0.72
UNOBSERVED_FILL, UNOBSERVED_DOTS = "#e3dfd3", "#857f6e"
_RESERVED_FILL = "#e6e6e6"
_PERIOD = 12  # pixels
_KEYS = {
    LEFT_OVER: ("left over after release", "#dddddd", "#777777", "////"),
    HANDED_ON: ("handed on, old KV still in it", "#dddddd", "#222222", "\\\\\\\\"),
    RESERVED: ("held, nothing written", _RESERVED_FILL, "none", None),
    NOT_KNOWN: ("not observed", UNOBSERVED_FILL, UNOBSERVED_DOTS, "...."),
    GARBAGE: ("garbage", "#000000", "none", None),
}


def _table() -> Array:
    """RGBA by state, by whether the pixel is on the state's pattern, and by colour."""
    full = to_rgba_array(COLOURS)
    table = np.ones((GARBAGE + 1, 2, *full.shape))
    table[IN_USE] = full
    table[LEFT_OVER] = table[HANDED_ON] = full + (1 - full) * PALE
    table[LEFT_OVER, 1], table[HANDED_ON, 1] = full + (1 - full) * 0.25, full
    table[RESERVED], table[GARBAGE] = to_rgba_array([_RESERVED_FILL, "black"])
    table[NOT_KNOWN] = to_rgba_array([UNOBSERVED_FILL, UNOBSERVED_DOTS])[:, None]
    return (table * 255).round().astype(np.uint8)


_TABLE = _table()


def paint(grid: Grid, rows: Array, part: CheckedStream, palette: Palette) -> tuple[Array, set[int]]:
    """An image whose rows of pixels show these rows of the grid, and the colours in it."""
    writers, holders = (palette.by_number(part, each) for each in (grid.writers, grid.holders))
    used = np.bincount(np.append(writers[grid.writers > 0], holders[grid.states == HANDED_ON]))
    states, y, x = grid.states[rows], np.arange(len(rows))[:, None], np.arange(grid.states.shape[1])
    handed_on = (states == HANDED_ON) & ((x + y) % _PERIOD < 3)  # in the new holder's colour
    pattern = handed_on | (states == LEFT_OVER) & ((x - y) % _PERIOD < 2)
    pattern |= (states == NOT_KNOWN) & (x % 7 < 2) & (y % 7 < 2)
    image = _TABLE[states, pattern.view(np.uint8), np.where(handed_on, holders[rows], writers[rows])]
    image[1:][_seams(grid.writers[rows], states)] = _TABLE[EMPTY, 0, 0]
    return image, set(np.flatnonzero(used).tolist())


def _seams(writers: Array, states: Array) -> Array:
    """A thin line between two requests, which may have one colour, where both are thick enough to spare it."""
    changes = writers[1:] != writers[:-1]
    seams: Array = changes & (states[1:] == IN_USE) & (states[:-1] == IN_USE)
    for distance in (1, 2, 3):
        seams[distance:] &= ~changes[:-distance]
        seams[:-distance] &= ~changes[distance:]
    return seams


def entries(states: Collection[int]) -> list[Artist]:
    return [
        Patch(label=text, facecolor=fill, edgecolor=lines, hatch=hatch, linewidth=0)
        for state, (text, fill, lines, hatch) in _KEYS.items()
        if state in states
    ]
