"""Holds an engine core's `EngineCoreOutputs`, and passes on what the guard releases."""

import copy
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from vllm.v1.engine import EngineCoreOutputs

from kvforensics.engines.vllm.guard.errors import error_output
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest

Message = tuple[int, Any]  # a client's index and its `EngineCoreOutputs`, as in the core's `output_queue`


class _Address(NamedTuple):
    client_index: int
    is_pooling: bool


class HeldOutputs:
    """The guard's thread keeps it alive, so it refers to nothing that holds the engine's memory."""

    def __init__(self, settings: Settings, guard_id: str, ranks: int, send: Callable[[Message], None]) -> None:
        self._send = send
        self._by_id = weakref.WeakValueDictionary[str, GuardedRequest]()
        self._replaced = weakref.WeakSet[GuardedRequest]()  # the front end would take their output for another's
        self._unsent: dict[int, int] = {}  # the fence of each held message, by its `id`
        self.guard = OutputGuard(settings, guard_id, ranks, self._send_error)

    def add_request(self, request: Any, last_fence: int) -> GuardedRequest:
        address = _Address(request.client_index, request.pooling_params is not None)
        guarded = self.guard.add_request(request.request_id, last_fence, address)
        if (earlier := self._by_id.get(request.request_id)) and not earlier.is_done:
            self._replaced.add(earlier)
        self._by_id[request.request_id] = guarded
        return guarded

    def last_fence(self) -> int:
        """Of the output that is held. 0 if there is none."""
        return max(self._unsent.copy().values(), default=0)

    def hold(
        self, fence: int, message: Message, requests: list[GuardedRequest], finished: Collection[GuardedRequest] = ()
    ) -> None:
        """`requests` has one for each of the message's outputs."""
        client_index, outputs = message

        def send(stopped: Collection[GuardedRequest]) -> None:
            try:
                sent = outputs
                if stopped or self._replaced:
                    left_out = {*stopped, *self._replaced.intersection(requests)}
                    sent = select(outputs, [index for index, each in enumerate(requests) if each not in left_out])
                self._send((client_index, sent))
            finally:
                del self._unsent[id(message)]

        self._unsent[id(message)] = fence
        counts = [len(output.new_token_ids) + (output.pooling_output is not None) for output in outputs.outputs]
        self.guard.hold(Output(fence, requests, counts, finished, send))

    def send_in_order(self, fence: int, message: Message) -> None:
        """For a message with no request's output. If statistics overtook earlier ones, a gauge would stay stale."""
        if self._unsent:
            self.hold(fence, message, [])
        else:
            self._send(message)

    def _send_error(self, request: GuardedRequest) -> None:
        if request not in self._replaced:
            client_index, is_pooling = request.address
            self._send((client_index, EngineCoreOutputs(outputs=[error_output(request.request_id, is_pooling)])))


def select(outputs: Any, indices: list[int]) -> Any:
    """A copy with only these requests' outputs. From 0.36.0 on, all their logprobs are in one array, by index."""
    selected = copy.copy(outputs)
    selected.outputs = [outputs.outputs[index] for index in indices]
    if (packed := getattr(outputs, "packed_logprobs", None)) is not None:
        rows = [(new, old, len(packed.slice_request(old).logprobs)) for new, old in enumerate(indices)]
        selected.packed_logprobs = packed.gather_requests(rows, len(indices))
    return selected
