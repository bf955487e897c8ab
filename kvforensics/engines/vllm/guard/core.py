"""The guard of one engine core: gives each step its fences, holds its output, and carries out the guard's orders."""

import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import RequestStatus

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.guard import prefix_cache
from kvforensics.engines.vllm.guard.fences import FENCE_ATTRIBUTE, FENCES_PER_STEP
from kvforensics.engines.vllm.guard.other_caches import OtherCaches
from kvforensics.engines.vllm.guard.outputs import HeldOutputs, Message, select
from kvforensics.engines.vllm.guard.stop_strings import AbortConfirmations
from kvforensics.engines.vllm.guard.store_saves import StoreSaves
from kvforensics.events.guard import Eviction
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.errors import surviving_errors
from kvforensics.probe.guard.output_guard import Abort
from kvforensics.probe.guard.requests import GuardedRequest


class CoreGuard:
    """The methods that take `original` wrap the engine's. All but `_put_output` run on the engine's thread."""

    def __init__(self, core: Any, settings: Settings, ranks: int) -> None:
        """`ranks` counts the workers that report to this process's collector."""
        self._core = core
        scheduler = core.scheduler
        self._scheduler = scheduler
        self._released: deque[Message] = deque()  # for a client in this process
        output_queue = getattr(core, "output_queue", None)
        send = self._released.append if output_queue is None else output_queue.put_nowait
        self._outputs = HeldOutputs(settings, secrets.token_hex(8), ranks, send)
        self.guard = self._outputs.guard
        self._other_caches = OtherCaches(scheduler)
        self._confirmations = AbortConfirmations()
        self._store_saves = StoreSaves(core)
        self._scheduled_fence = 0  # the last step's; later ones may be scheduled before a step has its output
        self._output_fence = 0  # of the last step that has its output
        self._live: dict[str, GuardedRequest] = {}
        self._freed: dict[str, GuardedRequest] = {}  # since the last step's output
        self._in_first_step: set[str] = set()
        # Last outputs. The guard gets them once the step that releases their blocks is scheduled, as an offline caller
        # may take its time before it asks for that step.
        self._awaiting_release: list[tuple[Message, list[GuardedRequest]]] = []
        self._is_release_awaited = False
        wrap(scheduler, "add_request", self._add_request)
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "update_from_output", self._update_from_output)
        wrap(scheduler, "_free_request", self._free_request)
        wrap(core, "step_fn", self._step)
        wrap(core, "shutdown", self._shutdown)
        if output_queue is not None:
            wrap(output_queue, "put_nowait", self._put_output)

    # The scheduler

    def _add_request(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.request_id not in self._scheduler.requests:  # else it is more input for a streaming request
            guarded = self._outputs.add_request(request, self._scheduled_fence)
            self._live[request.request_id] = guarded
            self._freed.pop(request.request_id, None)
            self._other_caches.add_request(request)
            self._confirmations.add_request(request)
        return original(request, *args, **kwargs)

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler_output = original(*args, **kwargs)
        self._hold_last_outputs()
        self._scheduled_fence += FENCES_PER_STEP
        fence = self._scheduled_fence
        setattr(scheduler_output, FENCE_ATTRIBUTE, (self.guard.id, fence, self._is_release_awaited))
        self._is_release_awaited = False
        self._store_saves.after_schedule(scheduler_output, self.guard, fence, self._live)
        return scheduler_output

    def _update_from_output(
        self, original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _, self._output_fence, _ = getattr(scheduler_output, FENCE_ATTRIBUTE)
        self._in_first_step = {new.req_id for new in scheduler_output.scheduled_new_reqs}
        return original(scheduler_output, *args, **kwargs)

    def _free_request(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        if guarded := self._live.pop(request.request_id, None):
            self._freed[request.request_id] = guarded
            self._other_caches.free_request(request, guarded)
            if confirmation := self._confirmations.free_request(request):
                self._awaiting_release.append(((request.client_index, confirmation), [guarded]))
            self._store_saves.free_request(guarded)
        if request.streaming_queue is not None:  # each piece of input makes it new again
            self._in_first_step.discard(request.request_id)
        return original(request, *args, **kwargs)

    # Output

    def _step(self, original: Callable[..., Any]) -> tuple[dict[int, Any], bool]:
        if self.guard.orders:
            self._carry_out_orders()
        by_client, model_executed = original()
        for message in (by_client or {}).items():
            self._confirmations.announce(message[1])
            self._hold(message)
        self._freed.clear()
        self._in_first_step.clear()
        return {}, model_executed

    def _hold(self, message: Message) -> None:
        client_index, outputs = message
        now: dict[int, GuardedRequest] = {}  # by the output's index
        later: dict[int, GuardedRequest] = {}
        finished = []
        for index, output in enumerate(outputs.outputs):
            if request := self._live.get(output.request_id):
                now[index] = request
            elif (request := self._freed.get(output.request_id)) is None:
                continue  # a notice of dropped input, for a streaming request that has since been aborted
            # A single step has fingerprinted all its KV. But an offer of that KV is recorded only with the next step.
            elif output.request_id in self._in_first_step and not output.kv_transfer_params:
                now[index] = request
                finished.append(request)
            else:
                later[index] = request
        if later:
            last_outputs = select(outputs, list(later))
            last_outputs.scheduler_stats = None
            last_outputs.finished_requests = None
            self._awaiting_release.append(((client_index, last_outputs), list(later.values())))
        if len(now) < len(outputs.outputs):
            message = client_index, select(outputs, list(now))
        if now:
            self._outputs.hold(self._output_fence, message, list(now.values()), finished)
        else:
            self._outputs.send_in_order(self._output_fence, message)

    def _hold_last_outputs(self) -> None:
        """Until the first fence of the next step, whose journal has their releases."""
        for message, requests in self._awaiting_release:
            self._outputs.hold(self._scheduled_fence + 1, message, requests, finished=requests)
            self._is_release_awaited = True
        self._awaiting_release = []

    def _put_output(self, original: Callable[..., None], message: Message | bytes) -> None:
        """For all that the core sends outside a step. Its input thread comes here too, to refuse a request."""
        if isinstance(message, bytes) or message[0] < 0:  # the core's death, or news for the DP coordinator
            original(message)
            return
        outputs = message[1]
        if any(output.request_id in self._freed for output in outputs.outputs):  # aborted by a pause or a shutdown
            self._hold(message)
            self._hold_last_outputs()  # at once, so that their wait has a bound even if a fault has stopped the engine
        elif outputs.scheduler_stats is not None:
            self._outputs.send_in_order(self._output_fence, message)
        elif outputs.utility_output is not None and self._core.is_scheduler_paused():  # no output may follow a pause
            self._outputs.send_in_order(self._outputs.last_fence(), message)
        else:
            original(message)

    def get_output(self, step: Callable[[], Any]) -> Any:
        """For a client in this process, which takes one message at a time. It waits only if the engine has no work."""
        if not self._released:
            step()
        if not (self._released or self._scheduler.has_requests() or self._core.batch_queue):
            self.guard.wait(lambda: bool(self._released))
        outputs = self._released.popleft()[1] if self._released else EngineCoreOutputs()
        if self.guard.orders:  # a caller that has its error may never ask for another step
            self._carry_out_orders()
        if not self._scheduler.has_unfinished_requests():
            self._store_saves.save_now()
        return outputs

    def _shutdown(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guard.close()  # first, as the workers may still have fences to send
        return original(*args, **kwargs)

    # Orders

    def _carry_out_orders(self) -> None:
        orders = [self.guard.orders.popleft() for _ in range(len(self.guard.orders))]
        aborts = [order for order in orders if isinstance(order, Abort)]
        running = [order for order in aborts if self._live.get(order.request.request_id) is order.request]
        with surviving_errors("evict KV"):
            self._evict([order for order in orders if isinstance(order, Eviction)], running)
        self._scheduler.finish_requests([order.request.request_id for order in running], RequestStatus.FINISHED_ERROR)
        with surviving_errors("evict KV"):
            for order in aborts:
                self._other_caches.abort(order)

    def _evict(self, evictions: list[Eviction], running: list[Abort]) -> None:
        manager = self._scheduler.kv_cache_manager
        blocks: set[int] = set()
        for eviction in evictions:
            blocks |= prefix_cache.blocks_of_slots(manager, eviction)
        for order in running:
            if order.position is not None:
                blocks |= prefix_cache.blocks_of_request(manager, order.request.request_id, order.position)
        prefix_cache.evict(manager.block_pool, blocks)
