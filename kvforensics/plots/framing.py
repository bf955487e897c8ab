"""Which pools a timeline shows, and which moments and slots it opens on."""

from typing import NamedTuple

import numpy as np

from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.plots.scene import Pool, Scene, Span

MAX_POOLS = 4
_TOGETHER = 8  # so few findings are framed as one incident, if they are close
_THINNEST = 1 / 25  # of a panel's height, for what is being looked at
_PANELS = 4  # a finding that would cover this many times less than the whole is zoomed to


class View(NamedTuple):
    moments: Span
    slots: dict[Pool, Span]


def _partners(pool: Pool, end: str, other: str) -> list[Pool]:
    transfers = pool.part.transfers([pool.number])
    numbers = np.unique(transfers[other]["pool"][transfers[end]["pool"] == pool.number]).tolist()
    return [Pool(pool.part, number) for number in numbers if number not in (0, pool.number)]


def used_pools(scene: Scene) -> list[Pool]:
    return [pool for pool in scene.pools.values() if pool.part.results.pools[pool.number].high]


def choose_pools(scene: Scene, finding: Record | None) -> list[Pool]:
    """The finding's, those that send to it, those with other findings, and the rest. Senders are drawn on top."""
    used = used_pools(scene)
    own = [scene.pools[finding["pool"]]] if finding else []
    senders = [sender for pool in own for sender in _partners(pool, "target", "origin")]
    marked = [pool for pool in used if len(scene.boxes[pool.name])]
    chosen = list(dict.fromkeys([*own, *senders[: MAX_POOLS // 2], *marked, *senders, *used]))[:MAX_POOLS]
    order = {pool: index for index, pool in enumerate(scene.pools.values())}
    return sorted(chosen, key=lambda pool: (bool(_partners(pool, "target", "origin")), order[pool]))


def whole(scene: Scene, pools: list[Pool]) -> View:
    return View((0, scene.clock.length), {pool: pool.used for pool in pools})


def _story(scene: Scene, finding: Record) -> Span:
    """From the first event of its witness to its last read."""
    pool, (first, last) = scene.pools[finding["pool"]], scene.reading(finding)
    moments = [first, last, *(scene.moment(pool, line) for line in finding["witness"])]
    return min(moments), max(moments)


def _around(runs: Array, pool: Pool) -> Span:
    """All of the runs if that leaves them thick enough to see, or else the longest."""
    (low, high), sizes = pool.used, runs[:, 1] - runs[:, 0]
    thickness = sizes.max() / _THINNEST
    if high - low <= max(thickness, 256):
        return low, high
    start, stop = (runs.min(), runs.max()) if np.ptp(runs) <= thickness else runs[sizes.argmax()]
    margin = max(min(2 * sizes.sum(), thickness / 4), 24)
    return max(low, int(start - margin)), min(high, int(stop + margin))


def _sent_slots(scene: Scene, pool: Pool, finding: Record) -> Array:
    own = scene.pools[finding["pool"]]
    transfers, offset = pool.part.transfers([own.number] * (own.part is pool.part)), pool.part.offset
    origins = transfers["origin"][np.isin(transfers["request"] + offset, scene.involved(finding))]
    origins = origins[origins["pool"] == pool.number]
    return np.column_stack([origins["low"], origins["high"]])


def on_finding(scene: Scene, pools: list[Pool], finding: Record) -> View:
    (start, stop), length = _story(scene, finding), scene.clock.length
    margin = (stop - start) * 0.15 or length * 0.005
    slots = {}
    for pool in pools:
        runs = np.array(finding["slots"]) if pool.name in finding["pools"] else _sent_slots(scene, pool, finding)
        slots[pool] = _around(runs, pool) if len(runs) else pool.used
    return View((max(0, start - margin), min(max(length, stop), stop + margin)), slots)


def opening(scene: Scene, pools: list[Pool], finding: Record | None) -> View:
    """The whole capture if the finding can be made out in it, or else the finding and its close neighbours."""
    if finding is None:
        return whole(scene, pools)
    view = on_finding(scene, pools, finding)
    start, stop = view.moments
    if len(scene.findings) <= _TOGETHER:
        windows = [on_finding(scene, [], each).moments for each in scene.findings]
        first, last = min(each[0] for each in windows), max(each[1] for each in windows)
        start, stop = (first, last) if last - first <= _PANELS * (stop - start) else (start, stop)
    return view._replace(moments=(0, scene.clock.length) if (stop - start) * 2 > scene.clock.length else (start, stop))
