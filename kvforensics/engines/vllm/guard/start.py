"""Decides whether an engine core can be guarded, and starts its guard."""

import functools
import socket
import weakref
from collections.abc import Callable
from typing import Any

from kvforensics.engines.common import cannot_guard, wrap
from kvforensics.engines.decode_check import check_decode
from kvforensics.engines.vllm.connectors import is_nixl, parts_of, setup_of
from kvforensics.engines.vllm.guard import failed_transfers
from kvforensics.engines.vllm.guard.core import CoreGuard
from kvforensics.engines.vllm.unheld import is_decode, why_unheld
from kvforensics.events.settings import Settings
from kvforensics.probe.hook_points import HookedRelease, hook_point

_POINTS = [
    hook_point("core.sched.scheduler:Scheduler", "update_from_output", None, "scheduler_output"),
    hook_point("core.sched.scheduler:Scheduler", "finish_requests", None, "request_ids", "finished_status"),
    hook_point("core.block_pool:BlockPool", "evict_blocks", None, "block_ids"),
    hook_point("engine.core:EngineCore", "is_scheduler_paused", None),
    hook_point("engine.core_client:InprocClient", "get_output", None),
]
_IN_LOCKSTEP = (
    "engine cores that run in lockstep in their callers' processes would release output at different steps; "
    "use vLLM's own multiprocessing in place of external_launcher or VLLM_ENABLE_V1_MULTIPROCESSING=0"
)


def _collector(settings: Settings) -> str:
    return f"{socket.gethostname()} {settings.socket}"


def announce_worker(wrapper: Any, settings: Settings) -> None:
    """For a worker that can be recorded."""
    wrapper._kvforensics_collector = _collector(settings)
    failed_transfers.attach()


def guard_core(core: Any, settings: Settings, release: HookedRelease) -> None:
    is_in_process = not hasattr(core, "output_queue")
    parallel = core.vllm_config.parallel_config
    is_launched = parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
    if why := release.refusal(_POINTS):
        cannot_guard(why)
    elif is_launched or (is_in_process and parallel.data_parallel_size > 1):
        cannot_guard(_IN_LOCKSTEP)
    elif ranks := _count_local_ranks(core, settings):
        _check_connectors(core.scheduler.connector, settings)
        core._kvforensics_guard = CoreGuard(core, settings, ranks)
        weakref.finalize(core, core._kvforensics_guard.guard.close)
        if is_in_process:
            _hook_client(release.find("engine.core_client:InprocClient"))


def _check_connectors(connector: Any, settings: Settings) -> None:
    for part in parts_of(connector) if connector else ():
        setup = setup_of(part)
        if why := why_unheld(setup):
            cannot_guard(why)
        if is_decode(setup):
            check_decode(settings, can_ask_peers=is_nixl(part))


def _count_local_ranks(core: Any, settings: Settings) -> int:
    # A lambda is sent by value, so a worker outside `capture` can run it too.
    collectors = core.collective_rpc(lambda wrapper: getattr(wrapper, "_kvforensics_collector", None))
    ranks: int = collectors.count(_collector(settings))
    total = max(len(collectors), core.vllm_config.parallel_config.world_size)
    if ranks < total:
        cannot_guard(
            f"{total - ranks} of the engine's {total} ranks cannot be recorded or report to another collector, "
            "and are not waited for; run all of a replica's ranks under one `capture`"
        )
    return ranks


@functools.cache
def _hook_client(client_class: type) -> None:
    wrap(client_class, "get_output", _get_output)


def _get_output(original: Callable[..., Any], client: Any, /) -> Any:
    guard = getattr(client.engine_core, "_kvforensics_guard", None)
    return guard.get_output(lambda: original(client)) if guard else original(client)
