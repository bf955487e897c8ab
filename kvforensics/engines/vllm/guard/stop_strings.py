"""Makes a whole answer that a stop string ends wait for the fingerprints of its release, as any other does.

Only the front end sees the string. It would answer at once, and then abort the request in the core. Under the guard it
aborts first, and answers when the core has sent a last output.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE

# Values of `stop_reason`. A front end that is not hooked ignores the outputs' field, or the whole output.
_WILL_CONFIRM = "kvforensics: an abort will be confirmed"
_CONFIRMED = "kvforensics: aborted"
_MATCHED = "_kvforensics_stop_string"  # on a `RequestState` that waits for its last output


class AbortConfirmations:
    """The core's side."""

    def __init__(self) -> None:
        self._request_ids: set[str] = set()

    def add_request(self, request: Any) -> None:
        params = request.sampling_params
        if params and params.stop and params.output_kind == RequestOutputKind.FINAL_ONLY:
            self._request_ids.add(request.request_id)

    def announce(self, outputs: Any) -> None:
        """Without this, the front end could wait for a core that is not guarded."""
        for output in outputs.outputs if self._request_ids else ():
            if output.request_id in self._request_ids and output.finish_reason is None:
                output.stop_reason = _WILL_CONFIRM

    def free_request(self, request: Any) -> Any | None:
        """The `EngineCoreOutputs` that confirm its abort, if the front end may wait for that."""
        if request.request_id not in self._request_ids:
            return None
        self._request_ids.remove(request.request_id)
        if request.status != RequestStatus.FINISHED_ABORTED:
            return None
        output = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ABORT, stop_reason=_CONFIRMED)
        return EngineCoreOutputs(outputs=[output])


def process_outputs(original: Callable[..., Any], processor: Any, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The front end's side."""
    marked = [index for index, output in enumerate(outputs) if output.stop_reason or output.finish_reason is not None]
    outputs = list(outputs)
    watched = []
    for index in marked:
        output = outputs[index]
        state = processor.request_states.get(output.request_id)
        if state is None or output.stop_reason == ERROR_MESSAGE:
            continue
        if stop_string := getattr(state, _MATCHED, None):
            outputs[index] = _after_match(output, stop_string)
        elif output.stop_reason == _CONFIRMED:  # of an earlier request with this id, or of an abort by a pause
            outputs[index] = _ignored_output()
        elif output.stop_reason == _WILL_CONFIRM:
            state.detokenizer.update = functools.partial(_update, state.detokenizer.update, processor, state, output)
            watched.append(state)
    try:
        result = original(processor, outputs, *args, **kwargs)
    finally:
        for state in watched:
            del state.detokenizer.update
    result.reqs_to_abort.extend(state.request_id for state in watched if hasattr(state, _MATCHED))
    return result


def _update(original: Callable[..., str | None], processor: Any, state: Any, output: Any, *args: Any) -> None:
    """In place of the detokenizer's `update`. It keeps a match to itself, so that the request does not finish yet."""
    tokens_before = state.detokenizer.num_output_tokens()
    if stop_string := original(*args):
        setattr(state, _MATCHED, stop_string)
        if hasattr(processor, "_trim_surplus_tokens"):  # 0.29.0 keeps the accepted drafts that follow the string
            processor._trim_surplus_tokens(state, output, tokens_before)


def _after_match(output: Any, stop_string: str) -> Any:
    """The core runs on until it has the abort, and may finish the request by itself."""
    if output.finish_reason is None:
        return _ignored_output()
    return EngineCoreOutput(output.request_id, [], finish_reason=FinishReason.STOP, stop_reason=stop_string)


def _ignored_output() -> Any:
    """It names no request. It keeps the others' places, by which 0.36.0 finds their logprobs."""
    return EngineCoreOutput("", [])
