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
from typing import Any, NamedTuple

from kvforensics.engines.vllm import media
from kvforensics.engines.vllm.content_digest import UnknownContent, digest
from kvforensics.engines.vllm.media import Item, Payload
from kvforensics.errors import warn
from kvforensics.events.settings import Settings
from kvforensics.probe import labels
from kvforensics.probe.transport.source import describe_error

_REMEMBERED = 1 << 16  # cache keys; a hit on one that was forgotten is unverified
_SCOPED_OPTIONS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}


class _Sent(NamedTuple):
    key: str  # vLLM's, for all its caches
    content: int | None
    has_data: bool
    has_uuid: bool


class _Rendered(NamedTuple):
    sent: _Sent
    payload: Payload | None
    is_fresh: bool


class _Hashes(list[str]):
    """A modality's `mm_hashes`. Beam search, truncation and chat copy the rest of a rendered prompt, but not this."""

    rendered: list[_Rendered | None]


@dataclass
class _Rendering:
    """One call of the multimodal processor."""

    sent: dict[str, list[_Sent]] = field(default_factory=dict)  # by modality
    hits: dict[str, Payload | None] = field(default_factory=dict)  # by key
    cached: OrderedDict[str, Payload] | None = None  # what the cache that was asked holds


class _Thread(threading.local):
    rendering: _Rendering | None = None
    rendered_within: list[Any] | None = None  # `process_inputs` renders a raw prompt itself


_thread = _Thread()
_lock = threading.Lock()
_caches: "weakref.WeakKeyDictionary[Any, OrderedDict[str, Payload]]" = weakref.WeakKeyDictionary()
# By sender and key: the one content that was sent under it, or None after several.
_meanings: OrderedDict[int, int | None] = OrderedDict()


def install(input_processor: ModuleType) -> None:
    try:
        from vllm.multimodal.cache import BaseMultiModalProcessorCache
        from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
        from vllm.renderers.base import BaseRenderer

        _after(ProcessorInputs, "get_mm_hashes", _note_items)
        _after(BaseMultiModalProcessorCache, "is_cached", _note_lookup)
        if hasattr(BaseMultiModalProcessor, "_hash_video_items"):
            _after(BaseMultiModalProcessor, "_hash_video_items", _note_video_keys)
        _watch_renderer(BaseRenderer)
        _watch_input_processor(input_processor.InputProcessor)
    except (ImportError, AttributeError) as error:
        _warn(describe_error(error))


@functools.cache
def _warn(error: str) -> None:
    warn(f"what clients send as images, audio or video cannot be read ({error}); such requests are unverified")


def _guarded(call: Callable[..., None], *args: Any) -> None:
    try:
        call(*args)
    except Exception as error:
        _thread.rendering = None
        _forget_all()
        _warn(describe_error(error))


def _forget_all() -> None:
    """The caches may change unseen."""
    with _lock:
        _caches.clear()
        _meanings.clear()


