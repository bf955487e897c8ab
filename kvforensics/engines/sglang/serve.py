"""SGLang's front end: its HTTP server and tokenizer workers label each request, and `Engine` says when it stops."""

from types import ModuleType
from typing import Any

from kvforensics.errors import warn
from kvforensics.events import stopping
from kvforensics.events.settings import Settings
from kvforensics.probe import labels

_REQUESTS = ("TokenizedGenerateReqInput", "TokenizedEmbeddingReqInput")
_BATCHES = ("BatchTokenizedGenerateReqInput", "BatchTokenizedEmbeddingReqInput")
_UNSUPPORTED = "this SGLang's front end is not supported: requests keep the engine's own ids, and headers are not read"


def install(module: ModuleType) -> None:
    watch = {
        "tokenizer_manager": _watch_tokenizer_manager,
        "http_server": _watch_http_server,
        "engine": _watch_engine,
        "grpc_server": _watch_grpc_server,
    }
    try:
        watch[module.__name__.rpartition(".")[2]](module)
    except AttributeError:
        warn(_UNSUPPORTED)


def _watch_tokenizer_manager(module: ModuleType) -> None:
    labels.call_before(module.TokenizerManager, "_dispatch_to_scheduler", _label)
    for request_class in (module.GenerateReqInput, module.EmbeddingReqInput):
        labels.call_before(request_class, "normalize_batch_and_arguments", _note_given_ids)


def _watch_http_server(module: ModuleType) -> None:
    labels.track_http_requests(module.FastAPI)
    labels.call_before(module, "launch_server", _warn_of_rust_server)
    if hasattr(module, "_start_native_grpc_server_for_runtime"):
        labels.warn_if_called(module, "_start_native_grpc_server_for_runtime", "SGLang's --grpc-port")


def _watch_engine(module: ModuleType) -> None:
    labels.warn_if_called(module.Engine, "__init__", "SGLang's `Engine`, as scripts and Dynamo use it")
    labels.call_before(module.Engine, "shutdown", lambda *_, **__: stopping.announce(Settings.from_environment()))


def _watch_grpc_server(module: ModuleType) -> None:
    labels.warn_if_called(module, "serve_grpc", "SGLang's gRPC server")


def _warn_of_rust_server(*_: Any, **__: Any) -> None:
    from sglang.srt.environ import envs

    if hasattr(envs, "SGLANG_RUST_SERVER") and envs.SGLANG_RUST_SERVER.get():
        labels.warn_of_unread_headers("SGLang's Rust server")


def _note_given_ids(request: Any) -> None:
    """SGLang numbers a batch's one id, and draws new ids for the samples of n > 1."""
    response = labels.current_response()
    if response is None or not response.scope:
        # Offline, prompts that have an id each are answered each under its own.
        response = labels.begin_offline_call(_has_samples(request) or isinstance(request.rid, str))
    if response is None:
        return
    if isinstance(request.rid, str):
        response.add_aliases([request.rid])
    elif request.rid and _has_samples(request):
        response.add_aliases(request.rid)
    elif request.rid and response.scope.get("path") == "/v1/score":
        response.add_aliases([request.rid[0].rpartition("_")[0]])  # it has been numbered already


def _has_samples(request: Any) -> bool:
    sampling = request.sampling_params or {}
    return any(each.get("n", 1) != 1 for each in (sampling if isinstance(sampling, list) else [sampling]))


def _label(manager: Any, message: Any) -> None:
    kind = type(message).__name__
    requests = message.batch if kind in _BATCHES else [message] if kind in _REQUESTS else []
    if response := labels.current_response():
        for request in requests:
            response.label(str(request.rid), str(request.rid), port=manager.server_args.port)
