"""A comparison as bar charts, with a pair of bars for each measure."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kvforensics.analysis.api import Comparison
from kvforensics.analysis.views import measures
from kvforensics.analysis.views.comparison import headline
from kvforensics.analysis.views.measures import Measure
from kvforensics.plots.style import FAINT, INK, NORMAL, RED, SMALL, WIDTH, Picture, Style, heading, legend, shorten

_MAX_POOLS = 3
_MAX_HAZARDS = 8
_SIDES = ("BEFORE", "AFTER")
_BAR_HEIGHT = 0.4  # of a row
_ROW_HEIGHT = 0.32  # inches
_TITLE_HEIGHT = 0.4
_SLATE = "#44546a"


class _BarChart(NamedTuple):
    title: str
    rows: list[Measure]

    @property
    def inches(self) -> float:
        return _ROW_HEIGHT * max(len(self.rows), 1)


def plot_comparison(comparison: Comparison) -> Picture:
    """Requests, hazards and latency on the left, and the pools on the right."""
    result = comparison.result
    columns = _charts([measure for measure in measures.side_by_side(result) if measure.values != (None, None)])
    height = 0.8 + max(sum(chart.inches + _TITLE_HEIGHT for chart in column) for column in columns)
    figure = Picture(figsize=(WIDTH, height), layout="constrained")
    halves = figure.add_gridspec(1, 2)
    for half, column in enumerate(columns):
        grid = halves[half].subgridspec(len(column), 1, height_ratios=[chart.inches for chart in column])
        for index, chart in enumerate(column):
            _draw(figure.add_subplot(grid[index]), chart)
    heading(figure, f"{result.outcome.capitalize()}: {headline(result)}")
    legend(figure, [Patch(label=side, **_bar_style(side, _SLATE)) for side in _SIDES])
    return figure


def _charts(rows: list[Measure]) -> list[list[_BarChart]]:
    """For the left and the right. The bars of a chart share a scale, so each chart has one unit."""
    pools = list(dict.fromkeys(row.pool for row in rows if row.pool is not None))
    hazards = sorted((row for row in rows if row.topic == measures.HAZARDS), key=lambda row: -max(row.values))
    shown_pools = [None, *pools[:_MAX_POOLS]]
    some_pools = f" ({_MAX_POOLS} of {len(pools):,} pools)" if len(pools) > _MAX_POOLS else ""
    some_hazards = f" ({_MAX_HAZARDS} of {len(hazards):,} kinds)" if len(hazards) > _MAX_HAZARDS else ""

    def select(topic: str, formatter: object = measures.count) -> list[Measure]:
        return [row for row in rows if row.topic == topic and row.formatter is formatter and row.pool in shown_pools]

    return [
        [
            _BarChart("Requests", select(measures.REQUESTS)),
            _BarChart(f"Hazards seen{some_hazards}", hazards[:_MAX_HAZARDS]),
            _BarChart("Latency", select(measures.LATENCY, measures.seconds)),
        ],
        [
            _BarChart(f"Occupancy and hits{some_pools}", select(measures.POOL, measures.share)),
            _BarChart(f"Recycling, in slots{some_pools}", select(measures.POOL)),
            _BarChart(f"Time to reuse{some_pools}", select(measures.POOL, measures.seconds)),
        ],
    ]


def _bar_style(side: str, colour: str) -> Style:
    fill: Style = {"facecolor": colour} if side == "AFTER" else {"facecolor": "white", "hatch": "/////"}
    return fill | {"edgecolor": colour, "linewidth": 0.8}


def _draw(axes: Axes, chart: _BarChart) -> None:
    axes.set_title(chart.title, loc="left", fontsize=NORMAL, fontweight="bold", color=INK)
    if not chart.rows:
        axes.text(0, 0.5, "none on record", va="center", fontsize=SMALL, color=FAINT)
        axes.set_axis_off()
        return
    for row, measure in enumerate(chart.rows):
        colour = RED if (measure.topic, measure.name) == (measures.REQUESTS, measures.AFFECTED) else _SLATE
        for side, offset, value, words in zip(_SIDES, (-0.5, 0.5), measure.values, measure.formatted(), strict=True):
            y = row + offset * _BAR_HEIGHT
            if value:
                axes.barh(y, value, _BAR_HEIGHT * 0.85, gid=f"{side} {measure.name}", **_bar_style(side, colour))
            text = "not on record" if value is None else words
            axes.annotate(text, (value or 0, y), (3, 0), textcoords="offset points", va="center", size=SMALL - 1)
    longest = max(value or 0 for row in chart.rows for value in row.values) or 1
    axes.set(xlim=(0, 1.2 * longest), ylim=(len(chart.rows) - 0.5, -0.5), xticks=[])
    names = [
        shorten(row.name, 3.2) if row.pool is None else f"{shorten(row.pool, 1)}: {row.name}" for row in chart.rows
    ]
    axes.set_yticks(range(len(names)), names, fontsize=SMALL)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
