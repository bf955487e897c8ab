"""The host tier and stores, from which single entries cannot be deleted.

A request that starts with a stopped request's prefix gets another `extra_key`, and so other keys in every tier.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang.srt.mem_cache import utils

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.engines.sglang.guard.stopped_prefixes import StoppedPrefixes
from kvforensics.probe.guard.output_guard import Abort
from kvforensics.probe.guard.requests import GuardedRequest

_FIRST_SWEEP = 64


@dataclass(frozen=True)
class TaintOrder:
    """KV that is cached under these tokens cannot be trusted from `position` on."""

    namespace: tuple[Any, ...]
    token_ids: list[int]
    position: int


class _Tokens(NamedTuple):
    namespace: tuple[Any, ...]
    prompt: Sequence[int]
    output: Sequence[int]  # the request's own, which grows


class StoreBypass:
    def __init__(self, guard: SchedulerGuard) -> None:
        cache = guard.scheduler.tree_cache
        self._guard = guard
        self._prefixes = StoppedPrefixes(guard.scheduler.token_to_kv_pool_allocator.page_size)
        self._matched: weakref.WeakSet[Any] = weakref.WeakSet()
        # A short request has ended, and its `Req` is gone, by the time it is stopped.
        self._tokens: weakref.WeakKeyDictionary[GuardedRequest, _Tokens] = weakref.WeakKeyDictionary()
        self._sweep_at = _FIRST_SWEEP
        guard.abort_translators.append(self._taint_order)
        guard.handlers[TaintOrder].append(self._taint)
        guard.on_arrival.append(self._keep_tokens)  # a decode server without a radix cache matches no prefix
        wrap(cache, "match_prefix", self._match_prefix)
        # These stores' keys leave `extra_key` out.
        if hasattr(cache, "flexkv_connector"):
            wrap(cache, "_mp_match_prefix", self._match_in_flexkv)
            wrap(cache, "_ip_match_prefix", self._match_in_flexkv)
        elif hasattr(cache, "prefetch_from_storage") and not hasattr(utils, "storage_namespace_seed"):  # 0.5.19
            wrap(cache, "prefetch_from_storage", self._prefetch_from_storage)

    def _match_prefix(self, original: Callable[..., Any], /, params: Any) -> Any:
        req = params.req
        if req is None:
            return original(params)
        # Only at its first match: a prefetch that is under way belongs to the key that it began with.
        if req not in self._matched and not req.kv.holds_kv and not (req.session and req.session.streaming):
            while self._prefixes.is_met_by(_namespace(req), req.origin_input_ids):
                self._guard.miss_prefix_cache(req)
                params.key.extra_key = req.extra_key
        self._matched.add(req)
        result = original(params)
        self._keep_tokens(req)
        return result

    def _keep_tokens(self, req: Any) -> None:
        outputs = self._guard.outputs
        if outputs is None or (request := outputs.requests.get(req)) is None:
            return
        self._tokens[request] = _Tokens(_namespace(req), req.origin_input_ids, req.output_ids)
        if len(self._tokens) >= self._sweep_at and not outputs.guard.orders:
            for ended in [each for each in self._tokens if each.is_done or each.stop_reason]:
                del self._tokens[ended]
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._tokens))

    def _taint_order(self, abort: Abort) -> TaintOrder | None:
        tokens = self._tokens.get(abort.request)
        if tokens is None or abort.position is None:
            return None
        return TaintOrder(tokens.namespace, [*tokens.prompt, *tokens.output], abort.position)

    def _taint(self, order: TaintOrder) -> None:
        self._prefixes.add(order.namespace, order.token_ids, order.position)

    def _match_in_flexkv(self, original: Callable[..., Any], /, key: Any, on_device: Any, *args: Any) -> Any:
        return on_device if self._guard.was_moved(key.extra_key) else original(key, on_device, *args)

    def _prefetch_from_storage(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return None if self._guard.was_moved(kwargs.get("extra_key")) else original(*args, **kwargs)


def _namespace(req: Any) -> tuple[Any, ...]:
    return req.extra_key, req.cache_salt
