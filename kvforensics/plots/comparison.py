"""Two captures' figures, bar beside bar."""

from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kvforensics.analysis.comparison import Comparison
from kvforensics.analysis.views import comparison as telling
from kvforensics.analysis.views import measures
from kvforensics.analysis.views.measures import Measure
from kvforensics.plots.style import FAINT, INK, NORMAL, RED, SMALL, WIDTH, Picture, heading, label, legend

_MAX_POOLS, _MAX_HAZARDS = 3, 8
_SIDES = ("BEFORE", "AFTER")
_BAR = 0.4  # of a row
_ROW, _TITLE = 0.32, 0.4  # inches
_SLATE = "#44546a"


class _Panel(NamedTuple):
    title: str
    rows: list[Measure]

    @property
    def inches(self) -> float:
        return _ROW * max(len(self.rows), 1)


def plot_comparison(comparison: Comparison) -> Picture:
    """Requests, hazards and latency on the left, and the pools on the right."""
    result = comparison.to_dict()
    columns = _columns([each for each in measures.side_by_side(result) if each.values != (None, None)])
    height = 0.8 + max(sum(panel.inches + _TITLE for panel in column) for column in columns)
    figure = Picture(figsize=(WIDTH, height), layout="constrained")
    halves = figure.add_gridspec(1, 2)
    for half, column in enumerate(columns):
        grid = halves[half].subgridspec(len(column), 1, height_ratios=[panel.inches for panel in column])
        for index, panel in enumerate(column):
            _draw(figure.add_subplot(grid[index]), panel)
    heading(figure, f"{result['outcome'].capitalize()}: {telling.headline(result)}")
    keys: list[Artist] = [Patch(label=name, **_paint(side, _SLATE)) for side, name in enumerate(_SIDES)]
    legend(figure, keys)
    return figure


def _columns(every: list[Measure]) -> list[list[_Panel]]:
    """The bars of a panel share a scale, so each has one unit."""
    pools = list(dict.fromkeys(each.pool for each in every if each.pool is not None))
    hazards = sorted((each for each in every if each.topic == measures.HAZARDS), key=lambda each: -max(each.values))

    def of(topic: str, unit: object = measures.count) -> list[Measure]:
        rows = [each for each in every if each.topic == topic and each.unit is unit]
        return [each for each in rows if each.pool is None or each.pool in pools[:_MAX_POOLS]]

    def part(shown: int, all_of_them: int, noun: str) -> str:
        return f" ({shown} of {all_of_them:,} {noun})" * (all_of_them > shown)

    some_pools = part(_MAX_POOLS, len(pools), "pools")
    return [
        [
            _Panel("Requests", of(measures.REQUESTS)),
            _Panel(f"Hazards seen{part(_MAX_HAZARDS, len(hazards), 'kinds')}", hazards[:_MAX_HAZARDS]),
            _Panel("Latency", of(measures.LATENCY, measures.seconds)),
        ],
        [
            _Panel(f"Occupancy and hits{some_pools}", of(measures.POOL, measures.share)),
            _Panel(f"Recycling, in slots{some_pools}", of(measures.POOL)),
            _Panel(f"Time to reuse{some_pools}", of(measures.POOL, measures.seconds)),
        ],
    ]


def _paint(side: int, colour: str) -> dict[str, Any]:
    return {"edgecolor": colour, "linewidth": 0.8} | (
        {"facecolor": colour} if side else {"facecolor": "white", "hatch": "/////"}
    )


def _draw(axes: Axes, panel: _Panel) -> None:
    axes.set_title(panel.title, loc="left", fontsize=NORMAL, fontweight="bold", color=INK)
    if not panel.rows:
        axes.text(0, 0.5, "none on record", va="center", fontsize=SMALL, color=FAINT)
        axes.set_axis_off()
        return
    for row, measure in enumerate(panel.rows):
        colour = RED if (measure.topic, measure.name) == (measures.REQUESTS, measures.AFFECTED) else _SLATE
        for side, (value, words) in enumerate(zip(measure.values, measure.worded(), strict=True)):
            place = row + (side - 0.5) * _BAR
            if value:
                axes.barh(place, value, _BAR * 0.85, gid=f"{_SIDES[side]} {measure.name}", **_paint(side, colour))
            text = "not on record" if value is None else words
            axes.annotate(text, (value or 0, place), (3, 0), textcoords="offset points", va="center", size=SMALL - 1)
    longest = max(value or 0 for each in panel.rows for value in each.values)
    axes.set(xlim=(0, 1.2 * (longest or 1)), ylim=(len(panel.rows) - 0.5, -0.5), xticks=[])
    names = [
        label(each.name, 3.2) if each.pool is None else f"{label(each.pool, 1)}: {each.name}" for each in panel.rows
    ]
    axes.set_yticks(range(len(names)), names, fontsize=SMALL)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
