"""Which pools a timeline shows, and which moments and slots it opens on."""

from typing import NamedTuple

import numpy as np

from kvforensics.analysis.results import Finding
from kvforensics.events.runs import Array
from kvforensics.plots.scene import Limits, Scene, ScenePool

MAX_POOLS = 4
_MIN_THICKNESS = 1 / 25  # of a panel's height, for the slots in focus
# Up to this many findings are framed together, if that makes the view at most this many times wider.
_MAX_FRAMED = 8
_MAX_WIDENING = 4


class View(NamedTuple):
    moments: Limits
    slots: dict[ScenePool, Limits]


def _senders(pool: ScenePool) -> list[ScenePool]:
    transfers = pool.stream.transfers([pool.number])
    numbers = np.unique(transfers["origin"]["pool"][transfers["target"]["pool"] == pool.number]).tolist()
    return [ScenePool(pool.stream, number) for number in numbers if number not in (0, pool.number)]


def choose_pools(scene: Scene, finding: Finding | None) -> list[ScenePool]:
    """By priority: the finding's pool, its senders, pools with other findings, the rest.

    The finding's pool is drawn on top, where a small screen shows it. Of the others, senders come first.
    """
    own = [scene.pools[finding.pool]] if finding else []
    senders = [sender for pool in own for sender in _senders(pool)]
    with_findings = [pool for pool in scene.used_pools if len(scene.boxes[pool.name])]
    by_priority = dict.fromkeys([*own, *senders[: MAX_POOLS // 2], *with_findings, *senders, *scene.used_pools])
    order = {pool: index for index, pool in enumerate(scene.pools.values())}
    return sorted(list(by_priority)[:MAX_POOLS], key=lambda pool: (pool not in own, bool(_senders(pool)), order[pool]))


def whole_view(scene: Scene, pools: list[ScenePool]) -> View:
    return View((0, scene.clock.length), {pool: pool.used_slots for pool in pools})


def _moments_around(scene: Scene, finding: Finding) -> Limits:
    """From the first event of its witness to its last read, with a margin."""
    pool = scene.pools[finding.pool]
    moments = [*scene.read_span(finding), *(scene.moment(pool, event.when) for event in finding.witness)]
    start = min(moments)
    stop = max(moments)
    margin = (stop - start) * 0.15 or scene.clock.length * 0.005
    return max(0, start - margin), min(max(scene.clock.length, stop), stop + margin)


def _slots_around(runs: Array, pool: ScenePool) -> Limits:
    """Limits that show all of the runs if each stays thick enough to see, or else only the longest."""
    low, high = pool.used_slots
    sizes = runs[:, 1] - runs[:, 0]
    max_slots = sizes.max() / _MIN_THICKNESS
    if high - low <= max(max_slots, 256):
        return low, high
    start, stop = (runs.min(), runs.max()) if np.ptp(runs) <= max_slots else runs[sizes.argmax()]
    margin = max(min(2 * sizes.sum(), max_slots / 4), 24)
    return max(low, int(start - margin)), min(high, int(stop + margin))


def _sent_slots(scene: Scene, pool: ScenePool, finding: Finding) -> Array:
    """The runs of this pool from which the finding's reader or writer was sent KV."""
    own = scene.pools[finding.pool]
    transfers = pool.stream.transfers([own.number] if own.stream is pool.stream else [])
    origins = transfers["origin"][np.isin(transfers["request"] + pool.stream.offset, scene.involved(finding))]
    origins = origins[origins["pool"] == pool.number]
    return np.column_stack([origins["low"], origins["high"]])


def finding_view(scene: Scene, pools: list[ScenePool], finding: Finding) -> View:
    slots = {}
    for pool in pools:
        runs = np.array(finding.slots) if pool.name in finding.pools else _sent_slots(scene, pool, finding)
        slots[pool] = _slots_around(runs, pool) if len(runs) else pool.used_slots
    return View(_moments_around(scene, finding), slots)


def initial_view(scene: Scene, pools: list[ScenePool], finding: Finding | None) -> View:
    """The whole capture if the finding can be made out in it, or else the finding and its close neighbours."""
    if finding is None:
        return whole_view(scene, pools)
    view = finding_view(scene, pools, finding)
    moments = view.moments
    if len(scene.findings) <= _MAX_FRAMED:
        windows = [_moments_around(scene, other) for other in scene.findings]
        together = (min(start for start, _ in windows), max(stop for _, stop in windows))
        if np.ptp(together) <= _MAX_WIDENING * np.ptp(moments):
            moments = together
    if np.ptp(moments) * 2 > scene.clock.length:
        moments = (0, scene.clock.length)
    return View(moments, view.slots)
