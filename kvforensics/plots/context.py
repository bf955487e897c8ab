"""A request's context, position by position, coloured by who wrote it."""

from collections import Counter, defaultdict

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.requests.context import RIGHT, UNVERIFIED, WRONG, ContextRun, context_runs
from kvforensics.plots import marks, style
from kvforensics.plots.palette import COLOURS, Palette
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import FAINT, HEADING, NORMAL, RED, SMALL, WIDTH, Picture, Style
from kvforensics.plots.texture import UNOBSERVED_STYLE
from kvforensics.text import counted, first_few

Lane = tuple[str, list[ContextRun]]  # its label, and its runs

_MAX_POOLS = 6
_MAX_LANES = 10
_MIN_WRONG_WIDTH = 1 / 250  # of the axis
_COPIED_STYLE: Style = {"facecolor": FAINT, "edgecolor": "white", "hatch": "||", "linewidth": 0}


def plot_context(capture: Capture, request: str | int) -> Picture:
    """For each pool that the request read, a lane for each writer."""
    scene = Scene(capture)
    reader = scene.analysis.index.requests[scene.analysis.index.resolve(request)]
    reader_label = style.request_label(reader.request, reader.tenant, 3, HEADING)
    runs = context_runs(scene.analysis, reader.number)
    if not runs:
        return style.notice(f"No read by {reader_label} is on record, so there is no context to draw.")
    by_pool = defaultdict(list)
    for run in runs:
        by_pool[run.pool].append(run)
    worst = sorted(by_pool, key=lambda pool: not _any_wrong(by_pool[pool]))[:_MAX_POOLS]
    shown = {pool: _lanes(pool_runs) for pool, pool_runs in by_pool.items() if pool in worst}
    heights = [0.3 + 0.36 * len(lanes) for lanes in shown.values()]
    figure = Picture(figsize=(WIDTH, 1.25 + sum(heights) + 0.15 * len(heights)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    length = max(run.stop for run in runs)
    colours: set[int] = set()
    for axes, (pool, lanes) in zip(panels, shown.items(), strict=True):
        axes.set_title(f"pool {style.shorten(pool, 4, NORMAL)}", loc="left", fontsize=NORMAL, color=FAINT)
        for height, (_, lane_runs) in enumerate(lanes):
            colours |= _draw_lane(axes, height, lane_runs, scene.palette, length)
        axes.set_yticks(range(len(lanes)), [label for label, _ in lanes])
        axes.set_ylim(len(lanes) - 0.45, -0.55)
        style.open_frame(axes)
        if 0 < reader.prompt_length < length:
            axes.axvline(reader.prompt_length, color=FAINT, linewidth=0.8, linestyle=":")
    panels[-1].set_xlim(0, length)
    panels[-1].set_xlabel(f"position, in tokens; the prompt has {reader.prompt_length:,}", fontsize=NORMAL)
    style.integer_ticks(panels[-1].xaxis)
    some_pools = f" ({len(shown)} of {len(by_pool)} pools)" if len(shown) < len(by_pool) else ""
    style.heading(figure, f"Who wrote the KV that {reader_label} read{some_pools}")
    entries = scene.palette.legend_entries(colours)
    if any(run.copied and run.status == RIGHT for run in runs):
        entries.append(Patch(label="copied or transferred", **_COPIED_STYLE))
    if any(run.status == UNVERIFIED for run in runs):
        entries.append(Patch(label="unverified", **UNOBSERVED_STYLE))
    if _any_wrong(runs):
        entries.append(marks.legend_entry())
    style.legend(figure, entries)
    return figure


def _any_wrong(runs: list[ContextRun]) -> bool:
    return any(run.status == WRONG for run in runs)


def _lanes(runs: list[ContextRun]) -> list[Lane]:
    """The reader's own KV first, then the writers of wrong KV. If there are too many, the rest share the last lane."""
    by_writer = defaultdict(list)
    for run in sorted(runs, key=lambda run: (not run.own, run.status != WRONG)):
        by_writer[run.writer_number].append(run)
    lanes = [(_writer_label(writer_runs[0]), writer_runs) for writer_runs in by_writer.values()]
    if len(lanes) > _MAX_LANES:
        rest = lanes[_MAX_LANES - 1 :]
        lanes[_MAX_LANES - 1 :] = [(f"{len(rest):,} others", [run for _, lane_runs in rest for run in lane_runs])]
    return lanes


def _writer_label(run: ContextRun) -> str:
    if run.own:
        return "itself"
    return "no known request" if run.writer is None else style.request_label(run.writer, run.writer_tenant, 1.5)


def _draw_lane(axes: Axes, height: int, runs: list[ContextRun], palette: Palette, length: int) -> set[int]:
    """Returns the colours that it used."""
    bars = defaultdict(list)  # by what decides their look
    for run in runs:
        colour = None if run.writer is None else palette.of(run.writer, run.writer_tenant)
        width = max(run.stop - run.start, length * _MIN_WRONG_WIDTH if run.status == WRONG else 0)
        bars[colour, run.status, run.copied].append((min(run.start, length - width), width))
    for (colour, status, copied), spans in bars.items():
        bar_style: Style = {"facecolor": "white" if colour is None else COLOURS[colour]}
        if status == WRONG:
            bar_style = marks.OUTLINE | bar_style | {"clip_on": False}
        elif status == UNVERIFIED:
            bar_style = UNOBSERVED_STYLE
        elif copied:
            bar_style = _COPIED_STYLE | bar_style
        axes.broken_barh(spans, (height - 0.36, 0.72), gid=status, **bar_style)
    ink = RED if _any_wrong(runs) else FAINT
    axes.text(1.012, height, _totals(runs), color=ink, transform=axes.get_yaxis_transform(), va="center", size=SMALL)
    return {colour for colour, status, _ in bars if colour is not None and status != UNVERIFIED}


def _totals(runs: list[ContextRun]) -> str:
    tokens: Counter[str] = Counter()
    for run in runs:
        tokens[run.status] += run.stop - run.start
    text = ", ".join(f"{counted(count, 'token')} {status}" for status, count in tokens.items())
    findings = list(dict.fromkeys(finding for run in runs for finding in run.findings))
    return f"{text}\n{first_few(findings, 3)}" if findings else text
