"""Guards the places outside the device's radix cache where this scheduler's KV can go, or come from."""

from sglang.srt.managers import mm_schedule

from kvforensics.engines.sglang.guard.kv_sends import HeldSends
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.engines.sglang.guard.storage_writes import HeldStorageWrites
from kvforensics.engines.sglang.guard.stores import StoreBypass
from kvforensics.engines.sglang.stores import has_external_cache
from kvforensics.events.guard import Eviction
from kvforensics.events.settings import Settings
from kvforensics.probe.ranks import Rank


def attach(guard: SchedulerGuard, rank: Rank, settings: Settings) -> None:
    scheduler = guard.scheduler
    if rank.role == "prefill":
        HeldSends(guard)
    owners = scheduler.tree_cache, getattr(scheduler, "decode_offload_manager", None)
    controllers = [controller for owner in owners if (controller := getattr(owner, "cache_controller", None))]
    if controllers or has_external_cache(scheduler):
        StoreBypass(guard)
    if controllers := [each for each in controllers if hasattr(each, "_page_backup")]:
        HeldStorageWrites(guard, controllers, settings.guard_wait)
    guard.handlers[Eviction].append(_clear_embedding_cache)


def _clear_embedding_cache(_: Eviction) -> None:
    """A wrong prefix hit may come from two images with one hash. A retry would then get the other's embedding."""
    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()
