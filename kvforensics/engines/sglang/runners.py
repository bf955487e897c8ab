"""What SGLang's runners give the model. Each copies the batch into buffers of its own, and a graph's are padded."""

from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.events.gap_reasons import GapReason

# Under these, attention runs between the captured pieces, with new metadata for each step.
_PIECEWISE = ("BreakableCudaGraphBackend", "TcPiecewiseCudaGraphBackend")


class ModelInputs(NamedTuple):
    """Entries after the last request's are padding."""

    forward_mode: Any  # with DP attention, a decode step may run as an extend beside another rank's
    input_ids: Tensor
    positions: Tensor
    out_cache_loc: Tensor
    graph_runner: Any = None  # the decode graph runner, if it replays the step
    gap: str | None = None  # why the kernel's block table cannot be read, if it cannot
    batch: Any = None  # the runner's copy of the `ForwardBatch`, unless a decode graph replays the step


def from_load_batch(runner: Any, result: Any) -> ModelInputs | None:
    """For the eager runner and the prefill graph runner. None for a subclass of either."""
    batch = result[0] if isinstance(result, tuple) else result
    runner_class = type(runner).__name__
    if runner_class not in ("EagerRunner", "PrefillCudaGraphRunner"):
        return None
    # Cloned, as Gemma's multimodal models add 1 to their positions in place.
    inputs = ModelInputs(batch.forward_mode, batch.input_ids, batch.positions.clone(), batch.out_cache_loc, batch=batch)
    if runner_class == "EagerRunner":
        return inputs
    if getattr(runner, "enable_cp_bcg_capture", False):
        # The batch may now have only this rank's share of the positions. The runner's buffer still has them all.
        positions = runner.buffer_registry.get_slot("positions").buffer
        inputs = inputs._replace(positions=positions[: len(batch.input_ids)].clone())
    if (backend := type(runner.backend).__name__) not in _PIECEWISE:
        return inputs._replace(gap=GapReason.PREFILL_GRAPH_UNREAD.message(backend=backend))
    # Attention is given only the real tokens. Where a fused kernel stores the padding too, fingerprints show it.
    return inputs._replace(out_cache_loc=inputs.out_cache_loc[: runner.raw_num_tokens])


def from_forward_batch(batch: Any) -> ModelInputs:
    """The fallback for a step that none of the known runners ran."""
    gap = GapReason.GRAPH_RUNNER_UNREAD.message()
    return ModelInputs(batch.forward_mode, batch.input_ids, batch.positions, batch.out_cache_loc, gap=gap)


class DecodeGraphInputs:
    """The decode graph runner's buffers never move, so the views of the last replay can mostly be used again."""

    def __init__(self) -> None:
        self._buffers: Any = None
        self._num_tokens = 0
        self._views: list[Tensor] = []

    def after_replay(self, runner: Any, batch: Any) -> ModelInputs | None:
        """None for a subclass, which may have other buffers."""
        if type(runner).__name__ != "DecodeCudaGraphRunner":
            return None
        num_tokens = runner.bs * runner.captured_req_width
        if self._buffers is not runner.buffers or self._num_tokens != num_tokens:
            self._buffers = runner.buffers
            self._num_tokens = num_tokens
            self._views = [runner.buffers.input_ids[:num_tokens], runner.buffers.out_cache_loc[:num_tokens]]
        input_ids, out_cache_loc = self._views
        # The model may have changed the graph's copy of the positions.
        return ModelInputs(runner.capture_forward_mode, input_ids, batch.positions, out_cache_loc, graph_runner=runner)
