"""What is known of a request when it reaches the engine core, on the thread that reads it."""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kvforensics.probe.adapters import host_bytes
from kvforensics.probe.link import open_links

_labels: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


def watch(core: Any) -> None:
    """Images are hashed here, where it does not hold up the scheduler."""
    preprocess = core.preprocess_add_request

    @functools.wraps(preprocess)
    def preprocess_add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(self, request, *args, **kwargs)
        with contextlib.suppress(Exception):  # `labels` then calls it opaque, if it has more than tokens
            known = _labels[result[0]] = {"client_id": request.external_req_id}
            if open_links:  # on standby, nothing is hashed
                known["contents"] = list(_contents(result[0]))
        return result

    core.preprocess_add_request = preprocess_add_request


def labels(request: Any) -> dict[str, Any]:
    known = dict(_labels.get(request, {}))
    unread = "contents" not in known and (request.mm_features or request.prompt_embeds is not None)
    # Later input to a streaming request may bring images that are not seen here.
    known["opaque"] = bool(unread or request.resumable) or None
    if request.cache_salt:  # the workers do not otherwise learn it
        known["salt"] = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).hexdigest()
    return known


def _contents(request: Any) -> Iterator[tuple[int, int]]:
    """A digest for each position at which an image or an embedding begins. The engine's own may be a client's name."""
    for feature in request.mm_features:
        fields = [(name, feature.data[name].data) for name in sorted(feature.data)]
        if not any(isinstance(value, Tensor | list) for _, value in fields):
            raise LookupError("only its address in shared memory is here")
        yield feature.mm_position.offset, _digest([feature.modality, feature.mm_position.length, fields])
    if request.prompt_embeds is not None:
        is_token = getattr(request, "prompt_is_token_ids", None)
        for position, row in enumerate(request.prompt_embeds):
            if not (is_token and is_token[position]):
                yield position, _digest(row)


def _digest(value: Any) -> int:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield host_bytes(value)
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for each in value:
            yield from _pieces(each)
    elif isinstance(value, str | int | float):
        yield f"{value!r},".encode()
    else:
        raise LookupError("its content is not here")
