"""A request's client id, salt and multimodal digests, taken when it reaches the engine core."""

import contextlib
import hashlib
import weakref
from collections.abc import Callable
from typing import Any

from kvforensics.engines.content_digest import digest
from kvforensics.engines.vllm import mm_items
from kvforensics.engines.vllm.mm_items import MMItem
from kvforensics.probe.transport.link import open_links

_labels: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_items: "weakref.WeakKeyDictionary[Any, list[MMItem]]" = weakref.WeakKeyDictionary()


def preprocess_add_request(original: Callable[..., Any], core: Any, /, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs on the core's input thread, so hashing prompt embeddings here does not hold up the scheduler."""
    received: list[tuple[MMItem, Any]] = []
    with contextlib.suppress(Exception):
        items = mm_items.detach(request)
        received = list(zip(items, [feature.data for feature in request.mm_features or ()], strict=True))
    result = original(core, request, *args, **kwargs)
    with contextlib.suppress(Exception):  # `labels_of` then calls the request opaque, if it has more than tokens
        _store(result[0], request.external_req_id, received)
    return result


def _store(request: Any, client_id: str, received: list[tuple[MMItem, Any]]) -> None:
    labels: dict[str, Any] = {"client_id": client_id}
    _labels[request] = labels
    if received:
        # If the core's cache has drifted from the front end's, it may replace data that did arrive.
        _items[request] = [
            item if data is None or data is feature.data else item._replace(processed=None, fills_cache=False)
            for (item, data), feature in zip(received, request.mm_features, strict=True)
        ]
    if open_links and all(item.sent is not None for item in items_of(request)):  # on standby, nothing is hashed
        labels["contents"] = list(_digests_by_position(request).items())


def items_of(request: Any) -> list[MMItem]:
    """One for each of the request's `mm_features`."""
    known = _items.get(request, [])
    return known + [mm_items.UNKNOWN] * (len(request.mm_features) - len(known))


def labels_of(request: Any) -> dict[str, Any]:
    labels = dict(_labels.get(request, {}))
    unhashed = "contents" not in labels and (request.mm_features or request.prompt_embeds is not None)
    # Later input to a streaming request may bring images that are not seen here.
    labels["opaque"] = bool(unhashed or request.resumable) or None
    if request.cache_salt:  # the workers do not otherwise learn it
        labels["salt"] = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).hexdigest()
    return labels


def _digests_by_position(request: Any) -> dict[int, int]:
    """A digest for each position at which an image or an embedding begins."""
    digests: dict[int, int] = {}
    for feature, item in zip(request.mm_features, items_of(request), strict=True):
        placeholder = feature.mm_position
        # A video and its audio may begin at the same position.
        digests[placeholder.offset] = digest([digests.get(placeholder.offset), item.sent, placeholder.length])
    if request.prompt_embeds is not None:
        is_token = getattr(request, "prompt_is_token_ids", None)
        for position, row in enumerate(request.prompt_embeds):
            if not (is_token and is_token[position]):
                digests[position] = digest(row)
    return digests
