"""What the front end tells the engine core of a request's images, sounds, videos and embeddings.

It travels in the request's trace headers, so it reaches a core on any host. The core's hook takes it out again.
"""

import json
from typing import Any, NamedTuple

_HEADER = "kvforensics-media"


class Payload(NamedTuple):
    """One run of the processor on one item. Caches hand its result to later requests."""

    number: int  # random
    content: int  # the digest of the item


class Item(NamedTuple):
    sent: int | None  # the digest of what the client sent, or of its earlier item if it sent only a uuid
    payload: Payload | None  # what the front end passed on in its place; None where that is not known
    lends: bool  # the payload was made for this request, and is cached under a name that the client chose


UNKNOWN = Item(sent=None, payload=None, lends=False)


def attach(request: Any, items: list[Item]) -> None:
    """`items` are in the order of the request's `mm_features`."""
    request.trace_headers = {**(request.trace_headers or {}), _HEADER: json.dumps(items)}


def detach(request: Any) -> list[Item]:
    """Every item is unknown if the front end is not recorded."""
    if _HEADER not in (request.trace_headers or {}):
        return [UNKNOWN] * len(request.mm_features or ())
    headers = dict(request.trace_headers)  # a request's samples share the original
    items = json.loads(headers.pop(_HEADER))
    request.trace_headers = headers or None
    return [Item(sent, Payload(*payload) if payload else None, lends) for sent, payload, lends in items]
