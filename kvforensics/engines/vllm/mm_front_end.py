"""Takes a digest of each multimodal item as the client sent it, before the processor cache can answer in its place."""

import functools
import re
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from kvforensics.engines.common import lru_put, recording_settings, wrap
from kvforensics.engines.content_digest import UnknownContent, digest
from kvforensics.engines.vllm import mm_items
from kvforensics.engines.vllm.mm_items import MMItem, ProcessedItem
from kvforensics.errors import describe_error, warn
from kvforensics.events.settings import Settings
from kvforensics.probe import labels

if TYPE_CHECKING:
    from kvforensics.engines.vllm.guard.media import MediaKeys

_MODALITY_KWARGS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}


class _SentItem(NamedTuple):
    mm_hash: str  # vLLM's key for it, in all its caches
    given_hash: str  # the same, before the guard or a video's kwargs change it
    digest: int | None
    has_data: bool
    has_uuid: bool
    key: int | None = None  # for `MMItem`, under the guard


class _RenderedItem(NamedTuple):
    sent: _SentItem
    processed: ProcessedItem | None
    is_cache_miss: bool


class _AnnotatedHashes(list[str]):
    """A modality's `mm_hashes`, with our digests attached.

    They travel on this list because beam search, truncation and chat rebuild a rendered prompt, but keep this object.
    """

    rendered: list[_RenderedItem | None]


@dataclass
class _ProcessorCall:
    sent: dict[str, list[_SentItem]] = field(default_factory=dict)  # by modality
    hits: dict[str, ProcessedItem | None] = field(default_factory=dict)  # by mm hash
    cached: OrderedDict[str, ProcessedItem] | None = None  # what the processor cache that it asked holds


class _ThreadState(threading.local):
    call: _ProcessorCall | None = None
    prompts: list[Any] | None = None  # within `process_inputs`: its argument, and then what it renders that to


_thread = _ThreadState()
_lock = threading.Lock()
# By processor cache and mm hash. A hit on an entry that we have evicted is unverified.
_caches: "weakref.WeakKeyDictionary[Any, OrderedDict[str, ProcessedItem]]" = weakref.WeakKeyDictionary()
# By sender and mm hash: the digest of the one item that was sent under that uuid, or None after several.
_uuid_digests: OrderedDict[int, int | None] = OrderedDict()


def install(input_processor: ModuleType) -> None:
    try:
        from vllm.multimodal.cache import BaseMultiModalProcessorCache
        from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
        from vllm.renderers.base import BaseRenderer

        _call_after(ProcessorInputs, "get_mm_hashes", _after_get_mm_hashes)
        _call_after(BaseMultiModalProcessorCache, "is_cached", _after_is_cached)
        if hasattr(BaseMultiModalProcessor, "_hash_video_items"):
            _call_after(BaseMultiModalProcessor, "_hash_video_items", _after_hash_video_items)
        wrap(BaseRenderer, "_process_multimodal", _process_multimodal)
        wrap(input_processor.InputProcessor, "process_inputs", _process_inputs)
        _guarded_keys()
    except (ImportError, AttributeError) as error:
        _warn_once(describe_error(error))


@functools.cache
def _guarded_keys() -> "MediaKeys | None":
    settings = Settings.from_environment()
    if not (settings and settings.guard):
        return None
    from kvforensics.engines.vllm.guard.media import MediaKeys

    return MediaKeys()


@functools.cache
def _warn_once(error: str) -> None:
    warn(f"what clients send as images, audio or video cannot be read ({error}); such requests are unverified")


def _call_guarded(function: Callable[..., None], *args: Any) -> None:
    try:
        function(*args)
    except Exception as error:
        _thread.call = None
        _clear_caches()
        _warn_once(describe_error(error))


def _clear_caches() -> None:
    """For when vLLM's caches may change without our seeing it."""
    with _lock:
        _caches.clear()
        _uuid_digests.clear()


def _call_after(owner: Any, method: str, callback: Callable[..., None]) -> None:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _thread.call:
            _call_guarded(callback, _thread.call, result, *args)
        return result

    wrap(owner, method, wrapper)


