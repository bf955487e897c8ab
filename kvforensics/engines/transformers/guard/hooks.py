"""The methods of Transformers that the guard wraps. They run whether or not a collector is recording."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers.generation.continuous_batching import continuous_api

from kvforensics.engines.common import cannot_guard, wrap
from kvforensics.engines.transformers.guard.processor import ProcessorGuard
from kvforensics.engines.transformers.session import Session
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.settings import Settings
from kvforensics.probe import hooks
from kvforensics.probe.guard.errors import ErrorCatcher
from kvforensics.probe.hooks import Hook
from kvforensics.probe.transport.client import report_gap


class _Point(NamedTuple):
    owner: str
    method: str
    parameters: tuple[str, ...]
    before: Callable[..., None] | None = None  # gets the method's arguments
    after: Callable[..., None] | None = None  # gets its result, and then its arguments


_PROCESSOR = "ContinuousBatchProcessor"
_MANAGER = "ContinuousBatchingManager"
_POINTS = [
    _Point(_PROCESSOR, "_update_tp_group_state", (), ProcessorGuard.before_intake, ProcessorGuard.after_intake),
    _Point(_PROCESSOR, "prepare_next_batch", (), after=ProcessorGuard.after_prepare),
    _Point(_PROCESSOR, "_generation_step", ("model",), ProcessorGuard.before_step, ProcessorGuard.after_step),
    _Point("ContinuousBatchingIOs", "retrieve_device_outputs", (), ProcessorGuard.after_launch),
    _Point(_PROCESSOR, "update_batch", (), ProcessorGuard.before_update, ProcessorGuard.after_update),
    _Point(_MANAGER, "_fail_all_remaining_requests", ("error", "batch_processor"), after=ProcessorGuard.after_loop),
    _Point("BackgroundThreadStatus", "pause_and_wait", (), ProcessorGuard.before_pause),
    _Point("Scheduler", "add_waiting_request", ("state",), ProcessorGuard.before_add_waiting_request),
    _Point("Scheduler", "finish_request", ("request_id",), ProcessorGuard.before_finish_request),
    _Point("Scheduler", "clear_cancelled_requests", (), after=ProcessorGuard.after_cancellations),
    _Point(
        "PagedAttentionCache",
        "prepare_fork_request",
        ("src_state", "dst_req_ids", "copy_src_and_dst"),
        after=ProcessorGuard.after_fork,
    ),
    # These are replaced or called, and not watched.
    _Point("PagedAttentionCache", "search_prefix_match", ("request_id", "prompt_ids")),
    _Point("PagedAttentionCache", "mark_complete_blocks", ("state", "complete_blocks")),
    _Point("OutputRouter", "deliver", ("output",)),
    _Point("OutputRouter", "deliver_batch", ("outputs",)),
    _Point("Scheduler", "set_request_cancellation", ("request_id",)),
]

_guards: "weakref.WeakKeyDictionary[Any, ProcessorGuard]" = weakref.WeakKeyDictionary()  # by each wrapped object


def install(settings: Settings, find_session: Callable[[Any], Session | None]) -> None:
    """Call after the recorder's hooks are attached, so that these are outside them."""
    classes = vars(continuous_api)
    changed = hooks.changed_hooks(classes, [Hook(*point[:3], None) for point in _POINTS])
    wrap(classes[_MANAGER], "__init__", functools.partial(_init_manager, changed))
    if changed:
        return
    for point in _POINTS:
        if point.before or point.after:
            catcher = ErrorCatcher(functools.partial(_report_failure, point.method))
            wrap(classes[point.owner], point.method, functools.partial(_call_watched, point, catcher))
    router = classes["OutputRouter"]
    start = functools.partial(_get_guarded_processor, settings, find_session, router.deliver_batch)
    wrap(classes[_MANAGER], "_get_batch_processor", start)
    wrap(router, "deliver", _deliver)
    wrap(router, "deliver_batch", _deliver_batch)
    os.register_at_fork(after_in_child=_guards.clear)


@functools.cache
def _hook_prefix_cache() -> None:
    """Not until a request must skip the cache, as the engine marks blocks for every request at every step."""
    wrap(continuous_api.PagedAttentionCache, "search_prefix_match", _search_prefix_match)
    wrap(continuous_api.PagedAttentionCache, "mark_complete_blocks", _mark_complete_blocks)


def _is_tensor_parallel(manager: Any) -> bool:
    return bool(manager.distributed_helper.tp_size > 1)


def _init_manager(changed: list[str], original: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any) -> None:
    if changed:
        cannot_guard(f"this release of Transformers has changed {changed[0]}; use a supported one")
    original(manager, *args, **kwargs)
    if _is_tensor_parallel(manager):
        cannot_guard("Transformers is not guarded with tensor parallelism; run it on one device")


def _get_guarded_processor(
    settings: Settings,
    find_session: Callable[[Any], Session | None],
    deliver_batch: Callable[..., None],
    original: Callable[..., Any],
    manager: Any,
    /,
) -> Any:
    """A manager that is started again may keep its processor, and the cache with it."""
    processor = original(manager)
    if processor not in _guards and not _is_tensor_parallel(manager):
        router = manager.output_router
        deliver = functools.partial(deliver_batch, router)
        guard = ProcessorGuard(settings, processor, deliver, find_session, _hook_prefix_cache)
        parts = [manager, router, manager.background_thread_status, processor, processor.scheduler, processor.cache]
        _guards.update(dict.fromkeys([*parts, processor.inputs_and_outputs], guard))
        weakref.finalize(processor, _end_guard, guard)
    return processor


def _end_guard(guard: ProcessorGuard) -> None:
    guard.close()
    for part, its_guard in list(_guards.items()):
        if its_guard is guard:
            del _guards[part]


def _deliver(original: Callable[..., None], router: Any, /, output: Any) -> None:
    if guard := _guards.get(router):
        guard.routed.append(output)
    else:
        original(router, output)


def _deliver_batch(original: Callable[..., None], router: Any, /, outputs: list[Any]) -> None:
    if guard := _guards.get(router):
        guard.routed += outputs
    else:
        original(router, outputs)


def _search_prefix_match(original: Callable[..., int], cache: Any, /, request_id: Any, prompt_ids: list[int]) -> int:
    guard = _guards.get(cache)
    return 0 if guard and guard.skips_cache(request_id) else original(cache, request_id, prompt_ids)


def _mark_complete_blocks(original: Callable[..., None], cache: Any, /, state: Any, complete_blocks: Any) -> None:
    """De-duplication would swap a request's own blocks for those under the same key."""
    guard = _guards.get(cache) if complete_blocks else None
    if not (guard and guard.skips_cache(state.request_id)):
        original(cache, state, complete_blocks)


def _call_watched(
    point: _Point, catcher: ErrorCatcher, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    guard = _guards.get(owner)
    if guard is None:
        return original(owner, *args, **kwargs)
    arguments = (*args, *(kwargs[name] for name in point.parameters if name in kwargs))
    if point.before:
        with catcher:
            point.before(guard, *arguments)
    result = original(owner, *args, **kwargs)
    if point.after:
        with catcher:
            point.after(guard, result, *arguments)
    return result


def _report_failure(method: str, error: str) -> None:
    report_gap("transformers", GapReason.HOOK_FAILED.message(method=method, error=error))
