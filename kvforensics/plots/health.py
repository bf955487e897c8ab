"""A pool's occupancy, hit ratio, time from release to reuse, and unscrubbed KV."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.slots.census import Census
from kvforensics.analysis.slots.health import HealthFigures, pool_health
from kvforensics.events.runs import Array
from kvforensics.gateway.values import seconds
from kvforensics.plots import framing, style
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import FAINT, INK, NORMAL, SMALL, WIDTH, Picture, Style
from kvforensics.plots.texture import LEFT_OVER_STYLE, UNOBSERVED_STYLE

# Greys, as colours are the tenants'.
_LAYERS: dict[str, tuple[str, Style]] = {
    "held": ("held by a request", {"facecolor": "#555555", "edgecolor": "none", "linewidth": 0}),
    "unscrubbed": ("unscrubbed: KV that no request holds, cached or not", LEFT_OVER_STYLE),
    "unobserved": ("not observed", UNOBSERVED_STYLE),
}
_MIN_WAIT = 1e-6  # seconds; a logarithmic axis has no 0


def plot_health(capture: Capture, pool: str | None = None) -> Picture:
    """A row for each of up to four pools, or for the one named."""
    scene = Scene(capture)
    pools = scene.used_pools if pool is None else [scene.pool(pool)]
    if not pools:
        return style.notice("No slot of any pool was used in this capture, so there is no health to draw.")
    shown = [candidate for candidate in pools if candidate.result.has_claims][: framing.MAX_POOLS]
    if not shown:
        return style.notice(
            "No allocation or release is on record, so occupancy, hits, reuse and unscrubbed KV are unknown. "
            "A runtime reports them as alloc, share and release events."
        )
    clock = scene.clock
    figure = Picture(figsize=(WIDTH, 0.45 + 2.5 * len(shown)), layout="constrained")
    layers = {"held"}
    rows = figure.subplots(len(shown), 3, squeeze=False, width_ratios=(2.1, 1.25, 1))
    for (slot_axes, hit_axes, reuse_axes), shown_pool in zip(rows, shown, strict=True):
        health = pool_health(scene.analysis)[shown_pool.name]
        figures = health.figures()
        series = health.over_time()
        moments = (seconds(series.time).fillna(0) if clock.timed else series.event).to_numpy() - clock.start
        # The last values hold until the end of the axis.
        moments = np.append(moments.clip(0), clock.length)
        series = pd.concat([series, series.tail(1)])
        layers |= _draw_occupancy(slot_axes, figures, moments, series)
        _draw_hits(hit_axes, figures.hit_ratio, moments, series)
        _draw_reuse(reuse_axes, figures.median_seconds_to_reuse, health.census)
        for start, stop in scene.unobserved(shown_pool):
            slot_axes.axvspan(start, stop, zorder=2, **UNOBSERVED_STYLE)
            layers.add("unobserved")
        for axes in (slot_axes, hit_axes):
            axes.set_xlim(0, clock.length)
            style.time_axis(axes, clock)
        hit_axes.set_xlabel("seconds" if clock.timed else "event number", fontsize=NORMAL)
    for axes in rows.flat:
        style.open_frame(axes)
    entries: list[Artist] = [Patch(label=text, **fill) for name, (text, fill) in _LAYERS.items() if name in layers]
    if len(shown) < len(pools):
        entries.append(Patch(visible=False, label=f"{len(shown)} of {len(pools):,} pools; pool= shows another"))
    style.legend(figure, entries)
    return figure


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=NORMAL, color=INK)


def _draw_unknown(axes: Axes, title: str, why: str) -> None:
    _title(axes, title)
    axes.text(0.5, 0.5, why, transform=axes.transAxes, ha="center", va="center", fontsize=SMALL, color=FAINT)
    axes.set_axis_off()


def _draw_occupancy(axes: Axes, figures: HealthFigures, moments: Array, series: pd.DataFrame) -> set[str]:
    """Returns the layers that it drew."""
    drawn = [name for name in _LAYERS if series[name].any()]
    floor = np.zeros(len(series))
    for name in drawn:
        top = floor + series[name].to_numpy()
        axes.fill_between(moments, floor, top, step="post", gid=name, **_LAYERS[name][1])
        floor = top
    axes.set_ylim(0, min(figures.slots, max(floor.max(initial=0), 1) * 1.1))
    axes.set_ylabel(f"slots, of {figures.slots:,}", fontsize=NORMAL)
    style.integer_ticks(axes.yaxis)
    peak = "unknown" if figures.peak_occupancy is None else _percent(figures.peak_occupancy)
    _title(axes, f"Pool {style.shorten(figures.pool, 2.4, NORMAL)}: peak occupancy {peak}")
    return set(drawn)


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _draw_hits(axes: Axes, ratio: float | None, moments: Array, series: pd.DataFrame) -> None:
    if ratio is None:
        _draw_unknown(axes, "Hit ratio: unknown", "no prompt's slots were\nobserved in this pool")
        return
    ratios = series.hit_ratio.to_numpy(float, na_value=np.nan)
    axes.step(moments, ratios, where="post", color=INK, linewidth=1.3, clip_on=False, gid="hit ratio")
    axes.set_ylim(-0.02, 1)
    axes.set_ylabel("of prompt tokens so far", fontsize=NORMAL)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _title(axes, f"Hit ratio: {_percent(ratio)}")


def _duration(time: float) -> str:
    if time < 0.9995e-3:
        return f"{time * 1e6:.3g} µs"
    if time < 0.9995:
        return f"{time * 1e3:.3g} ms"
    return f"{time:.3g} s" if time < 100 else f"{time:,.0f} s"


def _draw_reuse(axes: Axes, median: float | None, census: Census) -> None:
    if median is None:
        why = "the events carry no times" if len(census.waits) else "no slot was seen\nto be reused"
        _draw_unknown(axes, "Release to reuse", why)
        return
    timed = ~np.isnan(census.waits)
    waits = census.waits[timed].clip(_MIN_WAIT)
    bins = np.logspace(np.floor(np.log10(waits[0]) - 0.01), np.ceil(np.log10(waits[-1]) + 0.01), 25)
    counts, edges = np.histogram(waits, bins, weights=census.reused[timed])
    axes.stairs(counts, edges, fill=True, color="#555555", gid="reuse")
    axes.set(xscale="log", xlim=edges[[0, -1]])
    axes.xaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda time, _: _duration(time)))
    axes.set_xlabel("from release to reuse", fontsize=NORMAL)
    axes.set_ylabel("slots", fontsize=NORMAL)
    style.integer_ticks(axes.yaxis)
    _title(axes, f"Median to reuse: {_duration(median)}")
