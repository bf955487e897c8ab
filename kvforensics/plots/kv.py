"""Stored KV as a heat map. It is as sensitive as the prompt, so nothing draws it unasked."""

from collections.abc import Iterable
from numbers import Integral

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.slots.occupancy import last_writes
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array, covers, expand, union
from kvforensics.plots import marks
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Pool, Scene, span
from kvforensics.plots.style import (
    HEADING,
    NORMAL,
    RED,
    SMALL,
    WIDTH,
    Picture,
    counting,
    heading,
    label,
    legend,
    notice,
)

NOT_STORED = (
    "No raw KV is stored{where}. `kvforensics capture --tensors findings` stores that of the slots in a finding, "
    "and `--tensors all` that of every write. It is as sensitive as the prompt."
)
_DEFAULT_SLOTS, _MAX_SLOTS, _MAX_COLUMNS = 256, 4096, 1024
_NOT_FINITE = "#ff66ff"


def plot_kv(
    capture: Capture, slots: Iterable[int] | None = None, pool: str | None = None, step: int | None = None
) -> Picture:
    """The magnitude of the slots' KV as last stored, up to `step`. A tuple is `(start, stop)`, as for `timeline`.

    By default, the slots of the first finding whose KV is stored, or else the first that are.
    """
    scene, wanted = Scene(capture), None if slots is None else _listed(slots)
    if step is not None and not isinstance(step, Integral):
        raise BadInput(f"a step is a whole number, not {step!r}")
    pools = list(scene.pools.values()) if pool is None else [scene.pool(pool)]
    pools = [each for each in pools if each.part.results.pools[each.number].tensors]
    if not pools:
        return notice(NOT_STORED.format(where=" in this capture" if pool is None else " for this pool"))
    place = max(pools, key=lambda each: len(scene.boxes[each.name]) > 0)
    stored = capture.tensors[capture.tensors.pool == place.name]
    stored = stored if step is None else stored[stored.step <= step]
    if stored.empty:
        raise BadInput(f"no KV is stored by step {step}; `.tensors` lists what is")
    stored_at = np.zeros(place.size, np.int64)
    for runs, event in zip(stored.slots, stored.event, strict=True):
        stored_at[expand(np.array(runs))] = event
    chosen = _default(scene, place, stored_at) if wanted is None else wanted
    values = capture.kv(chosen, place.name, step)

    figure = Picture(figsize=(WIDTH, 5), layout="constrained")
    strip, axes = figure.subplots(1, 2, sharey=True, width_ratios=(1, 45))
    keys = _heat(axes, values) + _writers(strip, scene, place, chosen, stored_at[chosen])
    strip.set_ylabel("slot", fontsize=NORMAL)
    counting(strip.yaxis)
    strip.yaxis.set_major_formatter(
        FuncFormatter(lambda row, _: f"{chosen[int(row)]:,}" if 0 <= row < len(chosen) else "")
    )
    strip.set_ylim(-0.5, len(chosen) - 0.5)
    for each in (strip, axes):
        each.tick_params(labelsize=SMALL)
    name, total = label(place.name, 3, HEADING), np.count_nonzero(stored_at)
    heading(figure, f"Raw KV in pool {name}: {len(chosen):,} of {total:,} stored slots, in {values.dtype}")
    legend(figure, keys or [Patch(visible=False, label="no request wrote these slots")])
    return figure


def _listed(slots: Iterable[int]) -> Array:
    if isinstance(slots, tuple):
        slots = range(*map(int, span("slots", slots, whole_numbers=True)))
    listed = (
        [each for each, _ in zip(slots, range(_MAX_SLOTS + 1), strict=False)] if isinstance(slots, Iterable) else []
    )
    if not 0 < len(listed) <= _MAX_SLOTS or not all(
        isinstance(each, Integral) and 0 <= each < 2**62 for each in listed
    ):
        raise BadInput(f"slots must be (start, stop), or a list or range, of 1 to {_MAX_SLOTS:,} slots")
    return np.unique(listed)


def _default(scene: Scene, pool: Pool, stored_at: Array) -> Array:
    for finding in scene.findings:
        if pool.name in finding["pools"] and stored_at[its := expand(np.array(finding["slots"]))].any():
            chosen: Array = its[stored_at[its] > 0][:_DEFAULT_SLOTS]
            return chosen
    return np.flatnonzero(stored_at)[:_DEFAULT_SLOTS]


def _heat(axes: Axes, values: Array) -> list[Artist]:
    """A cell has the largest of the values that it stands for, so that no outlier or NaN is averaged away."""
    layers, size = values.shape[1] if values.ndim > 2 else 0, values[0].size
    starts = np.arange(0, size, -(-size // _MAX_COLUMNS))
    with np.errstate(invalid="ignore"):
        cells = np.array([np.maximum.reduceat(abs(row.ravel().astype(np.float32)), starts) for row in values])
    ordinary = cells[np.isfinite(cells) & (cells > 0)]
    low, high = (np.percentile(ordinary, 1), ordinary.max()) if len(ordinary) else (0.1, 1)
    colours = matplotlib.colormaps["cividis"].with_extremes(bad=_NOT_FINITE)
    image = axes.imshow(
        np.ma.masked_invalid(cells).clip(low),
        colours,
        LogNorm(low, max(high, low * 10)),
        aspect="auto",
        interpolation="nearest" if len(values) <= 512 else "antialiased",
        origin="lower",
        extent=(-0.5, (layers or size) - 0.5, -0.5, len(values) - 0.5),
    )
    axes.set_xlabel(f"layer, each with {size // layers:,} values" if layers else "value in the slot", fontsize=NORMAL)
    counting(axes.xaxis)
    if 1 < layers <= 40:
        axes.vlines(np.arange(1, layers) - 0.5, -0.5, len(values) - 0.5, color="white", linewidth=0.5)
    bar = axes.figure.colorbar(image, ax=axes, pad=0.015, aspect=35, format="{x:g}")
    bar.set_label(
        "magnitude" + f", the largest of {starts[1]:,} values" * (len(starts) < size) if size > 1 else "magnitude",
        fontsize=NORMAL,
    )
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    bar.ax.tick_params(labelsize=SMALL)
    return [] if np.isfinite(cells).all() else [Patch(facecolor=_NOT_FINITE, label="NaN or infinite")]


def _writers(strip: Axes, scene: Scene, pool: Pool, slots: Array, seqs: Array) -> list[Artist]:
    """Whose KV each slot held when it was stored, and whether a finding read that."""
    writers = last_writes(pool.trail, slots, seqs)[0].clip(0)
    colours = scene.palette.by_number(pool.part, writers)
    image = np.where(writers[:, None] > 0, to_rgba_array(COLOURS)[colours], 1)[:, None]
    strip.imshow(image, aspect="auto", origin="lower", interpolation="nearest", extent=(0, 1, -0.5, len(slots) - 0.5))
    strip.set_xticks([0.5], ["writer"])
    read = np.zeros(len(slots), np.bool_)
    for finding in pool.part.results.findings.values():
        if finding.pool == pool.number:
            read |= (writers == finding.writer) & covers(union(finding.slots), slots)
    for start, stop in np.flatnonzero(np.diff(read, prepend=False, append=False)).reshape(-1, 2).tolist():
        strip.axhspan(
            start - 0.5, stop - 0.5, facecolor="none", edgecolor=RED, hatch="xx", linewidth=1.8, clip_on=False, zorder=3
        )
    return scene.palette.entries(colours[writers > 0].tolist()) + [marks.entry()] * bool(read.any())
