"""A pool's occupancy, hit ratio, time from release to reuse, and unscrubbed KV."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.slots.health import PoolHealthHistory
from kvforensics.events.runs import Array
from kvforensics.gateway.values import seconds
from kvforensics.plots import framing
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import (
    FAINT,
    INK,
    NORMAL,
    SMALL,
    WIDTH,
    Picture,
    counting,
    label,
    legend,
    notice,
    time_axis,
)
from kvforensics.plots.texture import UNOBSERVED_DOTS, UNOBSERVED_FILL

# Greys, as colours are the tenants'.
_LAYERS = {
    "held": ("held by a request", "#555555", "none", None),
    "unscrubbed": ("unscrubbed: KV that no request holds, cached or not", "#dddddd", "#777777", "////"),
    "unobserved": ("not observed", UNOBSERVED_FILL, UNOBSERVED_DOTS, "...."),
}
_SHORTEST = 1e-6  # seconds; a logarithmic axis has no 0


def plot_health(capture: Capture, pool: str | None = None) -> Picture:
    """A row for each of up to four pools, or for the one named."""
    scene = Scene(capture)
    used = framing.used_pools(scene) if pool is None else [scene.pool(pool)]
    if not used:
        return notice("No slot of any pool was used in this capture, so there is no health to draw.")
    watched = [capture._health[each.name] for each in used if capture._health[each.name].has_claims]
    if not watched:
        return notice(
            "No allocation or release is on record, so occupancy, hits, reuse and unscrubbed KV are unknown. "
            "A runtime reports them as alloc, share and release events."
        )
    shown = watched[: framing.MAX_POOLS]
    figure = Picture(figsize=(WIDTH, 0.45 + 2.5 * len(shown)), layout="constrained")
    layers: set[str] = set()
    rows = figure.subplots(len(shown), 3, squeeze=False, width_ratios=(2.1, 1.25, 1))
    for (slots, hits, reuse), health in zip(rows, shown, strict=True):
        series, figures = health.over_time(), health.record()
        moments = (seconds(series.time).fillna(0) if scene.clock.timed else series.event).to_numpy() - scene.clock.start
        moments = np.append(moments.clip(0), scene.clock.length)
        series = pd.concat([series, series.tail(1)])
        layers |= _occupancy(slots, health, moments, series, figures.get("peak_occupancy"))
        _hits(hits, moments, series, figures.get("hit_ratio"))
        _reuse(reuse, health, figures.get("median_seconds_to_reuse"))
        for start, stop in scene.unobserved(scene.pools[health.name]):
            _, fill, lines, hatch = _LAYERS["unobserved"]
            slots.axvspan(start, stop, facecolor=fill, edgecolor=lines, hatch=hatch, linewidth=0, zorder=2)
            layers.add("unobserved")
        for axes in (slots, hits):
            axes.set_xlim(0, scene.clock.length)
            time_axis(axes, scene.clock)
        hits.set_xlabel("seconds" if scene.clock.timed else "event number", fontsize=NORMAL)
        for axes in (slots, hits, reuse):
            axes.tick_params(labelsize=SMALL)
            axes.spines[["top", "right"]].set_visible(False)
    keys: list[Artist] = [
        Patch(label=text, facecolor=fill, edgecolor=lines, hatch=hatch, linewidth=0)
        for name, (text, fill, lines, hatch) in _LAYERS.items()
        if name in layers
    ]
    if len(shown) < len(used):
        keys.append(Patch(visible=False, label=f"{len(shown)} of {len(used):,} pools; pool= shows another"))
    legend(figure, keys)
    return figure


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=NORMAL, color=INK)


def _unknown(axes: Axes, title: str, why: str) -> None:
    _title(axes, title)
    axes.text(0.5, 0.5, why, transform=axes.transAxes, ha="center", va="center", fontsize=SMALL, color=FAINT)
    axes.set_axis_off()


def _occupancy(
    axes: Axes, health: PoolHealthHistory, moments: Array, series: pd.DataFrame, peak: float | None
) -> set[str]:
    floor, drawn = np.zeros(len(series)), {"held"}
    for name, (_, fill, lines, hatch) in _LAYERS.items():
        if series[name].any():
            top = floor + series[name].to_numpy()
            axes.fill_between(
                moments, floor, top, step="post", facecolor=fill, edgecolor=lines, hatch=hatch, linewidth=0, gid=name
            )
            floor, drawn = top, drawn | {name}
    axes.set_ylim(0, min(health.size, max(floor.max(initial=0), 1) * 1.1))
    axes.set_ylabel(f"slots, of {health.size:,}", fontsize=NORMAL)
    counting(axes.yaxis)
    _title(
        axes, f"Pool {label(health.name, 2.4, NORMAL)}: peak occupancy {'unknown' if peak is None else _percent(peak)}"
    )
    return drawn


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _hits(axes: Axes, moments: Array, series: pd.DataFrame, ratio: float | None) -> None:
    if ratio is None:
        _unknown(axes, "Hit ratio: unknown", "no prompt's slots were\nobserved in this pool")
        return
    ratios = series.hit_ratio.to_numpy(float, na_value=np.nan)
    axes.step(moments, ratios, where="post", color=INK, linewidth=1.3, clip_on=False, gid="hit ratio")
    axes.set_ylim(-0.02, 1)
    axes.set_ylabel("of prompt tokens so far", fontsize=NORMAL)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _title(axes, f"Hit ratio: {_percent(ratio)}")


def _duration(time: float) -> str:
    scale, unit = (1e6, "µs") if time < 0.9995e-3 else (1e3, "ms") if time < 0.9995 else (1, "s")
    return f"{time:,.0f} s" if time >= 100 else f"{time * scale:.3g} {unit}"


def _reuse(axes: Axes, health: PoolHealthHistory, median: float | None) -> None:
    _, waits, reused = health.census
    if median is None:
        _unknown(
            axes, "Release to reuse", "the events carry no times" if len(waits) else "no slot was seen\nto be reused"
        )
        return
    waits, reused = waits[~np.isnan(waits)].clip(_SHORTEST), reused[~np.isnan(waits)]
    low, high = np.floor(np.log10(waits[0]) - 0.01), np.ceil(np.log10(waits[-1]) + 0.01)
    counts, edges = np.histogram(waits, np.logspace(low, high, 25), weights=reused)
    axes.stairs(counts, edges, fill=True, color="#555555", gid="reuse")
    axes.set(xscale="log", xlim=edges[[0, -1]])
    axes.xaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda time, _: _duration(time)))
    axes.set_xlabel("from release to reuse", fontsize=NORMAL)
    axes.set_ylabel("slots", fontsize=NORMAL)
    counting(axes.yaxis)
    _title(axes, f"Median to reuse: {_duration(median)}")
