"""Whether an engine that went with requests in flight left a gap.

vLLM and SGLang stop by killing their workers. That is no gap where every step that can have reached a client is on
record. A probe hands a step over before its engine passes the step's tokens on, and says in its ring when it could not.
"""

import time

from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.events import stopping
from kvforensics.events.settings import Settings

_RECORDED_BEFORE_OUTPUT = ("sglang", "vllm")
_WAIT_SECONDS = 2.0  # for the other ranks to go, and for word that the stop was meant


def is_undecided(peer: ProbeConnection, peers: list[ProbeConnection], address: Settings) -> bool:
    """Of one that has gone, and whose events have all been read."""
    if not _holds_nothing_back(peer) or time.monotonic() > peer.drained_at + _WAIT_SECONDS:
        return False
    ranks = _ranks(peer, peers)
    return not (_was_meant(ranks, address) and all(rank.drained_at for rank in ranks))


def lost_nothing(peer: ProbeConnection, peers: list[ProbeConnection], address: Settings) -> bool:
    """A crash stays a gap: the engine may have died of the very fault that is being looked for."""
    ranks = _ranks(peer, peers)
    if not (_holds_nothing_back(peer) and _was_meant(ranks, address)):
        return False
    if peer.info.get("ranks", 1) == 1:
        return True
    # One rank can answer a client while another has yet to record that step, so this one must be behind none.
    if len(ranks) < peer.info["ranks"] or not all(rank.drained_at and _holds_nothing_back(rank) for rank in ranks):
        return False
    progress = [rank.ingest.progress() for rank in ranks if rank.ingest]
    own = progress[ranks.index(peer)]
    return all(0 <= other.get(name, -1) <= length for name, length in own.items() for other in progress)


def _ranks(peer: ProbeConnection, peers: list[ProbeConnection]) -> list[ProbeConnection]:
    if "rank" not in peer.info:
        return [peer]
    return [each for each in peers if "rank" in each.info and each.info["server"] == peer.info["server"]]


def _holds_nothing_back(peer: ProbeConnection) -> bool:
    if not (peer.ingest and peer.ingest.live and peer.ring) or peer.info.get("engine") not in _RECORDED_BEFORE_OUTPUT:
        return False
    return peer.ring.caught_up and not peer.ring.lost and not peer.ring.backlog


def _was_meant(ranks: list[ProbeConnection], address: Settings) -> bool:
    interrupted = any(rank.ingest and rank.ingest.interruption for rank in ranks)
    return interrupted or stopping.announced_since(address, max(rank.connected_at for rank in ranks))
