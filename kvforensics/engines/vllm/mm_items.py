"""What the front end tells the engine core about a request's images, audio, videos and embeddings.

It travels in the request's trace headers, so it reaches a core on any host. The core's hook takes it out again.
"""

import json
from typing import Any, NamedTuple

_HEADER = "kvforensics-media"


class ProcessedItem(NamedTuple):
    """One run of the multimodal processor on one item. Caches hand its result to later requests."""

    id: int  # random
    digest: int  # of the item


class MMItem(NamedTuple):
    sent: int | None  # the digest of what the client sent, or of its earlier item if it sent only a uuid
    processed: ProcessedItem | None  # what the front end passed on in its place; None where that is not known
    fills_cache: bool  # it was processed for this request, and is cached under a uuid that the client chose
    key: int | None = None  # a digest of the item and its mm hash, if the client sent data


UNKNOWN = MMItem(sent=None, processed=None, fills_cache=False)


def attach(request: Any, items: list[MMItem]) -> None:
    """`items` are in the order of the request's `mm_features`."""
    request.trace_headers = {**(request.trace_headers or {}), _HEADER: json.dumps(items)}


def read(request: Any) -> list[MMItem]:
    """Every item is unknown if the front end is not recorded."""
    if _HEADER not in (request.trace_headers or {}):
        return [UNKNOWN] * len(request.mm_features or ())
    items = json.loads(request.trace_headers[_HEADER])
    return [MMItem(sent, ProcessedItem(*processed) if processed else None, *rest) for sent, processed, *rest in items]


def detach(request: Any) -> list[MMItem]:
    items = read(request)
    if _HEADER in (request.trace_headers or {}):
        headers = dict(request.trace_headers)  # a request's samples share the original
        del headers[_HEADER]
        request.trace_headers = headers or None
    return items
