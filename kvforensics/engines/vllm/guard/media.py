"""In the front end: once a request has failed, its images, audio and videos get cache keys of their own.

A retry then misses in the processor, encoder and prefix caches and in stores, whichever process has them. Evicting the
old key would fail the requests that rightly use it, and they could fill it again before the retry.
"""

import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from kvforensics.engines.common import lru_put, wrap
from kvforensics.engines.vllm import mm_items
from kvforensics.probe.hooks import attach_always


class MediaKeys:
    """One for a process. Prompts are rendered on other threads than outputs are processed on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first_items: OrderedDict[str, int] = OrderedDict()  # by mm hash: the `MMItem.key` first sent under it
        self._suffixes: OrderedDict[int, str] = OrderedDict()  # by `MMItem.key`; random, so that no uuid can match
        self._running: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()  # by request's state
        wrap(OutputProcessor, "add_request", self._add_request)
        attach_always(OutputProcessor, "process_outputs", self._before_outputs)

    def mm_hash_for(self, mm_hash: str, key: int | None) -> str:
        """`key` is None for a uuid with no data, which goes on meaning the first item that was sent under it."""
        with self._lock:
            first = self._first_items.get(mm_hash, key)
            if first is None:
                return mm_hash
            lru_put(self._first_items, mm_hash, first)
            key = first if key is None else key
            if key not in self._suffixes:
                return mm_hash
            self._suffixes.move_to_end(key)
            return mm_hash + self._suffixes[key]

    def _add_request(
        self, original: Callable[..., None], processor: Any, /, request: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(processor, request, *args, **kwargs)
        if request.mm_features and (state := processor.request_states.get(request.request_id)):
            self._running[state] = [item.key for item in mm_items.read(request) if item.key is not None]

    def _before_outputs(self, processor: Any, engine_core_outputs: list[Any], *_: Any, **__: Any) -> None:
        if not self._running:
            return
        for output in engine_core_outputs:
            if output.finish_reason == FinishReason.ERROR and (
                state := processor.request_states.get(output.request_id)
            ):
                with self._lock:
                    for key in self._running.pop(state, ()):
                        lru_put(self._suffixes, key, self._suffixes.get(key) or secrets.token_hex(16))
