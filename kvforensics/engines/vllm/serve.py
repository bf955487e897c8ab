"""The HTTP process of `vllm serve`, which labels each request."""

import functools
from typing import Any

from kvforensics.errors import warn
from kvforensics.probe import labels
from kvforensics.probe.source import describe


def install(app: Any) -> None:
    try:
        from vllm.v1.engine.output_processor import OutputProcessor

        add, application = OutputProcessor.add_request, app.FastAPI
    except (ImportError, AttributeError):
        warn("this `vllm serve` is not supported: ids may keep a suffix of the engine's, and headers are not read")
        return

    @functools.wraps(add)
    def add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if (state := labels.http_state()) is not None:
                # One response may stand for many of the engine's requests: prompts, samples and beams.
                response = state.get("request_metadata")
                labels.label(request.request_id, response.request_id if response else request.external_req_id)
        except Exception as error:
            warn(f"a request keeps the engine's own id ({describe(error)})")
        return add(self, request, *args, **kwargs)

    labels.follow_requests(application)
    OutputProcessor.add_request = add_request
