"""Who read whose KV, by tenant."""

from collections import Counter

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.tenants.crossings import COUNTS, crossings
from kvforensics.analysis.views import wording
from kvforensics.events.runs import Array
from kvforensics.plots.palette import COLOURS, Palette
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import INK, NORMAL, RED, SMALL, Picture, Style, heading, notice, shorten

Places = dict[str | None, int]  # each name's row or column

_MAX_NAMES = 12  # a side; the rest share a row or a column
_CELL_WIDTH = 0.72  # inches
_CELL_HEIGHT = 0.46
_HIT_GREY = "#e4e4e4"
# For each of COUNTS, the worst first: its word, and a cell's fill, edge and text colours.
_CELL_STYLES = {"read": (RED, RED, "white"), "tainted": ("white", RED, RED), "hit": (_HIT_GREY, _HIT_GREY, INK)}
_SWATCH: Style = {"textcoords": "offset points", "ha": "center", "va": "center", "annotation_clip": False}


def plot_tenants(capture: Capture) -> Picture:
    """Writers against readers. Where no tenant is known, by request."""
    scene = Scene(capture)
    summary = scene.analysis.summary
    noun = scene.palette.noun
    table = crossings(summary, noun)
    if table.empty:
        verdict = f"{summary.verdict}: {wording.headline(summary)}"
        return notice(f"No {noun} is on record as reading another's KV. The verdict is {verdict}.")
    table = table.astype(object).where(table.notna(), None)
    writers = table[f"writer_{noun}"].tolist()
    readers = table[f"reader_{noun}"].tolist()
    counts = table[COUNTS].to_numpy(np.int64)
    rows = _places(writers, counts, scene.palette.everyone)
    columns = _places(readers, counts, scene.palette.everyone)
    cells = np.zeros((max(rows.values()) + 1, max(columns.values()) + 1, len(COUNTS)), np.int64)
    np.add.at(cells, ([rows[writer] for writer in writers], [columns[reader] for reader in readers]), counts)

    size = (4.6 + _CELL_WIDTH * cells.shape[1], 2 + _CELL_HEIGHT * cells.shape[0])
    figure = Picture(figsize=size, layout="constrained")
    axes = figure.subplots()
    _draw_cells(axes, cells)
    _label_sides(axes, _labels(rows, scene.palette), _labels(columns, scene.palette))
    axes.set_ylabel(f"{noun} that wrote the KV", fontsize=NORMAL)
    axes.set_xlabel(f"{noun} that read it", fontsize=NORMAL)
    outcome = f"\nResponses: {wording.delivery(summary.findings)}" if summary.guard and summary.findings else ""
    heading(figure, f"Who read whose KV, in tokens{outcome}")
    entries: list[Artist] = [
        Patch(facecolor=RED, label="read: another's context"),
        Patch(facecolor="white", edgecolor=RED, label="tainted: computed\nfrom wrong KV"),
        Patch(facecolor=_HIT_GREY, label="hit: right KV, for text\nthat both had sent"),
    ]
    present = [entry for entry, total in zip(entries, cells.sum(axis=(0, 1)), strict=True) if total]
    axes.legend(handles=present, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=SMALL)
    return figure


def _places(names: list[str | None], counts: Array, everyone: list[str | None]) -> Places:
    """Each name's row or column. If there is room, everyone gets one; otherwise those with the highest counts do."""
    totals: dict[str | None, Array] = {}
    for name, count in zip(names, counts, strict=True):
        totals[name] = totals.get(name, 0) + count
    ranked = sorted(totals, key=lambda name: (-totals[name]).tolist())
    if len(everyone) <= _MAX_NAMES:
        ranked = list(dict.fromkeys([*everyone, *ranked]))
    return {name: min(index, _MAX_NAMES) for index, name in enumerate(ranked)}


def _abbreviate(number: int) -> str:
    if number < 10**4:
        return f"{number:,}"
    return f"{number / 1e3:,.0f}k" if number < 10**6 else f"{number / 1e6:,.1f}M"


def _draw_cells(axes: Axes, cells: Array) -> None:
    for row, column in np.argwhere(cells.any(axis=2)).tolist():
        counts = {word: count for word, count in zip(_CELL_STYLES, cells[row, column].tolist(), strict=True) if count}
        fill, edge, ink = _CELL_STYLES[next(iter(counts))]
        corner = (column - 0.46, row - 0.46)
        axes.add_patch(Rectangle(corner, 0.92, 0.92, facecolor=fill, edgecolor=edge, linewidth=1.2))
        text = "\n".join(f"{_abbreviate(count)} {word}" for word, count in counts.items())
        axes.text(column, row, text, ha="center", va="center", fontsize=SMALL - 1, color=ink, linespacing=1)
    axes.set(xlim=(-0.5, cells.shape[1] - 0.5), ylim=(cells.shape[0] - 0.5, -0.5))
    axes.set_xticks(np.arange(cells.shape[1]) - 0.5, minor=True)
    axes.set_yticks(np.arange(cells.shape[0]) - 0.5, minor=True)
    axes.grid(False, which="major")
    axes.grid(which="minor", color="#dddddd", linewidth=0.6)
    axes.spines[:].set_color("#dddddd")
    axes.tick_params(which="both", length=0, labelsize=SMALL, pad=14)


def _labels(places: Places, palette: Palette) -> list[tuple[str, str]]:
    """The text and the colour of each row or column."""
    sharing = Counter(places.values())
    labels = {}
    for name, place in places.items():
        if sharing[place] > 1:
            labels[place] = (f"{sharing[place]:,} others", COLOURS[palette.index(None)])
        else:
            labels[place] = ("unknown" if name is None else shorten(name, 1.3), COLOURS[palette.index(name)])
    return list(labels.values())


def _label_sides(axes: Axes, rows: list[tuple[str, str]], columns: list[tuple[str, str]]) -> None:
    """With a swatch of colour between each name and the grid."""
    for row, (_, colour) in enumerate(rows):
        axes.annotate("■", (-0.5, row), (-7, 0), color=colour, **_SWATCH)
    for column, (_, colour) in enumerate(columns):
        axes.annotate("■", (column, len(rows) - 0.5), (0, -7), color=colour, **_SWATCH)
    axes.set_yticks(range(len(rows)), [text for text, _ in rows])
    axes.set_xticks(range(len(columns)), [text for text, _ in columns], rotation=30, ha="right", rotation_mode="anchor")
