"""What a stopped request's client gets: vLLM's own error finish, which its front end must not lose."""

import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import torch
import vllm.exceptions
import vllm.outputs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, FinishReason

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.guard import stop_strings
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE

_ERROR = None  # 0.29.0 has no such type
if hasattr(vllm.outputs, "RequestError"):
    _ERROR = vllm.outputs.RequestError("kv_cache_unverified", ERROR_MESSAGE, retryable=True)


def error_output(request_id: str, is_pooling: bool) -> Any:
    output = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, stop_reason=ERROR_MESSAGE)
    if _ERROR:
        output.error = _ERROR
    if is_pooling:  # the front end fails without a tensor, and an empty one would fail an offline batch of scores
        output.pooling_output = torch.full((1,), torch.nan)
    return output


@functools.cache
def hook_front_end() -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    wrap(OutputProcessor, "process_outputs", stop_strings.process_outputs)
    wrap(OutputProcessor, "process_outputs", _process_outputs)


def _process_outputs(original: Callable[..., Any], processor: Any, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    stopped_ids = [output.request_id for output in outputs if output.stop_reason == ERROR_MESSAGE]
    states = list(filter(None, map(processor.request_states.get, stopped_ids)))
    if not states:
        return original(processor, outputs, *args, **kwargs)
    sessions = [state.request_id for state in states if state.streaming_input]
    for state in states:
        state.streaming_input = False  # 0.29.0 would wait for more input
        # 0.29.0 leaves an error finish out of a stream that has had no token, and returns it as an embedding.
        if state.queue is not None and not _ERROR:
            state.queue.put(vllm.exceptions.GracefulHTTPError(ERROR_MESSAGE, HTTPStatus.SERVICE_UNAVAILABLE))
        if state.output_kind == RequestOutputKind.FINAL_ONLY:
            state._new_completion_output = functools.partial(_without_tokens, state.request_index)
    result = original(processor, outputs, *args, **kwargs)
    result.reqs_to_abort.extend(sessions)  # input that was on its way has started them anew
    for state in states:
        if state.parent_req and state.queue is not None:  # with n > 1, the error has ended the whole response
            result.reqs_to_abort.extend(processor.abort_requests([state.parent_req.request_id], internal=True))
    pooled = {state.external_req_id for state in states if state.detokenizer is None}
    for output in result.request_outputs:
        if _ERROR and output.request_id in pooled:  # offline, vLLM sets it only for a miss in the multimodal cache
            output.error = _ERROR
    return result


def _without_tokens(index: int, *_: Any, **__: Any) -> Any:
    """A whole answer would have the tokens so far, some of which may follow a write that was found only later."""
    return vllm.outputs.CompletionOutput(index, "", [], None, None, finish_reason="error", stop_reason=ERROR_MESSAGE)
