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
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import INK, NORMAL, RED, SMALL, Picture, heading, label, notice

_MAX_NAMES = 12  # a side; the rest share a row or a column
_CELL = 0.72, 0.46  # inches
_HIT = "#e4e4e4"
_WORDS = ("read", "tainted", "hit")


def plot_tenants(capture: Capture) -> Picture:
    """Writers against readers. Where no tenant is known, by request."""
    scene = Scene(capture)
    noun = scene.palette.noun
    table = crossings(capture._summary, noun)
    if table.empty:
        return notice(f"No {noun} is on record as reading another's KV. The verdict is {_verdict(capture)}.")
    table = table.astype(object).where(table.notna(), None)
    everyone = list(dict.fromkeys(each[noun] for each in capture._requests))
    pairs = table[[f"writer_{noun}", f"reader_{noun}"]].to_numpy().tolist()
    counts = table[COUNTS].to_numpy(np.int64)
    rows, columns = (_side([pair[side] for pair in pairs], counts, everyone) for side in (0, 1))
    cells = np.zeros((max(rows.values()) + 1, max(columns.values()) + 1, len(COUNTS)), np.int64)
    np.add.at(cells, ([rows[writer] for writer, _ in pairs], [columns[reader] for _, reader in pairs]), counts)

    size = 4.6 + _CELL[0] * cells.shape[1], 2 + _CELL[1] * cells.shape[0]
    figure = Picture(figsize=size, layout="constrained")
    axes = figure.subplots()
    _draw_cells(axes, cells)
    _name_sides(axes, scene, rows, columns)
    axes.set_ylabel(f"{noun} that wrote the KV", fontsize=NORMAL)
    axes.set_xlabel(f"{noun} that read it", fontsize=NORMAL)
    heading(figure, "Who read whose KV, in tokens")
    keys: list[Artist] = [
        Patch(facecolor=RED, label="read: another's context"),
        Patch(facecolor="white", edgecolor=RED, label="tainted: computed\nfrom wrong KV"),
        Patch(facecolor=_HIT, label="hit: right KV, for text\nthat both had sent"),
    ]
    present = [key for key, has in zip(keys, cells.sum(axis=(0, 1)), strict=True) if has]
    axes.legend(handles=present, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=SMALL)
    return figure


def _verdict(capture: Capture) -> str:
    return f"{capture.verdict}: {wording.headline(capture._summary)}"


def _side(names: list[str | None], counts: Array, everyone: list[str | None]) -> dict[str | None, int]:
    """Each name's row or column, the worst first. Bystanders are listed only if all of them fit."""
    totals: dict[str | None, Array] = {}
    for name, count in zip(names, counts, strict=True):
        totals[name] = totals.get(name, 0) + count
    ranked = sorted(totals, key=lambda name: (-totals[name]).tolist())
    if len(everyone) <= _MAX_NAMES:
        ranked = list(dict.fromkeys([*everyone, *ranked]))
    return {name: min(index, _MAX_NAMES) for index, name in enumerate(ranked)}


def _short(number: int) -> str:
    return f"{number:,}" if number < 10**4 else f"{number / 1e3:,.0f}k" if number < 10**6 else f"{number / 1e6:,.1f}M"


def _draw_cells(axes: Axes, cells: Array) -> None:
    for row, column in np.argwhere(cells.any(axis=2)).tolist():
        foreign, tainted, _ = counts = cells[row, column].tolist()
        fill = RED if foreign else "white" if tainted else _HIT
        corner, edge = (column - 0.46, row - 0.46), RED if foreign or tainted else _HIT
        axes.add_patch(Rectangle(corner, 0.92, 0.92, facecolor=fill, edgecolor=edge, linewidth=1.2))
        lines = [f"{_short(count)} {word}" for count, word in zip(counts, _WORDS, strict=True) if count]
        colour = "white" if foreign else RED if tainted else INK
        axes.text(
            column, row, "\n".join(lines), ha="center", va="center", fontsize=SMALL - 1, color=colour, linespacing=1
        )
    axes.set(xlim=(-0.5, cells.shape[1] - 0.5), ylim=(cells.shape[0] - 0.5, -0.5))
    axes.set_xticks(np.arange(cells.shape[1]) - 0.5, minor=True)
    axes.set_yticks(np.arange(cells.shape[0]) - 0.5, minor=True)
    axes.grid(False, which="major")
    axes.grid(which="minor", color="#dddddd", linewidth=0.6)
    axes.spines[:].set_color("#dddddd")
    axes.tick_params(which="both", length=0, labelsize=SMALL, pad=14)


def _name_sides(axes: Axes, scene: Scene, rows: dict[str | None, int], columns: dict[str | None, int]) -> None:
    for places, vertical in ((rows, True), (columns, False)):
        sharing, names = Counter(places.values()), {place: name for name, place in places.items()}
        texts = []
        for place, name in names.items():
            alone = sharing[place] == 1
            texts.append(f"{sharing[place]:,} others" if not alone else "unknown" if name is None else label(name, 1.3))
            # A swatch between the name and the grid.
            axes.annotate(
                "■",
                (-0.5, place) if vertical else (place, max(rows.values()) + 0.5),
                (-7, 0) if vertical else (0, -7),
                textcoords="offset points",
                color=COLOURS[scene.palette.index(name if alone else None)],
                ha="center",
                va="center",
                annotation_clip=False,
            )
        if vertical:
            axes.set_yticks(list(names), texts)
        else:
            axes.set_xticks(list(names), texts, rotation=30, ha="right", rotation_mode="anchor")
