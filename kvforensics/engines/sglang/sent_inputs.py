"""What the front end tells the scheduler about a request's images, audio, videos and embeddings.

SGLang's messages have fixed fields, and anything added to a multimodal item would change its cache key. So the digests
travel with the request's time stats, which are pickled. A scheduler that is not recorded ignores them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from kvforensics.engines.common import wrap

_ATTRIBUTE = "kvforensics_inputs"


class SentInputs(NamedTuple):
    items: list[int | None]  # a digest for each multimodal item, or None where it could not be read
    overrides: list[int]  # a digest for each embedding that overrides a token


@functools.cache
def install() -> None:
    """Call in each process that a request passes: the front end, the data-parallel controller and the scheduler."""
    from sglang.srt.observability import req_time_stats

    setattr(req_time_stats.ReqTimeStatsBase, _ATTRIBUTE, None)  # each process copies the attributes that its class has
    for stats_class in (req_time_stats.APIServerReqTimeStats, req_time_stats.DPControllerReqTimeStats):
        wrap(stats_class, "__getstate__", _getstate)


def _getstate(original: Callable[..., Any], time_stats: Any, /) -> Any:
    state = original(time_stats)
    if sent := getattr(time_stats, _ATTRIBUTE):
        state[_ATTRIBUTE] = sent
    return state


def attach(request: Any, sent: SentInputs) -> None:
    setattr(request.time_stats, _ATTRIBUTE, tuple(sent))  # a plain tuple unpickles without our package


def sent_with(req: Any) -> SentInputs:
    """Empty if the front end is not recorded."""
    return SentInputs(*getattr(req.time_stats, _ATTRIBUTE, None) or ([], []))
