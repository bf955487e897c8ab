"""Stored KV as a heat map. It is as sensitive as the prompt, so nothing draws it unasked."""

import math
from collections.abc import Iterable
from itertools import islice
from numbers import Integral

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.slots.tensors import kv, tensor_events
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array, covers, expand, to_runs, union
from kvforensics.plots import marks, style
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Scene, ScenePool, parse_limits
from kvforensics.plots.style import HEADING, NORMAL, SMALL, WIDTH, Picture

_NOT_STORED = (
    "No raw KV is stored {where}. `kvforensics capture --tensors findings` stores that of the slots in a finding, "
    "and `--tensors all` that of every write. It is as sensitive as the prompt."
)
_DEFAULT_SLOTS = 256
_MAX_SLOTS = 4096
_MAX_COLUMNS = 1024
_NOT_FINITE = "#ff66ff"


def plot_kv(
    capture: Capture, slots: Iterable[int] | None = None, pool: str | None = None, step: int | None = None
) -> Picture:
    """The magnitude of the slots' KV as last stored, up to `step`. A tuple is `(start, stop)`, as for `timeline`.

    By default, the slots of the first finding whose KV is stored, or else the first that are.
    """
    scene = Scene(capture)
    wanted = None if slots is None else _parse_slots(slots)
    if step is not None and not isinstance(step, Integral):
        raise BadInput(f"a step is a whole number, not {step!r}")
    pools = list(scene.pools.values()) if pool is None else [scene.pool(pool)]
    pools = [candidate for candidate in pools if candidate.result.tensors]
    if not pools:
        return style.notice(_NOT_STORED.format(where="in this capture" if pool is None else "for this pool"))
    shown = max(pools, key=lambda candidate: len(scene.boxes[candidate.name]) > 0)
    stored_at = np.zeros(shown.size, np.int64)  # for each slot, the last event that has its KV
    for event in tensor_events(shown.stream):
        if event.pool == shown.number and (step is None or event.step <= step):
            stored_at[expand(event.runs)] = event.seq
    if not stored_at.any():
        raise BadInput(f"no KV is stored by step {step}; `.tensors` lists what is")
    chosen = _default_slots(scene, shown, stored_at) if wanted is None else wanted
    values = kv(shown.stream, shown.number, chosen, step)

    figure = Picture(figsize=(WIDTH, 5), layout="constrained")
    strip, axes = figure.subplots(1, 2, sharey=True, width_ratios=(1, 45))
    entries = _draw_heat_map(axes, values) + _draw_writers(strip, scene, shown, chosen, stored_at[chosen])
    strip.set_ylabel("slot", fontsize=NORMAL)
    style.integer_ticks(strip.yaxis)
    strip.yaxis.set_major_formatter(
        FuncFormatter(lambda row, _: f"{chosen[int(row)]:,}" if 0 <= row < len(chosen) else "")
    )
    strip.set_ylim(-0.5, len(chosen) - 0.5)
    strip.tick_params(labelsize=SMALL)
    axes.tick_params(labelsize=SMALL)
    how_many = f"{len(chosen):,} of {np.count_nonzero(stored_at):,} stored slots"
    style.heading(figure, f"Raw KV in pool {style.shorten(shown.name, 3, HEADING)}: {how_many}, in {values.dtype}")
    style.legend(figure, entries or [Patch(visible=False, label="no request wrote these slots")])
    return figure


def _parse_slots(slots: Iterable[int]) -> Array:
    if isinstance(slots, tuple):
        slots = range(*map(int, parse_limits("slots", slots, whole_numbers=True)))
    listed = list(islice(slots, _MAX_SLOTS + 1)) if isinstance(slots, Iterable) else []
    valid = all(isinstance(slot, Integral) and 0 <= slot < 2**62 for slot in listed)
    if not valid or not 0 < len(listed) <= _MAX_SLOTS:
        raise BadInput(f"slots must be (start, stop), or a list or range, of 1 to {_MAX_SLOTS:,} slots")
    return np.unique(listed)


def _default_slots(scene: Scene, pool: ScenePool, stored_at: Array) -> Array:
    for finding in scene.findings:
        if pool.name in finding.pools:
            slots = expand(np.array(finding.slots))
            stored: Array = slots[stored_at[slots] > 0]
            if len(stored):
                return stored[:_DEFAULT_SLOTS]
    return np.flatnonzero(stored_at)[:_DEFAULT_SLOTS]


def _draw_heat_map(axes: Axes, values: Array) -> list[Artist]:
    """A cell has the largest of the values that it stands for, so that no outlier or NaN is averaged away."""
    layers = values.shape[1] if values.ndim > 2 else 0
    size = values[0].size
    values_per_cell = math.ceil(size / _MAX_COLUMNS)
    starts = np.arange(0, size, values_per_cell)
    with np.errstate(invalid="ignore"):
        cells = np.array([np.maximum.reduceat(abs(row.ravel().astype(np.float32)), starts) for row in values])
    ordinary = cells[np.isfinite(cells) & (cells > 0)]
    low, high = (np.percentile(ordinary, 1), ordinary.max()) if len(ordinary) else (0.1, 1)
    image = axes.imshow(
        np.ma.masked_invalid(cells).clip(low),
        matplotlib.colormaps["cividis"].with_extremes(bad=_NOT_FINITE),
        LogNorm(low, max(high, low * 10)),
        aspect="auto",
        interpolation="nearest" if len(values) <= 512 else "antialiased",
        origin="lower",
        extent=(-0.5, (layers or size) - 0.5, -0.5, len(values) - 0.5),
    )
    axes.set_xlabel(f"layer, each with {size // layers:,} values" if layers else "value in the slot", fontsize=NORMAL)
    style.integer_ticks(axes.xaxis)
    if 1 < layers <= 40:
        axes.vlines(np.arange(1, layers) - 0.5, -0.5, len(values) - 0.5, color="white", linewidth=0.5)
    bar = axes.figure.colorbar(image, ax=axes, pad=0.015, aspect=35, format="{x:g}")
    pooling = f", the largest of {values_per_cell:,} values" if values_per_cell > 1 else ""
    bar.set_label(f"magnitude{pooling}", fontsize=NORMAL)
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    bar.ax.tick_params(labelsize=SMALL)
    return [] if np.isfinite(cells).all() else [Patch(facecolor=_NOT_FINITE, label="NaN or infinite")]


def _draw_writers(strip: Axes, scene: Scene, pool: ScenePool, slots: Array, seqs: Array) -> list[Artist]:
    """Whose KV each slot held when it was stored, and whether a finding read that."""
    writers = pool.log.last_writes(slots, seqs)[0].clip(0)
    colours = scene.palette.by_number(pool.stream, writers)
    image = np.where(writers[:, None] > 0, to_rgba_array(COLOURS)[colours], 1)[:, None]
    strip.imshow(image, aspect="auto", origin="lower", interpolation="nearest", extent=(0, 1, -0.5, len(slots) - 0.5))
    strip.set_xticks([0.5], ["writer"])
    wrongly_read = np.zeros(len(slots), np.bool_)
    for finding in pool.stream.results.findings.values():
        if finding.pool == pool.number:
            wrongly_read |= (writers == finding.writer) & covers(union(finding.slots), slots)
    for start, stop in to_runs(np.flatnonzero(wrongly_read)).tolist():
        strip.axhspan(start - 0.5, stop - 0.5, clip_on=False, **marks.OUTLINE)
    entries = scene.palette.legend_entries(colours[writers > 0].tolist())
    return [*entries, marks.legend_entry()] if wrongly_read.any() else entries
