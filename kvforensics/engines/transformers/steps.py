"""A forward pass's `StepInputs`. A decode step that repeats the last one gets the same ones, with no tensor indexed."""

import array
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.common import describe_memory
from kvforensics.engines.transformers import layout
from kvforensics.engines.transformers.requests import RequestTracker
from kvforensics.events.runs import Array
from kvforensics.events.wire import Integers
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.inputs import StepInputs


class StepReader:
    def __init__(self, pools: list[KVPool], requests: RequestTracker, layer_types: list[str]) -> None:
        self._pools = pools
        self._requests = requests
        self._layer_types = layer_types
        self._batch: list[Any] | None = None  # from `read_batch` until its step
        self._states: list[Any] = []
        self._numbers: list[int] = []
        # The last decode step's inputs and their memory, for each set of buffers: async batching has two.
        self._last: list[tuple[list[Any], StepInputs] | None] = [None, None]

    def written_indices(self, runner: Any, batch_data: dict[str, Any]) -> list[tuple[KVPool, Tensor]]:
        _, requests_in_batch = _scheduled(runner)
        num_reqs = len(requests_in_batch)
        attn_metadata = self._attn_metadata(runner, batch_data, num_reqs)
        return [(metadata.pool, metadata.written_indices(num_reqs)) for metadata in attn_metadata]

    def _attn_metadata(self, runner: Any, batch_data: dict[str, Any], num_reqs: int) -> list[AttentionMetadata]:
        allocators = runner.cache.cache_allocators.values()
        return [
            layout.attention_metadata(pool, allocator, batch_data, num_reqs)
            for pool, allocator in zip(self._pools, allocators, strict=True)
        ]

    def read_batch(self, runner: Any) -> None:
        """Call once a batch is scheduled: the engine has just been through its requests, so they are cheap to read."""
        _, requests_in_batch = _scheduled(runner)
        self._batch = requests_in_batch
        self._states = [future.state for future in requests_in_batch]
        self._numbers = self._requests.numbers_of_batch(self._states)

    def inputs(self, runner: Any, batch_data: dict[str, Any]) -> StepInputs:
        """Call on the engine's stream."""
        io_pair, requests_in_batch = _scheduled(runner)
        if requests_in_batch is not self._batch:  # the engine makes a new list for each batch
            self.read_batch(runner)
        self._batch = None  # or its objects would outlive the engine's use of them, and be freed cold
        states = self._states
        numbers = self._numbers
        # Without a block table, the kernel's indices change their shape at every step.
        memory = None if batch_data["block_table"] is None else self._memory_of(batch_data)
        last = self._last[io_pair]
        if last and last[0] == memory and last[1].requests is numbers:
            return last[1]
        inputs = StepInputs(
            numbers,
            batch_data["input_ids"][0],
            batch_data["position_ids"][0],
            batch_data["cu_seq_lens_q"],
            self._attn_metadata(runner, batch_data, len(states)),
            max_seq_lens=partial(_seq_lens, states),
            token_ids_of=partial(_token_ids, states),
            reusable=memory is not None,
        )
        if memory is not None:
            self._last[io_pair] = memory, inputs
        return inputs

    def _memory_of(self, batch_data: dict[str, Any]) -> list[Any]:
        """Where a decode step's tensors lie."""
        tensors = [
            batch_data["input_ids"],
            batch_data["position_ids"],
            batch_data["cu_seq_lens_q"],
            batch_data["block_table"],
        ]
        for layer_type in self._layer_types:
            tensors.append(batch_data["cu_seq_lens_k"][layer_type])
        return describe_memory(*tensors)


def _scheduled(runner: Any) -> tuple[int, list[Any]]:
    """Which set of buffers the step uses, and its `FutureRequestState`s."""
    io = runner.inputs_and_outputs
    if hasattr(io, "io_pairs"):
        return io.current_pair, io.io_pairs[io.current_pair].host_io.requests_in_batch
    return 0, io.requests_in_batch


def _seq_lens(states: list[Any]) -> Array:
    return np.array([state.position_offset for state in states])


def _token_ids(states: list[Any], row: int, start: int, stop: int) -> Integers:
    state = states[row]
    prompt_length = len(state.initial_tokens)
    if stop <= prompt_length < 2 * (stop - start):  # for most of a prompt, slicing the list costs more than it saves
        prompt = array.array("Q")  # converts three times as fast as "q"
        prompt.fromlist(state.initial_tokens)
        return np.frombuffer(prompt, np.int64)[start:stop]
    token_ids: list[int] = state.initial_tokens[start:stop]
    if stop > prompt_length:
        token_ids += state.generated_tokens[max(start - prompt_length, 0) : stop - prompt_length]
    return token_ids
