"""The HTTP process of `transformers serve`, which labels each request."""

import functools
from contextvars import ContextVar
from typing import Any

from kvforensics.errors import describe_error, warn
from kvforensics.events.settings import Settings
from kvforensics.probe import labels
from kvforensics.probe.transport.client import cannot_guard

_engine_client: ContextVar[Any] = ContextVar("kvforensics_engine_client", default=None)


def install(model_manager: Any) -> None:
    from transformers.cli.serving import utils

    settings = Settings.from_environment()
    if settings and settings.guard and hasattr(model_manager, "GenerateRunner"):
        _report_unguarded_runners(model_manager.GenerateRunner)
    try:
        middleware = utils.RequestIdMiddleware
        send = model_manager.EngineClient._send_request
        make_id = model_manager.make_request_id
    except AttributeError:
        warn("this `transformers serve` is not supported: requests keep the engine's own ids, and headers are not read")
        return

    @functools.wraps(send)
    async def send_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        _engine_client.set(self)
        return await send(self, *args, **kwargs)

    @functools.wraps(make_id)
    def make_request_id(*args: Any, **kwargs: Any) -> Any:
        request_id = make_id(*args, **kwargs)
        try:
            _label(str(request_id))
        except Exception as error:
            warn(f"request {request_id} keeps the engine's own id ({describe_error(error)})")
        return request_id

    labels.track_http_requests(middleware)
    model_manager.EngineClient._send_request = send_request
    model_manager.make_request_id = make_request_id


def _report_unguarded_runners(runner_class: Any) -> None:
    """The server decides for each model whether it runs on continuous batching, which a subclass does."""
    init = runner_class.__init__

    @functools.wraps(init)
    def report_and_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(self) is runner_class:
            cannot_guard(
                "this model is served without a paged cache; use --continuous-batching and a model that has it"
            )
        init(self, *args, **kwargs)

    runner_class.__init__ = report_and_init


def _label(request_id: str) -> None:
    if response := labels.current_response():
        # Each model has its own process and its own count of requests.
        process = _engine_client.get().managed_process
        response.label(request_id, response.scope["state"]["request_id"], pid=process.pid if process else 0)
