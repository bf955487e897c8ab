"""The reuse timeline: slots against time, coloured by whose KV they hold."""

from datetime import datetime, timezone
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from kvforensics.analysis import occupancy
from kvforensics.analysis.capture import Capture
from kvforensics.analysis.occupancy import GARBAGE, IN_USE, LEFT_OVER, NOT_KNOWN, RESERVED, Axis, Grid
from kvforensics.analysis.part import Part
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array, to_runs
from kvforensics.plots.style import OTHERS, RED, Picture, assign_colours, label

Record = dict[str, Any]

_ROWS, _COLUMNS = 480, 1100
_MAX_POOLS = 4
_MAX_CAPTIONS = 8
_PALE = 0.72
_PLAIN = {
    RESERVED: ("#e6e6e6", "held, nothing written"),
    NOT_KNOWN: ("#b5b0a3", "not observed"),
    GARBAGE: ("#000000", "garbage"),
}


def timeline(capture: Capture, pool: str | None = None, slots: tuple[int, int] | None = None) -> Picture:
    """Draw up to four pools, those with findings first, or the one named. `slots` is a `[start, stop)` to zoom to."""
    findings = capture._summary["findings"]
    used = [(part, number) for part in capture._parts for number, each in part.results.pools.items() if each.high]
    with_findings = {each["pool"] for each in findings}
    used.sort(key=lambda each: each[0].pool_names[each[1]] not in with_findings)
    shown = used[:_MAX_POOLS] if pool is None else [capture._pool(pool)]
    if slots is not None and not 0 <= slots[0] < slots[1]:
        raise BadInput("slots must be (start, stop), with 0 <= start < stop")
    figure = Picture(figsize=(11.5, 1.4 + 3.6 * max(1, len(shown)) ** 0.8), layout="constrained")
    if not shown:
        figure.text(0.5, 0.5, "No slot of any pool was used in this capture.", ha="center")
        return figure

    colours = _Colours(capture)
    panels = dict(zip(shown, figure.subplots(len(shown), squeeze=False)[:, 0], strict=True))
    states: set[int] = set()
    for part in dict.fromkeys(part for part, _ in shown):
        along = occupancy.axis(part)
        ranges = {number: _range(part, number, slots) for each, number in shown if each is part}
        for number, grid in occupancy.sample(part, ranges, along, _ROWS, _COLUMNS).items():
            axes = panels[part, number]
            _draw_pool(axes, part, number, grid, along, colours)
            taken = _mark_findings(axes, [each for each in findings if part.pool_names[number] in each["pools"]], along)
            _name_requests(axes, part, grid, taken)
            states |= set(np.unique(grid.states).tolist())
    if pool is None and len(used) > len(shown):
        figure.suptitle(f"{len(shown)} of {len(used)} pools; pass pool= for another", fontsize=9)
    _legend(figure, colours, states, bool(findings))
    return figure


def _range(part: Part, number: int, slots: tuple[int, int] | None) -> tuple[int, int]:
    pool = part.results.pools[number]
    if slots is None:
        return (pool.low, pool.high) if pool.high > pool.low else (0, pool.info["slots"])
    if slots[0] >= pool.info["slots"]:
        raise BadInput(f"pool {part.pool_names[number]!r} has only {pool.info['slots']} slots; zoom to some of those")
    return slots[0], min(slots[1], pool.info["slots"])


class _Colours:
    """By tenant or, where none is known, by request. Those in findings come first, so they always get a colour."""

    def __init__(self, capture: Capture) -> None:
        requests = capture._requests
        self.noun = "tenant" if any(each["tenant"] is not None for each in requests) else "request"
        involved = [who for each in capture._summary["findings"] for who in (each["writer"], each["reader"]) if who]
        self.by_name = assign_colours(who[self.noun] for who in [*involved, *requests] if who[self.noun] is not None)
        self.has_others = any(each[self.noun] not in self.by_name for each in requests)

    def of(self, part: Part, request: int) -> tuple[float, float, float]:
        name = part.tenant(request) if self.noun == "tenant" else part.name(request)
        return to_rgb(OTHERS if name is None else self.by_name.get(name, OTHERS))


def _image(part: Part, grid: Grid, colours: _Colours) -> Array:
    rows = np.arange(_ROWS) * len(grid.states) // _ROWS
    states, writers = grid.states[rows], grid.writers[rows]
    distinct, which = np.unique(writers, return_inverse=True)
    own = np.array([colours.of(part, writer) for writer in distinct.tolist()])[which.reshape(writers.shape)]
    stripes = (np.arange(_COLUMNS) - np.arange(_ROWS)[:, None]) % 12 < 2
    image = np.ones((*states.shape, 3))
    image[states == IN_USE] = own[states == IN_USE]
    left = states == LEFT_OVER
    image[left] = own[left] + (1 - own[left]) * np.where(stripes[left], 0.25, _PALE)[:, None]
    for state, (colour, _) in _PLAIN.items():
        image[states == state] = to_rgb(colour)
    # A thin line between two requests of one colour.
    image[1:][
        (writers[1:] != writers[:-1])
        & (states[1:] == IN_USE)
        & (states[:-1] == IN_USE)
        & (len(grid.states) < _ROWS / 2)
    ] = 1
    return image


