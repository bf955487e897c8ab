"""vLLM's front end: the HTTP process of `vllm serve` labels each request, and says when it stops its engines."""

import re
from types import ModuleType
from typing import Any

from kvforensics.errors import warn
from kvforensics.events import stopping
from kvforensics.events.settings import Settings
from kvforensics.probe import labels
from kvforensics.probe.hooks import caller_locals

# What the pooling and scoring endpoints add to a response's id for each of its prompts.
_PROMPT_NUMBER = re.compile(r"(-prompt-\d+-chunk|-query|-doc)?-\d+$")
_UNSUPPORTED = "this vLLM's front end is not supported: ids may keep a suffix of the engine's, and headers are not read"


def install(module: ModuleType) -> None:
    installers = {"app": _hook_app, "async_llm": _hook_async_llm, "llm_engine": _hook_llm, "utils": _hook_processes}
    try:
        installers[module.__name__.rpartition(".")[2]](module)
    except (ImportError, AttributeError):
        warn(_UNSUPPORTED)


def _hook_app(module: ModuleType) -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    labels.track_http_requests(module.FastAPI)
    labels.call_before(OutputProcessor, "add_request", _label)


def _hook_async_llm(module: ModuleType) -> None:
    labels.call_before(module.AsyncLLM, "__init__", _warn_unless_http)
    _hook_guard(module.AsyncLLM)


def _hook_llm(module: ModuleType) -> None:
    labels.warn_if_called(module.LLMEngine, "__init__", "vLLM's offline `LLM`")
    _hook_guard(module.LLMEngine)


def _hook_guard(engine_class: type) -> None:
    settings = Settings.from_environment()
    if settings and settings.guard:
        labels.call_before(engine_class, "__init__", _start_guard)


def _start_guard(*_: Any, **__: Any) -> None:
    from kvforensics.engines.vllm.guard import errors

    errors.hook_front_end()


def _hook_processes(module: ModuleType) -> None:
    labels.call_before(module, "shutdown", _announce_stop)
    if hasattr(module, "RustFrontendProcessManager"):
        labels.warn_if_called(module.RustFrontendProcessManager, "__init__", "vLLM's Rust front end")


def _warn_unless_http(*_: Any, **__: Any) -> None:
    if caller_locals("serve_grpc") is not None:
        labels.warn_of_unread_headers("vLLM's gRPC server")
    elif caller_locals("run_server_worker") is None:
        labels.warn_of_unread_headers("a front end other than `vllm serve`, such as Dynamo")


def _announce_stop(procs: list[Any], *_: Any, **__: Any) -> None:
    """vLLM also comes here after one of its processes has died."""
    if procs and all(process.is_alive() for process in procs):
        stopping.announce(Settings.from_environment())


def _label(processor: Any, request: Any, *_: Any, **__: Any) -> None:
    if response := labels.current_response():
        # One response may stand for many of the engine's requests: prompts, samples and beams.
        metadata = response.scope.get("state", {}).get("request_metadata")
        client_id = metadata.request_id if metadata else _PROMPT_NUMBER.sub("", request.external_req_id)
        response.label(request.request_id, client_id)
