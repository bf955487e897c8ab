"""Gives each `Req` a number, and records its arrival and its end."""

import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.sglang.embeddings import embedding_digests
from kvforensics.engines.sglang.media import FIRST_PAD_VALUE, MediaTracker
from kvforensics.events.wire import Integers
from kvforensics.probe.lora import LoraChecksums
from kvforensics.probe.probe import Probe

_REQ_POOL_IDX = operator.attrgetter("kv.req_pool_idx")


class NumberedBatch:
    """A batch's requests and their numbers. Cached, as looping over them would be most of our cost per step."""

    def __init__(self, reqs: list[Any], numbers: list[int], live: Container[int]) -> None:
        self.reqs = list(reqs)
        self.numbers = numbers
        self.ended = list(itertools.filterfalse(live.__contains__, numbers))

    @functools.cached_property
    def req_pool_indices(self) -> list[int]:
        return [index or 0 for index in map(_REQ_POOL_IDX, self.reqs)]


class RequestTracker:
    """A request keeps its number after its end: with overlap scheduling, one more step may run for it."""

    def __init__(self, probe: Probe, model_runner: Any, media: MediaTracker) -> None:
        self._probe = probe
        self._media = media
        self._model_runner = model_runner
        self._loras = LoraChecksums(_lora_weights)
        self._numbers: dict[int, int] = {}  # by id(), until the Req is garbage-collected
        self._collected: deque[int] = deque()
        self._last_batch: NumberedBatch | None = None
        self.live: dict[int, str] = {}  # by number: the status that it gets unless it finishes normally
        self.seen_late: weakref.WeakSet[Any] = weakref.WeakSet()  # they came before this session, or during a gap
        self.num_weight_updates = 0

    def knows(self, req: Any) -> bool:
        return id(req) in self._numbers

    def number(self, req: Any) -> int:
        if number := self._numbers.get(id(req)):
            return number
        return self._add(req, late=self._probe.source.warm or bool(self._probe.source.losses))

    def number_on_arrival(self, req: Any) -> int:
        """For the hooks where new requests come in. Retracted ones pass there too."""
        if self.knows(req) or req.output_ids or req.kv.holds_kv:
            return self.number(req)
        return self._add(req, late=False)

    def batch(self, reqs: list[Any]) -> NumberedBatch:
        if self._last_batch is None or self._last_batch.reqs != reqs:
            try:
                numbers = list(map(self._numbers.__getitem__, map(id, reqs)))
            except KeyError:
                numbers = [self.number(req) for req in reqs]
            self._last_batch = NumberedBatch(reqs, numbers, self.live)
        return self._last_batch

    def forget_batch(self) -> None:
        """Call when a `req_pool_idx` changes. The cached batch also keeps its requests from being collected."""
        self._last_batch = None

    def _weights_context(self, req: Any) -> str | None:
        """Identifies the weights that compute its KV. None if its LoRA's are not at hand."""
        base = f"update {self.num_weight_updates} " if self.num_weight_updates else ""
        if not req.lora_id:
            return base
        lora = self._loras.context(self._model_runner.lora_manager.loras.get(req.lora_id))
        return lora and base + lora

    def _add(self, req: Any, late: bool) -> int:
        cache_salt = (
            getattr(req, "_user_cache_salt", getattr(req, "cache_salt", None)) or ""
        )  # 1.0 adds its images' hash
        salt = f"{cache_salt}|{(req.extra_key or '').removesuffix(req.lora_id or '')}"
        context = self._weights_context(req)
        embeddings = embedding_digests(req)
        media = self._media.describe(req)
        contents = (embeddings or {}) | (media.digests if media else {})
        number = self._probe.add_request(
            str(req.rid),
            len(req.origin_input_ids),
            context,
            salt=None if salt == "|" else salt,
            opaque=(context is None or embeddings is None or media is None) or None,
            after_gap=late or None,
            contents=list(contents.items()) or None,
            placeholders=(media and media.placeholders) or None,
        )
        self._numbers[id(req)] = number
        self.live[number] = "aborted"
        weakref.finalize(req, _note_collected, self._numbers, self._collected, id(req))
        if late:
            self.seen_late.add(req)
            if req.finished_reason is not None:
                self.end(number, finished_normally(req))
        return number

    def end(self, number: int, finished: bool = False) -> None:
        if status := self.live.pop(number, None):
            self.forget_batch()
            self._probe.end_request(number, "finished" if finished and status != "rejected" else status)

    def end_collected(self) -> None:
        """SGLang drops waiting requests in too many places to hook."""
        while self._collected:
            self.end(self._collected.popleft())


def _note_collected(numbers: dict[int, int], collected: deque[int], req_id: int) -> None:
    """May run on any thread, in the middle of anything. Not a method, so that it keeps no ended session alive."""
    collected.append(numbers.pop(req_id))


def _lora_weights(lora: Any) -> tuple[float, list[Tensor]]:
    groups = [layer.weights for layer in lora.layers] + [lora.embedding_layers, lora.added_tokens_embeddings]
    return lora.scaling, [group[name] for group in groups for name in sorted(group)]


def finished_normally(req: Any) -> bool:
    return type(req.finished_reason).__name__ != "FINISH_ABORT"


def token_ids(reqs: list[Any], row: int, start: int, stop: int) -> Integers:
    req = reqs[row]
    prompt: Integers = req.origin_input_ids  # an array in newer releases, so that a slice is one copy of memory
    ids = np.array(prompt[start:stop] if stop <= len(prompt) else [*prompt, *req.output_ids][start:stop], np.int64)
    ids[ids >= FIRST_PAD_VALUE] = 0  # these are unkeyed hashes of images, and no tokenizer has them
    return ids
