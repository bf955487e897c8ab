"""A request's context, position by position, coloured by who wrote it."""

from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.requests.context import RIGHT, UNVERIFIED, WRONG
from kvforensics.analysis.views.wording import counted
from kvforensics.events.model import Record
from kvforensics.plots import marks
from kvforensics.plots.palette import COLOURS
from kvforensics.plots.scene import Scene
from kvforensics.plots.style import (
    FAINT,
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
    who,
)
from kvforensics.plots.texture import UNOBSERVED_DOTS, UNOBSERVED_FILL

_MAX_POOLS, _MAX_LANES = 6, 10
_THINNEST = 1 / 250  # of the width
_LOOKS: dict[str, dict[str, Any]] = {
    "copied or transferred": {"facecolor": FAINT, "edgecolor": "white", "hatch": "||", "linewidth": 0},
    "unverified": {"facecolor": UNOBSERVED_FILL, "edgecolor": UNOBSERVED_DOTS, "hatch": "....", "linewidth": 0},
}


def plot_context(capture: Capture, request: str | int) -> Picture:
    """For each pool that the request read, a lane for each writer."""
    scene, number = Scene(capture), capture._number(request)
    runs = capture.context(number)
    record = next(each for each in capture._requests if each["number"] == number)
    reader = who(record["request"], record["tenant"], 3, HEADING)
    if runs.empty:
        return notice(f"No read by {reader} is on record, so there is no context to draw.")
    runs = runs.astype(object).where(runs.notna(), None)
    pools = {str(name): _lanes(its) for name, its in runs.groupby("pool", sort=False)}
    worst = sorted(pools, key=lambda name: not (runs.status[runs.pool == name] == WRONG).any())[:_MAX_POOLS]
    shown = {name: lanes for name, lanes in pools.items() if name in worst}
    heights = [0.3 + 0.36 * len(lanes) for lanes in shown.values()]
    figure = Picture(figsize=(WIDTH, 1.25 + sum(heights) + 0.15 * len(heights)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    length, colours = int(runs.stop.max()), set[int]()
    for axes, (name, lanes) in zip(panels, shown.items(), strict=True):
        axes.set_title(f"pool {label(name, 4, NORMAL)}", loc="left", fontsize=NORMAL, color=FAINT)
        colours |= _draw(axes, lanes, scene, length)
        if 0 < record["prompt_length"] < length:
            axes.axvline(record["prompt_length"], color=FAINT, linewidth=0.8, linestyle=":")
    panels[-1].set_xlim(0, length)
    panels[-1].set_xlabel(f"position, in tokens; the prompt has {record['prompt_length']:,}", fontsize=NORMAL)
    counting(panels[-1].xaxis)
    more = f" ({len(shown)} of {len(pools)} pools)" * (len(shown) < len(pools))
    heading(figure, f"Who wrote the KV that {reader} read{more}")
    keys: list[Artist] = scene.palette.entries(colours)
    present = (runs.copied & (runs.status == RIGHT)).any(), (runs.status == UNVERIFIED).any()
    keys += [Patch(**look, label=text) for (text, look), has in zip(_LOOKS.items(), present, strict=True) if has]
    legend(figure, keys + [marks.entry()] * bool((runs.status == WRONG).any()))
    return figure


def _lanes(runs: pd.DataFrame) -> list[tuple[str, list[Record]]]:
    """Its own KV first, then the writers of what was wrong. Those that find no room share the last lane."""
    by_writer: dict[object, list[Record]] = {}
    for run in sorted(runs.to_dict("records"), key=lambda run: (not run["own"], run["status"] != WRONG)):
        by_writer.setdefault(run["writer_number"], []).append({str(key): value for key, value in run.items()})
    lanes = []
    for its in by_writer.values():
        name = "itself" if its[0]["own"] else "no known request"
        if its[0]["writer"] is not None and not its[0]["own"]:
            name = who(its[0]["writer"], its[0]["writer_tenant"], 1.5)
        lanes.append((name, its))
    if len(rest := lanes[_MAX_LANES - 1 :]) > 1:
        lanes[_MAX_LANES - 1 :] = [(f"{len(rest):,} others", [run for _, its in rest for run in its])]
    return lanes


def _draw(axes: Axes, lanes: list[tuple[str, list[Record]]], scene: Scene, length: int) -> set[int]:
    colours = set()
    for lane, (_, runs) in enumerate(lanes):
        groups: dict[tuple[int | None, str, bool], list[tuple[float, float]]] = {}
        for run in runs:
            colour = None if run["writer"] is None else scene.palette.of(run["writer"], run["writer_tenant"])
            width = max(run["stop"] - run["start"], length * _THINNEST * (run["status"] == WRONG))
            groups.setdefault((colour, run["status"], run["copied"]), []).append(
                (min(run["start"], length - width), width)
            )
        for (colour, status, copied), bars in groups.items():
            look: dict[str, Any] = {"facecolor": "white" if colour is None else COLOURS[colour]}
            if status == WRONG:
                look |= {"edgecolor": RED, "hatch": "xx", "linewidth": 1.8, "zorder": 3, "clip_on": False}
            elif status == UNVERIFIED or copied:
                look = _LOOKS["unverified"] if status == UNVERIFIED else _LOOKS["copied or transferred"] | look
            axes.broken_barh(bars, (lane - 0.36, 0.72), gid=status, **look)
            colours |= set() if colour is None or status == UNVERIFIED else {colour}
        wrong = any(run["status"] == WRONG for run in runs)
        look = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": SMALL}
        axes.text(1.012, lane, _tally(runs), color=RED if wrong else FAINT, **look)
    axes.set_yticks(range(len(lanes)), [name for name, _ in lanes])
    axes.set_ylim(len(lanes) - 0.45, -0.55)
    axes.tick_params(labelsize=SMALL)
    axes.spines[["top", "right"]].set_visible(False)
    return colours


def _tally(runs: list[Record]) -> str:
    tokens: dict[str, int] = {}
    for run in runs:
        tokens[run["status"]] = tokens.get(run["status"], 0) + run["stop"] - run["start"]
    findings = list(dict.fromkeys(each for run in runs for each in run["findings"]))
    named = ", ".join(findings[:3]) + f" and {len(findings) - 3:,} more" * (len(findings) > 3)
    return ", ".join(f"{counted(number, 'token')} {status}" for status, number in tokens.items()) + f"\n{named}" * bool(
        named
    )
