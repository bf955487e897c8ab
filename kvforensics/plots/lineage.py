"""A request's slots, position by position, with who held them before it and after."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.requests.stretches import Stretch, stretches
from kvforensics.analysis.results import Party
from kvforensics.events.runs import stretch_starts
from kvforensics.plots import marks, style
from kvforensics.plots.palette import COLOURS, Palette
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import HEADING, INK, NORMAL, SMALL, TEXT_BACKGROUND, WIDTH, Picture
from kvforensics.text import first_few

_Bar = tuple[int, int]  # its first position, and how many
_LANES = ("held before by", "this request", "held next by")
_BAR_HEIGHT = 0.76
_MAX_POOLS = 4
_MIN_WRONG_WIDTH = 1 / 250  # of the axis
_AXIS_INCHES = WIDTH - 1.3


def plot_lineage(capture: Capture, request: str | int) -> Picture:
    """For each pool, three lanes: its slots' earlier holders, the request itself, and their next holders."""
    scene = Scene(capture)
    own = scene.analysis.index.requests[scene.analysis.index.resolve(request)]
    label = style.request_label(own.request, own.tenant, 3, HEADING)
    by_pool: dict[str, list[Stretch]] = defaultdict(list)
    for stretch in stretches(scene.analysis, own.number):
        if stretch.start is not None:
            by_pool[stretch.use.pool].append(stretch)
    if not by_pool:
        return style.notice(f"No write or read by {label} is on record, so there is no lineage to draw.")
    worst = sorted(by_pool, key=lambda pool: not any(map(_is_in_finding, by_pool[pool])))[:_MAX_POOLS]
    shown = {pool: in_pool for pool, in_pool in by_pool.items() if pool in worst}
    length = max(stretch.stop or 0 for in_pool in shown.values() for stretch in in_pool)
    figure = Picture(figsize=(WIDTH, 1.2 + 1.35 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    colours: set[int] = set()
    for axes, (pool, in_pool) in zip(panels, shown.items(), strict=True):
        axes.set_title(_caption(scene, pool, in_pool), loc="left", fontsize=NORMAL, color=INK)
        for lane, bars in enumerate(_lanes(in_pool, Party(own.request, own.tenant), length)):
            colours |= _draw_lane(axes, lane, bars, scene.palette, length)
        for stretch in filter(_is_in_finding, in_pool):
            _mark(axes, stretch, length)
        axes.set_yticks(range(len(_LANES)), _LANES)
        axes.set_ylim(len(_LANES) - 0.45, -0.55)
        style.open_frame(axes)
    panels[-1].set_xlim(0, length)
    panels[-1].set_xlabel("position, in tokens; a blank means that no holder is on record", fontsize=NORMAL)
    style.integer_ticks(panels[-1].xaxis)
    some_pools = f" ({len(shown)} of {len(by_pool)} pools)" if len(shown) < len(by_pool) else ""
    style.heading(figure, f"Who else held the slots of {label}{some_pools}")
    has_wrong = any(_is_in_finding(stretch) for in_pool in shown.values() for stretch in in_pool)
    style.legend(figure, [*scene.palette.legend_entries(colours), *([marks.legend_entry()] if has_wrong else [])])
    return figure


def _lanes(in_pool: list[Stretch], own: Party, length: int) -> list[dict[Party, list[_Bar]]]:
    """A position can have had several slots. That of a finding is drawn, or else the last."""
    numbers: dict[Party | None, int] = {None: 0}
    holders = np.zeros((len(_LANES), length), np.int32)
    for stretch in sorted(in_pool, key=_is_in_finding):
        for piece in stretch.pieces:
            start = piece.position or 0
            column = [[numbers.setdefault(each, len(numbers))] for each in (piece.before, own, piece.after)]
            holders[:, start : start + piece.slots[1] - piece.slots[0]] = column
    parties = list(numbers)
    lanes: list[dict[Party, list[_Bar]]] = [defaultdict(list) for _ in _LANES]
    for lane, row in zip(lanes, holders, strict=True):
        for start, stop in pairwise([*stretch_starts(row).tolist(), length]):
            if holder := parties[row[start]]:
                lane[holder].append((start, stop - start))
    return lanes


def _is_in_finding(stretch: Stretch) -> bool:
    return bool(stretch.use.wrong_in or stretch.use.exposed_in)


def _draw_lane(axes: Axes, lane: int, bars: dict[Party, list[_Bar]], palette: Palette, length: int) -> set[int]:
    """Returns the colours that it used."""
    by_colour: dict[int, list[_Bar]] = defaultdict(list)
    for holder, own_bars in bars.items():
        by_colour[palette.of(holder.request, holder.tenant)] += own_bars
        start, width = max(own_bars, key=lambda bar: bar[1])
        if (inches := width / length * _AXIS_INCHES - 0.15) > 0.4:
            name = style.shorten(holder.request, inches)
            axes.text(
                start + width / 2,
                lane,
                name,
                size=SMALL,
                color=INK,
                ha="center",
                va="center",
                bbox=TEXT_BACKGROUND,
                zorder=4,
            )
    for colour, coloured in by_colour.items():
        axes.broken_barh(coloured, (lane - _BAR_HEIGHT / 2, _BAR_HEIGHT), facecolor=COLOURS[colour])
    return set(by_colour)


def _mark(axes: Axes, stretch: Stretch, length: int) -> None:
    if stretch.start is not None and stretch.stop is not None:
        width = max(stretch.stop - stretch.start, length * _MIN_WRONG_WIDTH)
        bar = (min(stretch.start, length - width), width)
        axes.broken_barh([bar], (1 - _BAR_HEIGHT / 2, _BAR_HEIGHT), gid="wrong", clip_on=False, **marks.OUTLINE)


def _caption(scene: Scene, pool: str, in_pool: list[Stretch]) -> str:
    """Names those who read its KV here, as they need not have held the slots."""
    exposed_in = (scene.analysis.finding(each) for stretch in in_pool for each in stretch.use.exposed_in)
    readers = list(dict.fromkeys(finding.reader for finding in exposed_in))
    names = [style.request_label(each.request, each.tenant, 2, NORMAL) for each in readers]
    read_by = f": read by {first_few(names, 2)}" if names else ""
    return f"pool {style.shorten(pool, 3, NORMAL)}{read_by}"
