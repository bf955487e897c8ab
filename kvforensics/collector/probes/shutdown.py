"""Decides whether an engine that exited with requests in flight left a gap in the capture.

vLLM and SGLang stop by killing their workers. That is no gap if every step whose output can have reached a client is
recorded. A probe hands a step over before the engine passes its tokens on, and flags its ring when it could not.
"""

import time

from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.events import stopping
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.settings import Settings

_ENGINES_RECORDED_BEFORE_OUTPUT = ("sglang", "vllm")
_WAIT_SECONDS = 2.0  # for the other ranks to exit, and for the announcement that the stop was intended


def is_undecided(probe: ProbeConnection, probes: list[ProbeConnection], settings: Settings) -> bool:
    """Whether to wait before closing a probe that has disconnected, and whose ring is drained."""
    if not _recorded_every_step(probe) or time.monotonic() > probe.drained_at + _WAIT_SECONDS:
        return False
    ranks = _ranks_of(probe, probes)
    return not (_was_intended(ranks, settings) and all(rank.drained_at for rank in ranks))


def lost_nothing(probe: ProbeConnection, probes: list[ProbeConnection], settings: Settings) -> bool:
    """A crash always counts as a loss: the engine may have died of the very fault that is being looked for."""
    ranks = _ranks_of(probe, probes)
    if not (probe.drained_at and _recorded_every_step(probe) and _was_intended(ranks, settings)):
        return False
    if probe.info.get("ranks", 1) == 1:
        return True
    # One rank can answer a client before another has recorded that step, so this rank must not be behind any other.
    if len(ranks) < probe.info["ranks"] or not all(rank.drained_at and _recorded_every_step(rank) for rank in ranks):
        return False
    seq_lens = [rank.ingest.seq_lens() for rank in ranks if rank.ingest]
    own = seq_lens[ranks.index(probe)]
    return all(0 <= other.get(name, -1) <= length for name, length in own.items() for other in seq_lens)


def what_is_missing(probe: ProbeConnection, is_running: bool) -> str | None:
    """The reason for the gap at the end of a probe's events, if there is one."""
    assert probe.ring and probe.ingest
    if probe.ring.lost or (probe.ring.backlog and not is_running):
        return GapReason.LAST_EVENTS_DROPPED.message()
    count = len(probe.ingest.in_flight)
    if not count:
        return None
    reason = GapReason.RECORDING_STOPPED if is_running else GapReason.ENGINE_STOPPED
    return reason.message(requests="1 request" if count == 1 else f"{count} requests")


def _ranks_of(probe: ProbeConnection, probes: list[ProbeConnection]) -> list[ProbeConnection]:
    if "rank" not in probe.info:
        return [probe]
    return [other for other in probes if "rank" in other.info and other.info["server"] == probe.info["server"]]


def _recorded_every_step(probe: ProbeConnection) -> bool:
    """Also false if no request is in flight, as there is then nothing to decide."""
    if not (probe.ingest and probe.ingest.in_flight and probe.ring):
        return False
    is_drained = probe.ring.caught_up and not probe.ring.lost and not probe.ring.backlog
    return is_drained and probe.info.get("engine") in _ENGINES_RECORDED_BEFORE_OUTPUT


def _was_intended(ranks: list[ProbeConnection], settings: Settings) -> bool:
    interrupted = any(rank.ingest and rank.ingest.interruption for rank in ranks)
    return interrupted or stopping.announced_since(settings, max(rank.connected_at for rank in ranks))
