"""Guards the places outside the device's radix cache where this scheduler's KV can go, or come from."""

from sglang.srt.managers import mm_schedule

from kvforensics.engines.sglang.guard import external_saves
from kvforensics.engines.sglang.guard.held_saves import HeldSaves
from kvforensics.engines.sglang.guard.kv_sends import HeldSends
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.engines.sglang.guard.storage_writes import HeldStorageWrites, end_offloads_at_abort
from kvforensics.engines.sglang.guard.stores import StoreBypass
from kvforensics.engines.sglang.stores import has_external_cache
from kvforensics.events.guard import Eviction
from kvforensics.events.settings import Settings
from kvforensics.probe.ranks import Rank


def attach(guard: SchedulerGuard, rank: Rank, settings: Settings) -> None:
    scheduler = guard.scheduler
    if rank.role == "prefill":
        HeldSends(guard)
    saves = HeldSaves(guard)
    if has_external_cache(scheduler):
        external_saves.attach(saves, scheduler.tree_cache, guard.tainted)
    if offload_manager := getattr(scheduler, "decode_offload_manager", None):
        end_offloads_at_abort(guard, offload_manager)
    owners = scheduler.tree_cache, offload_manager
    controllers = [controller for owner in owners if (controller := getattr(owner, "cache_controller", None))]
    if controllers or has_external_cache(scheduler):
        StoreBypass(guard)
    if controllers := [each for each in controllers if hasattr(each, "_page_backup")]:
        HeldStorageWrites(guard, saves, controllers, settings.guard_wait)
    guard.handlers[Eviction].append(_clear_embedding_cache)


def _clear_embedding_cache(_: Eviction) -> None:
    """A wrong prefix hit may come from two images with one hash. A retry would then get the other's embedding."""
    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()
