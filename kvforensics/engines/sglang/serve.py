"""SGLang's front end: its HTTP server and tokenizer workers label each request, and `Engine` says when it stops."""

from types import ModuleType
from typing import Any

from kvforensics.engines.sglang import mm_front_end
from kvforensics.errors import warn
from kvforensics.events import stopping
from kvforensics.events.settings import Settings
from kvforensics.probe import labels

_REQUESTS = ("TokenizedGenerateReqInput", "TokenizedEmbeddingReqInput")
_BATCHES = ("BatchTokenizedGenerateReqInput", "BatchTokenizedEmbeddingReqInput")
_UNSUPPORTED = "this SGLang's front end is not supported: requests keep the engine's own ids, and headers are not read"


def install(module: ModuleType) -> None:
    installers = {
        "tokenizer_manager": _hook_tokenizer_manager,
        "detokenizer_manager": _hook_detokenizer,
        "http_server": _hook_http_server,
        "engine": _hook_engine,
        "grpc_server": _hook_grpc_server,
    }
    try:
        installers[module.__name__.rpartition(".")[2]](module)
    except AttributeError:
        warn(_UNSUPPORTED)


def _hook_tokenizer_manager(module: ModuleType) -> None:
    labels.call_before(module.TokenizerManager, "_dispatch_to_scheduler", _label)
    for request_class in (module.GenerateReqInput, module.EmbeddingReqInput):
        labels.call_before(request_class, "normalize_batch_and_arguments", _add_client_ids)
    mm_front_end.install(module.TokenizerManager)
    if _is_guarded():
        from kvforensics.engines.sglang.guard import front_end

        front_end.hook_tokenizer_manager(module)


def _hook_detokenizer(module: ModuleType) -> None:
    if _is_guarded():
        from kvforensics.engines.sglang.guard import front_end

        front_end.hook_detokenizer(module)


def _is_guarded() -> bool:
    settings = Settings.from_environment()
    return bool(settings and settings.guard)


def _hook_http_server(module: ModuleType) -> None:
    labels.track_http_requests(module.FastAPI)
    labels.call_before(module, "launch_server", _warn_of_rust_server)
    if hasattr(module, "_start_native_grpc_server_for_runtime"):
        labels.warn_if_called(module, "_start_native_grpc_server_for_runtime", "SGLang's --grpc-port")


def _hook_engine(module: ModuleType) -> None:
    labels.warn_if_called(module.Engine, "__init__", "SGLang's `Engine`, as scripts and Dynamo use it")
    labels.call_before(module.Engine, "shutdown", lambda *_, **__: stopping.announce(Settings.from_environment()))


def _hook_grpc_server(module: ModuleType) -> None:
    labels.warn_if_called(module, "serve_grpc", "SGLang's gRPC server")


def _warn_of_rust_server(*_: Any, **__: Any) -> None:
    from sglang.srt.environ import envs

    if hasattr(envs, "SGLANG_RUST_SERVER") and envs.SGLANG_RUST_SERVER.get():
        labels.warn_of_unread_headers("SGLang's Rust server")


def _add_client_ids(request: Any) -> None:
    """Keeps the client's own `rid`: SGLang adds suffixes to a batch's, and draws new ones when n > 1."""
    response = labels.current_response()
    if response is None or not response.scope:
        # Offline, a list of ids means one response for each prompt.
        response = labels.begin_offline_call(_has_parallel_samples(request) or isinstance(request.rid, str))
    if response is None:
        return
    if isinstance(request.rid, str):
        response.add_aliases([request.rid])
    elif request.rid and _has_parallel_samples(request):
        response.add_aliases(request.rid)
    elif request.rid and response.scope.get("path") == "/v1/score":
        response.add_aliases([request.rid[0].rpartition("_")[0]])  # it already has a suffix


def _has_parallel_samples(request: Any) -> bool:
    sampling = request.sampling_params or {}
    return any(params.get("n", 1) != 1 for params in (sampling if isinstance(sampling, list) else [sampling]))


def _label(manager: Any, message: Any) -> None:
    kind = type(message).__name__
    response = labels.current_response()
    if response and kind in _BATCHES + _REQUESTS:
        for request in message.batch if kind in _BATCHES else [message]:
            response.label(str(request.rid), str(request.rid), port=manager.server_args.port)
