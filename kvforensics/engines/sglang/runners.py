"""What SGLang's runners give the model. Each copies the batch into buffers of its own, and a graph's are padded."""

from typing import Any, NamedTuple

from torch import Tensor

# Under these, attention runs between the captured pieces, with metadata that is made anew for each step.
_PIECEWISE = ("BreakableCudaGraphBackend", "TcPiecewiseCudaGraphBackend")


class Inputs(NamedTuple):
    """Tokens and writes after the last request's are padding."""

    mode: Any  # with data-parallel attention, a decode step may run as a prefill beside another rank's
    tokens: Tensor
    positions: Tensor
    writes: Tensor
    graph: Any = None  # the decode graph runner, if it replays the step
    unread: str | None = None  # why the kernel's block table is out of reach, if it is


def loaded(runner: Any, result: Any) -> Inputs | None:
    """From `load_batch` of the eager runner or the prefill graph runner. None for a subclass of either."""
    batch = result[0] if isinstance(result, tuple) else result
    kind = type(runner).__name__
    if kind not in ("EagerRunner", "PrefillCudaGraphRunner"):
        return None
    # A copy: Gemma's multimodal models add 1 to their positions in place.
    inputs = Inputs(batch.forward_mode, batch.input_ids, batch.positions.clone(), batch.out_cache_loc)
    if kind == "EagerRunner":
        return inputs
    if (backend := type(runner.backend).__name__) not in _PIECEWISE:
        return inputs._replace(unread=f"a prefill graph of {backend} has a block table that is not read")
    # Attention is given the real tokens alone. Where a fused kernel stores the padding too, fingerprints show it.
    return inputs._replace(writes=inputs.writes[: runner.raw_num_tokens])


def unknown(batch: Any) -> Inputs:
    """The scheduler's own, for a step that none of the known runners ran."""
    why = "a step ran in a graph runner whose inputs and block table are not read"
    return Inputs(batch.forward_mode, batch.input_ids, batch.positions, batch.out_cache_loc, unread=why)


class Replays:
    """The decode graph runner's buffers never move, so the views of the last replay mostly serve again."""

    def __init__(self) -> None:
        self._buffers: Any = None
        self._size = 0
        self._views: list[Tensor] = []

    def inputs(self, runner: Any, batch: Any) -> Inputs | None:
        """Call after the replay. None for a subclass, which may have other buffers."""
        if type(runner).__name__ != "DecodeCudaGraphRunner":
            return None
        mode = runner.capture_forward_mode
        size = runner.bs * runner.captured_req_width
        if self._buffers is not runner.buffers or self._size != size:
            self._buffers = runner.buffers
            self._size = size
            self._views = [runner.buffers.input_ids[:size], runner.buffers.out_cache_loc[:size]]
        tokens, writes = self._views
        # The model may have changed the graph's copy of the positions.
        return Inputs(mode, tokens, batch.positions, writes, graph=runner)
