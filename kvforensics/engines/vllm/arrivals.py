"""What is known of a request when it reaches the engine core, on the thread that reads it."""

import contextlib
import functools
import hashlib
import weakref
from typing import Any

from kvforensics.engines.vllm import media
from kvforensics.engines.vllm.content_digest import digest
from kvforensics.probe.transport.link import open_links

_labels: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_items: "weakref.WeakKeyDictionary[Any, list[media.Item]]" = weakref.WeakKeyDictionary()


def watch(core: Any) -> None:
    """Prompt embeddings are hashed here, where it does not hold up the scheduler."""
    preprocess = core.preprocess_add_request

    @functools.wraps(preprocess)
    def preprocess_add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        told: list[tuple[media.Item, Any]] = []
        with contextlib.suppress(Exception):
            told = list(zip(media.detach(request), [each.data for each in request.mm_features or ()], strict=True))
        result = preprocess(self, request, *args, **kwargs)
        with contextlib.suppress(Exception):  # `labels` then calls it opaque, if it has more than tokens
            _note(result[0], request.external_req_id, told)
        return result

    core.preprocess_add_request = preprocess_add_request


def _note(request: Any, client_id: str, told: list[tuple[media.Item, Any]]) -> None:
    known = _labels[request] = {"client_id": client_id}
    if told:
        # Where the core's cache has drifted from the front end's, it may answer in place of data that did arrive.
        _items[request] = [
            item if data is None or data is feature.data else item._replace(payload=None, lends=False)
            for (item, data), feature in zip(told, request.mm_features, strict=True)
        ]
    if open_links and all(item.sent is not None for item in items(request)):  # on standby, nothing is hashed
        known["contents"] = list(_contents(request).items())


def items(request: Any) -> list[media.Item]:
    """One for each of the request's `mm_features`."""
    known = _items.get(request, [])
    return known + [media.UNKNOWN] * (len(request.mm_features) - len(known))


def labels(request: Any) -> dict[str, Any]:
    known = dict(_labels.get(request, {}))
    unread = "contents" not in known and (request.mm_features or request.prompt_embeds is not None)
    # Later input to a streaming request may bring images that are not seen here.
    known["opaque"] = bool(unread or request.resumable) or None
    if request.cache_salt:  # the workers do not otherwise learn it
        known["salt"] = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).hexdigest()
    return known


def _contents(request: Any) -> dict[int, int]:
    """A digest for each position at which an image or an embedding begins."""
    contents: dict[int, int] = {}
    for feature, item in zip(request.mm_features, items(request), strict=True):
        place = feature.mm_position
        # A video and its sound may begin at one position.
        contents[place.offset] = digest([contents.get(place.offset), item.sent, place.length])
    if request.prompt_embeds is not None:
        is_token = getattr(request, "prompt_is_token_ids", None)
        for position, row in enumerate(request.prompt_embeds):
            if not (is_token and is_token[position]):
                contents[position] = digest(row)
    return contents