# Rendering


def _process_multimodal(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if recording_settings() is None:
        _clear_caches()
        return original(*args, **kwargs)
    _thread.call = _ProcessorCall()
    try:
        prompt = original(*args, **kwargs)
        if _thread.call:
            _call_guarded(_annotate, _thread.call, prompt)
        return prompt
    finally:
        _thread.call = None


def _after_get_mm_hashes(call: _ProcessorCall, mm_hashes: Mapping[str, list[str]], inputs: Any, *_: Any) -> None:
    for modality, items in inputs.mm_data_items.items():
        uuids = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(items)
        mm_kwargs = _kwargs_for(modality, inputs.hf_processor_mm_kwargs)
        call.sent[modality] = [
            _sent_item(mm_hash, modality, item, uuid, mm_kwargs)
            for mm_hash, item, uuid in zip(mm_hashes[modality], items.get_all_items_for_hash(), uuids, strict=True)
        ]
        if keys := _guarded_keys():
            call.sent[modality] = [_rekeyed(sent, keys) for sent in call.sent[modality]]
            mm_hashes[modality][:] = [sent.mm_hash for sent in call.sent[modality]]


def _rekeyed(sent: _SentItem, keys: "MediaKeys") -> _SentItem:
    if sent.has_data and sent.digest is None:
        return sent
    key = digest([sent.mm_hash, sent.digest]) if sent.has_data else None
    return sent._replace(mm_hash=keys.mm_hash_for(sent.mm_hash, key), key=key)


def _sent_item(mm_hash: str, modality: str, item: Any, uuid: str | None, mm_kwargs: dict[str, Any]) -> _SentItem:
    if item is None or (isinstance(item, tuple) and item[0] is None):
        return _SentItem(mm_hash, mm_hash, None, has_data=False, has_uuid=True)
    if isinstance(item, dict):  # a chunk of a video carries its own uuid
        item = {name: value for name, value in item.items() if name != "uuid"}
    try:
        item_digest = digest([modality, item, mm_kwargs])
    except (UnknownContent, OSError):
        item_digest = None
    return _SentItem(mm_hash, mm_hash, item_digest, has_data=True, has_uuid=uuid is not None)


def _kwargs_for(modality: str, mm_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The processor's kwargs that apply to every item of this modality. A list has a value for each video."""
    others = {name for other, name in _MODALITY_KWARGS.items() if other != modality and modality in _MODALITY_KWARGS}
    return {
        name: _kwargs_for(modality, value) if isinstance(value, Mapping) else value
        for name, value in mm_kwargs.items()
        if name not in others and not (modality == "video" and isinstance(value, list | tuple))
    }


def _after_hash_video_items(call: _ProcessorCall, mm_hashes: list[str], *_: Any) -> None:
    """vLLM hashes per-video kwargs into the keys afterwards."""
    videos = zip(call.sent["video"], mm_hashes, strict=True)
    call.sent["video"] = [sent._replace(mm_hash=mm_hash) for sent, mm_hash in videos]


def _after_is_cached(call: _ProcessorCall, hits: list[bool], cache: Any, mm_hashes: list[str]) -> None:
    with _lock:
        call.cached = _caches.setdefault(cache, OrderedDict())
        for mm_hash, hit in zip(mm_hashes, hits, strict=True):
            if hit:
                call.hits[mm_hash] = call.cached.get(mm_hash)
            else:
                call.cached.pop(mm_hash, None)


def _annotate(call: _ProcessorCall, prompt: Any) -> None:
    for modality, mm_hashes in list(prompt.get("mm_hashes", {}).items()):
        rendered = [_rendered_item(call, sent) for sent in call.sent.get(modality, ())]
        annotated = _AnnotatedHashes(mm_hashes)
        annotated.rendered = _in_order_of(mm_hashes, rendered)
        prompt["mm_hashes"][modality] = annotated
    if _thread.prompts is not None:
        _thread.prompts.append(prompt)


def _rendered_item(call: _ProcessorCall, sent: _SentItem) -> _RenderedItem:
    is_cache_miss = sent.mm_hash not in call.hits
    if is_cache_miss:
        processed = None if sent.digest is None else ProcessedItem(secrets.randbits(63), sent.digest)
    else:
        processed = call.hits[sent.mm_hash]
    if call.cached is not None:
        call.hits[sent.mm_hash] = processed  # a later item of this prompt with the same hash gets this one
        if processed:
            with _lock:
                lru_put(call.cached, sent.mm_hash, processed)
    return _RenderedItem(sent, processed, is_cache_miss)


def _in_order_of(mm_hashes: list[str], rendered: list[_RenderedItem]) -> list[_RenderedItem | None]:
    """Some models reorder their items. Two different items under one hash can then no longer be told apart."""
    if list(mm_hashes) == [item.sent.mm_hash for item in rendered]:
        return list(rendered)
    by_hash: dict[str, _RenderedItem | None] = {}
    for item in rendered:
        first = by_hash.setdefault(item.sent.mm_hash, item)
        if first and first.sent.digest != item.sent.digest:
            by_hash[item.sent.mm_hash] = None
    return [by_hash.get(mm_hash) for mm_hash in mm_hashes]


# From a rendered prompt to a request


def _process_inputs(
    original: Callable[..., Any], processor: Any, /, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    prompts = [prompt]
    _thread.prompts = prompts
    try:
        request = original(processor, request_id, prompt, *args, **kwargs)
    finally:
        _thread.prompts = None
    if getattr(request, "mm_features", None):
        _call_guarded(_attach_items, request, prompts[-1])
    return request


def _attach_items(request: Any, prompt: Any) -> None:
    settings = recording_settings()
    if settings is None or "mm_hashes" not in prompt:
        return
    by_placeholder: dict[tuple[str, int], _RenderedItem | None] = {}
    for modality, mm_hashes in prompt["mm_hashes"].items():
        if isinstance(mm_hashes, _AnnotatedHashes):
            placeholders = [(modality, placeholder.offset) for placeholder in prompt["mm_placeholders"][modality]]
            by_placeholder.update(zip(placeholders, mm_hashes.rendered, strict=False))
    sender = _sender(request, settings)
    items = []
    for feature in request.mm_features:
        if rendered := by_placeholder.get((feature.modality, feature.mm_position.offset)):
            fills_cache = rendered.is_cache_miss and rendered.sent.has_uuid
            intended = _intended_digest(rendered.sent, sender)
            items.append(MMItem(intended, rendered.processed, fills_cache, rendered.sent.key))
        elif feature.modality == "prompt_embeds" and feature.data is not None:  # these bypass the processor
            embeds_digest = digest(feature.data["embedding"].data)
            items.append(MMItem(embeds_digest, ProcessedItem(secrets.randbits(63), embeds_digest), fills_cache=False))
        else:
            items.append(mm_items.UNKNOWN)
    mm_items.attach(request, items)


def _sender(request: Any, settings: Settings) -> list[Any]:
    """Its tenant and cache salt, which are all that tells one client from another here."""
    response = labels.current_response()
    headers = dict(response.scope.get("headers", ())) if response else {}
    tenant = headers.get((settings.tenant_header or "").lower().encode())
    match = re.search(settings.tenant_pattern, request.request_id) if settings.tenant_pattern else None
    return [tenant or (match[1] if match else None), request.cache_salt]


def _intended_digest(sent: _SentItem, sender: list[Any]) -> int | None:
    """A uuid with no data means what the same sender sent under it, if that was always the same."""
    if not sent.has_uuid:
        return sent.digest
    key = digest([sender, sent.given_hash])
    with _lock:
        earlier = _uuid_digests.get(key, sent.digest)
        if sent.has_data:
            lru_put(_uuid_digests, key, earlier if earlier == sent.digest else None)
            return sent.digest
        if key in _uuid_digests:
            _uuid_digests.move_to_end(key)
        return earlier
