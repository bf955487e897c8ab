"""Takes a digest of each multimodal item in SGLang's front end, before a cache or a client's hash can stand in for it.

The digest is of the encoder's input. SGLang rightly shares KV between two files that give the same pixels.
"""

import asyncio
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.common import recording_settings, wrap
from kvforensics.engines.content_digest import UnknownContent, digest
from kvforensics.engines.sglang import sent_inputs
from kvforensics.engines.sglang.embeddings import row_digests
from kvforensics.engines.sglang.sent_inputs import SentInputs
from kvforensics.errors import describe_error, warn
from kvforensics.probe import hooks

_HOST_COPY = "kvforensics_encoder_input"  # on an item, from before its features leave for a GPU pool
_DIGESTS = "kvforensics_item_digests"  # on the client's request, which the samples of one prompt copy

# By the id() of each image that is being looked up in the processor cache: SGLang's SHA-256 of its bytes, once read.
_read_sources: dict[int, str | None] = {}
# Whether the processor cache has answered this task with an item that is not known to be the one it sent.
_was_substituted: ContextVar[bool] = ContextVar("kvforensics_was_substituted", default=False)


def install(manager_class: Any) -> None:
    sent_inputs.install()
    _call_before(manager_class, "_tokenize_one_request", lambda manager, *_: _hook(manager.mm_processor.__class__))
    _call_before(manager_class, "_send_one_request", lambda manager, request: _attach(manager, [request]))
    _call_before(manager_class, "_send_batch_request", _attach)


def _call_before(owner: Any, method: str, call: Callable[..., None]) -> None:
    hooks.attach_always(owner, method, call, on_failure=_warn_once)


@functools.cache
def _warn_once(error: str) -> None:
    warn(f"what clients send as images, audio or video cannot be read ({error}); such requests are unverified")


@functools.cache
def _hook(processor_class: Any) -> None:
    """Each model has its own processor class, and a text model has none."""
    if hasattr(processor_class, "prepare_media_artifacts"):
        wrap(processor_class, "snapshot_media_source", _snapshot_media_source)
        wrap(processor_class, "prepare_media_artifacts", _prepare_media_artifacts)
    if hasattr(processor_class, "_prepare_mm_items_for_transport"):
        _call_before(processor_class, "_prepare_mm_items_for_transport", _copy_to_host)
    if hasattr(processor_class, "process_mm_data_async"):
        wrap(processor_class, "process_mm_data_async", _process_mm_data)


# The processor cache


def _snapshot_media_source(
    original: Callable[..., Any], processor: Any, /, source: Any, *args: Any, **kwargs: Any
) -> Any:
    snapshot = original(processor, source, *args, **kwargs)
    if id(source) in _read_sources:
        _read_sources[id(source)] = getattr(snapshot, "content_digest", None)
    return snapshot


async def _prepare_media_artifacts(
    original: Callable[..., Any], processor: Any, /, media_data: Any, *args: Any, **kwargs: Any
) -> Any:
    """With `--trust-mm-content-hashes`, the cache answers a client's hash without reading its image."""
    _read_sources.update(dict.fromkeys(map(id, media_data)))
    try:
        artifacts = await original(processor, media_data, *args, **kwargs)
        read = [_read_sources.get(id(source)) for source in media_data]
    finally:
        for source in media_data:
            _read_sources.pop(id(source), None)
    if read != [getattr(artifact, "content_digest", "") for artifact in artifacts]:
        _was_substituted.set(True)
    return artifacts


# Digests


def _encoder_input(item: Any) -> list[Any] | None:
    """Beside the features, the arrays that describe them count, such as an image's grid. Transport flags do not."""
    features = item.precomputed_embeddings if item.feature is None else item.feature
    if features is None:
        return None
    arrays = {name: value for name, value in item.model_specific_data.items() if isinstance(value, Tensor | np.ndarray)}
    return [item.modality.name, _on_host(features), {name: _on_host(value) for name, value in arrays.items()}]


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(element) for element in value]
    return value.cpu() if isinstance(value, Tensor) else value


def _copy_to_host(processor: Any, mm_items: list[Any]) -> None:
    if recording_settings():
        for item in mm_items:
            vars(item)[_HOST_COPY] = _encoder_input(item)


def _digest(encoder_input: list[Any] | None) -> int | None:
    try:
        return digest(encoder_input) if encoder_input else None
    except UnknownContent:
        return None


async def _process_mm_data(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _was_substituted.set(False)
    output = await original(*args, **kwargs)
    if output is None or not recording_settings():
        return output
    try:
        inputs = [vars(item).pop(_HOST_COPY, None) or _encoder_input(item) for item in output.mm_items]
        if not _was_substituted.get():
            digests = await asyncio.to_thread(list, map(_digest, inputs))  # hashing releases the GIL
            setattr(kwargs["request_obj"], _DIGESTS, digests)
    except asyncio.CancelledError as cancelled:
        # The output may hold slots of a GPU pool. So SGLang gets it, and is cancelled where it can release them.
        if task := asyncio.current_task():
            task.cancel(*cancelled.args[:1])
    except Exception as error:
        _warn_once(describe_error(error))
    return output


def _attach(manager: Any, requests: list[Any]) -> None:
    for request in requests:
        overrides = request.positional_embed_overrides
        if request.mm_inputs is None and overrides is None:
            continue
        state = manager.rid_to_state.get(request.rid)
        if state and recording_settings():
            rows = row_digests(overrides.embeds.cpu()) if overrides else []
            sent_inputs.attach(request, SentInputs(getattr(state.obj, _DIGESTS, []), rows))