def _remember(table: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


def _recording_settings() -> Settings | None:
    """None on standby, where nothing is hashed."""
    try:
        address = Settings.from_environment()
        settings = address.published() if address else None
    except (OSError, ValueError, TypeError):
        return None
    return settings if settings and settings.recording else None


def _after(owner: Any, method: str, note: Callable[..., None]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _thread.rendering:
            _guarded(note, _thread.rendering, result, *args)
        return result

    setattr(owner, method, watched)


# Rendering


def _watch_renderer(renderer: Any) -> None:
    original = renderer._process_multimodal

    @functools.wraps(original)
    def process_multimodal(*args: Any, **kwargs: Any) -> Any:
        if _recording_settings() is None:
            _forget_all()
            return original(*args, **kwargs)
        _thread.rendering = _Rendering()
        try:
            prompt = original(*args, **kwargs)
            if _thread.rendering:
                _guarded(_annotate, _thread.rendering, prompt)
            return prompt
        finally:
            _thread.rendering = None

    renderer._process_multimodal = process_multimodal


def _note_items(rendering: _Rendering, keys: Mapping[str, list[str]], inputs: Any, *_: Any) -> None:
    for modality, items in inputs.mm_data_items.items():
        uuids = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(items)
        options = _options(modality, inputs.hf_processor_mm_kwargs)
        rendering.sent[modality] = [
            _sent(key, modality, item, uuid, options)
            for key, item, uuid in zip(keys[modality], items.get_all_items_for_hash(), uuids, strict=True)
        ]


def _sent(key: str, modality: str, item: Any, uuid: str | None, options: dict[str, Any]) -> _Sent:
    if item is None or (isinstance(item, tuple) and item[0] is None):
        return _Sent(key, None, has_data=False, has_uuid=True)
    if isinstance(item, dict):  # a chunk of a video carries its own name
        item = {name: value for name, value in item.items() if name != "uuid"}
    try:
        content = digest([modality, item, options])
    except (UnknownContent, OSError):
        content = None
    return _Sent(key, content, has_data=True, has_uuid=uuid is not None)


def _options(modality: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The processor's options that bear on every item of this modality. A list has a value for each video."""
    others = {name for its, name in _SCOPED_OPTIONS.items() if its != modality and modality in _SCOPED_OPTIONS}
    return {
        name: _options(modality, value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if name not in others and not (modality == "video" and isinstance(value, list | tuple))
    }


def _note_video_keys(rendering: _Rendering, keys: list[str], *_: Any) -> None:
    """Options that differ from video to video are hashed into the keys afterwards."""
    rendering.sent["video"] = [sent._replace(key=key) for sent, key in zip(rendering.sent["video"], keys, strict=True)]


def _note_lookup(rendering: _Rendering, hits: list[bool], cache: Any, keys: list[str]) -> None:
    with _lock:
        rendering.cached = _caches.setdefault(cache, OrderedDict())
        for key, hit in zip(keys, hits, strict=True):
            if hit:
                rendering.hits[key] = rendering.cached.get(key)
            else:
                rendering.cached.pop(key, None)


def _annotate(rendering: _Rendering, prompt: Any) -> None:
    for modality, keys in list(prompt.get("mm_hashes", {}).items()):
        rendered = [_served(rendering, sent) for sent in rendering.sent.get(modality, ())]
        hashes = _Hashes(keys)
        hashes.rendered = _in_order_of(keys, rendered)
        prompt["mm_hashes"][modality] = hashes
    if _thread.rendered_within is not None:
        _thread.rendered_within.append(prompt)


def _served(rendering: _Rendering, sent: _Sent) -> _Rendered:
    is_fresh = sent.key not in rendering.hits
    if is_fresh:
        payload = None if sent.content is None else Payload(secrets.randbits(63), sent.content)
    else:
        payload = rendering.hits[sent.key]
    if rendering.cached is not None:
        rendering.hits[sent.key] = payload  # a later item of this prompt with the same key gets this one
        if payload:
            with _lock:
                _remember(rendering.cached, sent.key, payload)
    return _Rendered(sent, payload, is_fresh)


def _in_order_of(keys: list[str], rendered: list[_Rendered]) -> list[_Rendered | None]:
    """Some models reorder their items. Two different items under one key can then no longer be told apart."""
    if list(keys) == [each.sent.key for each in rendered]:
        return list(rendered)
    by_key: dict[str, _Rendered | None] = {}
    for each in rendered:
        first = by_key.setdefault(each.sent.key, each)
        if first and first.sent.content != each.sent.content:
            by_key[each.sent.key] = None
    return [by_key.get(key) for key in keys]


# From a rendered prompt to a request


def _watch_input_processor(processor: Any) -> None:
    original = processor.process_inputs

    @functools.wraps(original)
    def process_inputs(self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        prompts = _thread.rendered_within = [prompt]
        try:
            request = original(self, request_id, prompt, *args, **kwargs)
        finally:
            _thread.rendered_within = None
        if getattr(request, "mm_features", None):
            _guarded(_describe, request, prompts[-1])
        return request

    processor.process_inputs = process_inputs


def _describe(request: Any, prompt: Any) -> None:
    settings = _recording_settings()
    if settings is None or "mm_hashes" not in prompt:
        return
    by_place: dict[tuple[str, int], _Rendered | None] = {}
    for modality, hashes in prompt["mm_hashes"].items():
        if isinstance(hashes, _Hashes):
            places = [(modality, place.offset) for place in prompt["mm_placeholders"][modality]]
            by_place.update(zip(places, hashes.rendered, strict=False))
    sender = _sender(request, settings)
    items = []
    for feature in request.mm_features:
        if rendered := by_place.get((feature.modality, feature.mm_position.offset)):
            lends = rendered.is_fresh and rendered.sent.has_uuid
            items.append(Item(_meant(rendered.sent, sender), rendered.payload, lends))
        elif feature.modality == "prompt_embeds" and feature.data is not None:  # these bypass the processor
            content = digest(feature.data["embedding"].data)
            items.append(Item(content, Payload(secrets.randbits(63), content), lends=False))
        else:
            items.append(media.UNKNOWN)
    media.attach(request, items)


def _sender(request: Any, settings: Settings) -> list[Any]:
    """As much as tells one client from another here."""
    response = labels.current_response()
    headers = dict(response.scope.get("headers", ())) if response else {}
    tenant = headers.get((settings.tenant_header or "").lower().encode())
    match = re.search(settings.tenant_pattern, request.request_id) if settings.tenant_pattern else None
    return [tenant or (match[1] if match else None), request.cache_salt]


def _meant(sent: _Sent, sender: list[Any]) -> int | None:
    """A uuid with no data means what the same sender sent under it, if that was always the same."""
    if not sent.has_uuid:
        return sent.content
    name = digest([sender, sent.key])
    with _lock:
        earlier = _meanings.get(name, sent.content)
        if sent.has_data:
            _remember(_meanings, name, earlier if earlier == sent.content else None)
            return sent.content
        if name in _meanings:
            _meanings.move_to_end(name)
        return earlier