def _draw_pool(axes: Axes, part: Part, number: int, grid: Grid, along: Axis, colours: _Colours) -> None:
    width = along.stop - along.start
    axes.imshow(_image(part, grid, colours), origin="lower", aspect="auto", extent=(0, width, grid.low, grid.high))
    info = part.results.pools[number].info
    title = f"Pool {label(part.pool_names[number])}: {info['slots']:,} slots in pages of {info['page']}"
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    since = datetime.fromtimestamp(along.start, timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
    axes.set_xlabel(f"seconds since {since} UTC" if along.timed else "event number")
    axes.set_ylabel("slot")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    axes.set(xlim=(0, width), ylim=(grid.low, grid.high))


def _mark_findings(axes: Axes, findings: list[Record], along: Axis) -> list[Rectangle]:
    """Outline every finding, no smaller than can be seen, and caption the first few beside the plot."""
    (_, width), (low, high) = axes.get_xlim(), axes.get_ylim()
    boxes: list[Rectangle] = []
    captions: list[tuple[float, float, Record]] = []
    for finding in findings:
        start, stop = (
            (finding[end]["time" if along.timed else "event"] or along.start) - along.start
            for end in ("first_read", "last_read")
        )
        wide, runs = max(stop - start, width / 150), [run for run in finding["slots"] if run[0] < high and run[1] > low]
        boxes += [Rectangle((start, bottom), wide, max(top - bottom, (high - low) / 200)) for bottom, top in runs]
        if runs and len(captions) < _MAX_CAPTIONS:
            captions.append(((max(runs[0][0], low) + min(runs[0][1], high)) / 2, start + wide, finding))
    axes.add_collection(
        PatchCollection(boxes, facecolor="none", edgecolor=RED, linewidth=1.8, hatch="xx"), autolim=False
    )

    floor = 0.0
    for index, (slot, moment, finding) in enumerate(sorted(captions, key=lambda each: each[0])):
        spacing = 1 / (_MAX_CAPTIONS + 0.5)
        floor = min(
            max(floor + spacing * (1 if index else 0.5), (slot - low) / (high - low)),
            1 - spacing * (len(captions) - index - 0.5),
        )
        whose = label(finding["writer"]["request"]) if finding["writer"] else "wrong KV"
        whose = "its own KV" if finding["writer_number"] == finding["reader_number"] else whose
        axes.annotate(
            f"{finding['id']}  {finding['cause']}\n{label(finding['reader']['request'])} read {whose}",
            (min(moment, width), slot),
            (1.025, floor),
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            color=RED,
            parse_math=False,
            arrowprops={"arrowstyle": "-", "color": RED, "linewidth": 0.7, "relpos": (0, 0.5)},
        )
    return boxes


def _name_requests(axes: Axes, part: Part, grid: Grid, taken: list[Rectangle]) -> None:
    """Write each request's id on its KV, where it fits."""
    (_, width), rows = axes.get_xlim(), len(grid.states)
    free = np.where(np.isin(grid.states, (IN_USE, LEFT_OVER)), grid.writers, 0)
    for box in taken:
        bottom, top = (int((slot - grid.low) / (grid.high - grid.low) * rows) for slot in box.get_bbox().intervaly)
        left, right = (int(moment / width * _COLUMNS) for moment in box.get_bbox().intervalx)
        free[max(bottom, 0) : top + 1, max(left, 0) : right + 1] = 0
    writers, areas = np.unique(free[free != 0], return_counts=True)
    for writer in writers[np.argsort(-areas)][:40].tolist():
        text, own = label(part.name(writer)), free == writer
        needed = 9 * len(text) + 14
        first = int(own.any(axis=0).argmax())
        for column in range(first, _COLUMNS - needed, 8):
            runs = to_runs(np.flatnonzero(own[:, column : column + needed].all(axis=1)))
            tall = runs[(runs[:, 1] - runs[:, 0]) / rows > 0.06]
            if len(tall):
                slot = grid.low + tall[0].mean() / rows * (grid.high - grid.low)
                backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.2}
                axes.text(
                    (column + 7) / _COLUMNS * width, slot, text, fontsize=8, va="center", bbox=backing, parse_math=False
                )
                break


def _legend(figure: Picture, colours: _Colours, states: set[int], has_findings: bool) -> None:
    entries = [
        Patch(facecolor=colour, label=f"{colours.noun} {label(name)}") for name, colour in colours.by_name.items()
    ]
    if colours.has_others:
        entries.append(Patch(facecolor=OTHERS, label=f"other or unknown {colours.noun}"))
    entries.append(
        Patch(facecolor="#dddddd", edgecolor="#777777", hatch="////", linewidth=0, label="left over after release")
    )
    entries += [Patch(facecolor=colour, label=text) for state, (colour, text) in _PLAIN.items() if state in states]
    if has_findings:
        entries.append(Patch(facecolor="none", edgecolor=RED, hatch="xxx", linewidth=1.5, label="bad read"))
    legend = figure.legend(
        handles=entries,
        loc="outside lower center",
        ncols=min(len(entries), 6 if len(entries) <= 6 else 5),
        frameon=False,
        fontsize=9,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
