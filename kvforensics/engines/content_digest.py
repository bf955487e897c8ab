"""A digest of an image, audio, a video or an embedding. An engine's own hash may be one that the client chose."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.probe.lora import host_bytes


class UnknownContent(Exception):
    """A value is of a type whose content we cannot read."""


def digest(value: Any) -> int:
    """It need not be secret: the collector stores it keyed."""
    hasher = hashlib.sha256()
    for piece in _pieces(value):
        hasher.update(piece)
    return int.from_bytes(hasher.digest()[:8], "little", signed=True)


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield host_bytes(value.cpu())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, list | tuple):
        yield f"[{len(value)},".encode()
        for element in value:
            yield from _pieces(element)
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda pair: str(pair[0])))
    elif isinstance(value, bytes):
        yield f"b{len(value)},".encode()
        yield value
    elif isinstance(value, str | int | float | None):
        yield f"{value!r},".encode()
    elif hasattr(value, "original_bytes"):
        # The decoded media counts, so that one picture in two lossless formats is one picture.
        yield from _pieces(value.media)
    elif hasattr(value, "getpalette"):  # a Pillow image
        yield from _pieces([value.mode, value.size, value.getpalette(), value.info.get("transparency")])
        yield value.tobytes()
    else:
        raise UnknownContent
