"""How an aborted request's error gets from the scheduler to its client."""

import contextvars
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvforensics.engines.common import wrap
from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from kvforensics.probe.hooks import caller_locals

_in_batch = contextvars.ContextVar("kvforensics_in_batch", default=False)


def hook_detokenizer(module: ModuleType) -> None:
    """Aborts take the tokens' route. On SGLang's own, they would overtake the tokens that were released before them."""
    wrap(module.DetokenizerManager, "init_request_dispatcher", _init_request_dispatcher)


def _init_request_dispatcher(original: Callable[..., None], manager: Any, /) -> None:
    original(manager)
    dispatch = manager._request_dispatcher

    def dispatch_or_forward(message: Any) -> Any:
        if type(message).__name__ != "AbortReq":
            return dispatch(message)
        # A retry may have the same id, and must not go on from this text.
        if hasattr(manager, "detokenize_state_table"):
            manager.detokenize_state_table.release(message.rid)
        else:
            manager.decode_status.pop(message.rid, None)
        return message

    manager._request_dispatcher = dispatch_or_forward


def hook_tokenizer_manager(module: ModuleType) -> None:
    """SGLang raises a 5xx abort, which would cost a batch its other answers."""
    wrap(module.TokenizerManager, "_collect_batch_responses", _collect_batch_responses)
    wrap(module.TokenizerManager, "_handle_abort_finish_reason", _handle_abort_finish_reason)


def _reports_each_answer() -> bool:
    """Scores and OpenAI's embeddings have no place for one item's error, so there the whole call fails."""
    call = caller_locals("_handle_batch_request")
    if call is None or caller_locals("score_request") is not None:
        return False
    http_request = call["request"]
    path = http_request.scope.get("path", "") if hasattr(http_request, "scope") else ""
    is_generation = type(call["obj"]).__name__ == "GenerateReqInput"
    return not path.startswith("/v1/") or (is_generation and path.endswith("/completions"))


async def _collect_batch_responses(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _in_batch.set(_reports_each_answer())  # the task for each answer copies it
    try:
        return await original(*args, **kwargs)
    finally:
        _in_batch.reset(token)


def _handle_abort_finish_reason(
    original: Callable[..., Any], manager: Any, out: Any, state: Any, is_stream: bool
) -> Any:
    """For a stream, SGLang returns the abort as the request's `finish_reason`."""
    is_stopped = out["meta_info"]["finish_reason"].get("message") == ERROR_MESSAGE
    return original(manager, out, state, is_stream or (is_stopped and _in_batch.get()))
