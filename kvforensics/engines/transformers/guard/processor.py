"""The guard of one batch processor. Its methods run on the generation loop's thread (see `hooks`)."""

import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.generation.continuous_batching.requests import RequestStatus

from kvforensics.engines.stopped_prompts import StoppedPrompts
from kvforensics.engines.transformers.guard import outputs, prefix_cache
from kvforensics.engines.transformers.guard.garbage import GcThreshold
from kvforensics.engines.transformers.guard.outputs import Client, Deliver, Routed
from kvforensics.engines.transformers.session import Session
from kvforensics.events.guard import Eviction
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE, Abort, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest
from kvforensics.probe.transport.source import EventSource

_IDLE_SECONDS = 0.1  # as long as the engine's own wait for a request


class ProcessorGuard:
    """Does not keep the processor alive.

    In the synchronous loop, the device is idle from the end of a step until the next is launched. So if the host has
    time to spare during a step, the collector gets a step's events, and the guard its output, after the next launch.
    """

    def __init__(
        self,
        settings: Settings,
        processor: Any,
        deliver: Deliver,
        find_session: Callable[[Any], Session | None],
        hook_prefix_cache: Callable[[], None],
    ) -> None:
        """`deliver` is the router's own `deliver_batch`. `hook_prefix_cache` makes the cache ask `skips_cache`."""
        self.routed: list[Any] = []  # outputs that the engine takes for delivered, until `_take_routed`
        self._unheld: deque[Routed] = deque()  # and from then until `_hold_routed`
        self._processor_ref = weakref.ref(processor)
        self._deliver = deliver
        self._find_session = find_session
        self._hook_prefix_cache = hook_prefix_cache
        self._wait_seconds = settings.guard_wait
        self._guard = OutputGuard(settings, secrets.token_hex(8), 1, partial(outputs.send_error, deliver))
        # The engine and its clients know a request by its id alone, so two that are in flight with one id are one here.
        self._requests: dict[Any, GuardedRequest] = {}
        self._stops = StoppedPrompts()
        self._source: EventSource | None = None
        self._fences: FenceRecorder | None = None
        self._fence = 0
        self._step_fences = [0, 0]  # of the last step in each set of buffers: async batching has two
        self._io_pair = 0
        self._step_began = 0.0
        self._launched_at: float | None = None
        self._defers_to_launch = False
        self._is_taking_in = False
        self._gc_threshold = GcThreshold(processor.scheduler.max_requests_per_batch)

    @property
    def _processor(self) -> Any:
        return self._processor_ref()

    def close(self) -> None:
        self._guard.close()

    # Fences

    def _follow_recording(self) -> None:
        session = self._find_session(self._processor)
        source = session.source if session else None
        if source is not self._source:
            self._source = source
            self._fences = FenceRecorder(source, self._guard.id) if source else None
            if self._fences and self._fence:
                self._fences.record(self._fence)

    def _next_fence(self) -> int:
        """It leaves with the next flush."""
        self._fence += 1
        if self._fences:
            self._fences.enqueue(self._fence)
        return self._fence

    def _flush_fences(self, seconds: float = 0.0, is_over: Callable[[], bool] = lambda: False) -> None:
        if self._fences:
            self._fences.flush(seconds, is_over)

    # Requests

    def before_intake(self) -> None:
        self._follow_recording()
        self._is_taking_in = True

    def after_intake(self, is_stopping: bool) -> None:
        self._is_taking_in = False
        if self.routed:
            self._hold_routed()
        self._carry_out_orders()

    def before_add_waiting_request(self, state: Any) -> None:
        """Also called for a preempted request, and for a fork that did not fit."""
        if self._is_taking_in:
            self._carry_out_orders()  # a retry may have the id of the request that it repeats
        if state.request_id not in self._requests:
            self._add(state.request_id, state)
            self._forget_token_in_flight(state.request_id)

    def after_fork(self, forked_ids: list[str], parent: Any, *_: Any) -> None:
        """A child gets no token from its parent, only KV, and the checker follows its reads of that."""
        for request_id in forked_ids:
            self._add(request_id, parent)
            self._forget_token_in_flight(request_id)

    def _add(self, request_id: Any, state: Any) -> None:
        client = outputs.new_client(request_id, state)
        client.skips_cache = self._stops.skips_prefix_cache(client.prompt_hash)
        if client.skips_cache:
            self._hook_prefix_cache()
        self._requests[request_id] = self._guard.add_request(str(request_id), self._fence, client)

    def skips_cache(self, request_id: Any) -> bool:
        request = self._requests.get(request_id)
        return request is not None and request.address.skips_cache

    def _forget_token_in_flight(self, request_id: Any) -> None:
        """Async batching feeds a step's token to the next step by request id, so a retry would get its forerunner's."""
        for io_pair in getattr(self._processor.inputs_and_outputs, "io_pairs", ()):
            positions = io_pair.host_io.req_id_to_new_token_position
            if request_id in positions:  # its place in the order must stay
                renamed = {object() if each == request_id else each: at for each, at in positions.items()}
                io_pair.host_io.req_id_to_new_token_position = renamed

    def before_finish_request(self, request_id: Any) -> None:
        if request := self._requests.get(request_id):
            request.address.last_block_tables = self._block_tables(request_id)

    def _block_tables(self, request_id: Any) -> list[list[int]]:
        return [allocator.block_table.get(request_id, []) for allocator in self._allocators()]

    def _allocators(self) -> list[Any]:
        return list(self._processor.cache.cache_allocators.values())

    def after_cancellations(self, states: list[Any]) -> None:
        for state in states:
            state.status = RequestStatus.FAILED  # or its step in flight would yield an output that nobody guards
            request = self._requests.pop(state.request_id, None)
            if request and not request.stop_reason:
                request.address.latest = None

    # Steps

    def _current_io_pair(self) -> int:
        return int(getattr(self._processor.inputs_and_outputs, "current_pair", 0))

    def before_step(self, model: Any) -> None:
        self._io_pair = self._current_io_pair()
        self._step_began = time.monotonic()
        self._launched_at = None

    def after_launch(self) -> None:
        """The synchronous loop is about to wait for the device."""
        self._launched_at = time.monotonic()
        self._step_fences[self._io_pair] = self._next_fence()
        self._hold_routed()

    def after_step(self, result: None, model: Any) -> None:
        if self._launched_at is None:  # async batching does not wait within a step
            self.after_launch()

    def before_update(self) -> None:
        """Where the launch is most of a step, as on a CPU, deferring would delay output and save nothing."""
        launched_at = self._launched_at or self._step_began
        mostly_waited = time.monotonic() - launched_at > launched_at - self._step_began
        self._defers_to_launch = mostly_waited and not self._processor.use_async_batching
        if self._defers_to_launch:
            self._gc_threshold.postpone_collection()

    def after_update(self, result: None) -> None:
        self._take_routed(self._step_fences[self._current_io_pair()])
        if not self._defers_to_launch:
            self._hold_routed()
        elif self._fences:  # before the next step can reuse a slot that needs another look
            self._fences.take_results()

    def after_prepare(self, has_batch: bool) -> None:
        if has_batch:
            return
        self._hold_routed()
        if self._guard.is_holding:
            self._flush_fences(_IDLE_SECONDS, lambda: not self._processor.input_queue.empty())

    def before_pause(self) -> None:
        """The engine has synchronized with the device. During the pause, the cache's memory may be gone."""
        self._hold_routed()
        self._flush_fences(self._wait_seconds)

    def after_loop(self, *_: Any) -> None:
        """Callers take the end of the loop's thread for the end of its output."""
        self._hold_routed()
        self._flush_fences(self._wait_seconds)
        self._guard.wait()

    def _take_routed(self, step_fence: int) -> None:
        """Finds their requests now, as a retry may reuse an id. `step_fence` follows the step of their last tokens."""
        routed = self.routed
        if not routed:
            return
        self.routed = []
        streamed = Routed(step_fence, [], [], ())
        last = Routed(0, [], [], ())
        finished_status = RequestStatus.FINISHED  # looking up an enum's member is slow
        for output in routed:
            request = self._requests.get(output.request_id)
            if request is None and not output.generated_tokens:  # it was refused, or never forked
                self._deliver([output])
                continue
            if request is None:  # only if a hook has failed
                request = self._guard.add_request(str(output.request_id), 0, Client(output.request_id, None))
            group = last if output.status >= finished_status else streamed
            group.requests.append(request)
            group.outputs.append(output)
        if streamed.requests:
            self._unheld.append(streamed)
        if last.requests:
            finished = {request for request in last.requests if not self._is_scheduled(request.address.request_id)}
            for request in finished:
                self._requests.pop(request.address.request_id, None)
            # A fence of their own, after the fingerprints of the blocks that they have released.
            self._unheld.append(last._replace(fence=self._next_fence(), finished=finished))

    def _hold_routed(self) -> None:
        """Gives the collector all that is ready, and the guard all output."""
        self._gc_threshold.allow_collection()
        self._take_routed(self._fence)
        self._flush_fences()
        while self._unheld:
            self._guard.hold(outputs.to_hold(self._unheld.popleft(), self._deliver))

    def _is_scheduled(self, request_id: Any) -> bool:
        scheduler = self._processor.scheduler
        return request_id in scheduler.active_requests or request_id in scheduler.waiting_requests

    # The guard's orders

    def _carry_out_orders(self) -> None:
        orders = self._guard.orders
        while orders:
            order = orders.popleft()
            if not isinstance(order, Eviction):
                self._abort(order)
            elif order.pool <= len(self._allocators()):  # the pools after these are on the host, and cache nothing
                prefix_cache.evict(self._allocators()[order.pool - 1], order.pages)

    def _abort(self, order: Abort) -> None:
        client: Client = order.request.address
        is_running = self._requests.get(client.request_id) is order.request
        # The collector names tainted blocks only as it gets to their steps, and a retry may come sooner.
        block_tables = self._block_tables(client.request_id) if is_running else client.last_block_tables
        if order.position is not None and client.prompt_hash:
            self._stops.count_stop(client.prompt_hash)
            client.prompt_hash = 0
        if order.position is not None:
            for allocator, block_table in zip(self._allocators(), block_tables, strict=False):
                prefix_cache.evict(allocator, block_table[order.position // allocator.tokens_per_page :])
        if is_running:
            self._fail(client.request_id)

    def _fail(self, request_id: Any) -> None:
        processor = self._processor
        scheduler = processor.scheduler
        if state := scheduler.active_requests.get(request_id) or scheduler.waiting_requests.get(request_id):
            processor._handle_request_error(RuntimeError(ERROR_MESSAGE), state)  # also fails its unborn children
            self._hold_routed()
        scheduler.set_request_cancellation(request_id)
        for cancelled in scheduler.clear_cancelled_requests():
            processor.offloading_manager.free_request_cpu_cache(cancelled)
        scheduler.block_new_requests = False  # as after any request's end: its blocks are free
