"""Images, audio and video in the scheduler: where they lie in a prompt, and whose embedding each request is given."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvforensics.engines.common import lru_put
from kvforensics.engines.media_pool import MediaPool
from kvforensics.engines.sglang.sent_inputs import sent_with
from kvforensics.probe.probe import Probe

# SGLang replaces an item's tokens by "pad values" from here up, which it derives from its own hash of the item.
FIRST_PAD_VALUE = 1_000_000
_DIGEST = "kvforensics_digest"  # kept on the item, which the later turns of a session inherit


class PromptMedia(NamedTuple):
    digests: dict[int, int]  # by the position at which an item begins
    placeholders: list[tuple[int, int]]


class _Encoded(NamedTuple):
    """One run of the encoder on one item."""

    id: int
    digest: int | None


def _cache_key(item: Any) -> Hashable:
    key: Hashable = getattr(item, "cache_key", item.hash)
    return key


def _spans(item: Any) -> list[tuple[int, int]]:
    return [(int(first), int(last) + 1) for first, last in item.offsets or ()]


class MediaTracker:
    def __init__(self, probe: Probe, pool_name: str) -> None:
        self._pool = MediaPool(probe, pool_name)
        self._probe = probe
        self._num_encoded = 0
        self._cached: OrderedDict[Hashable, _Encoded] = OrderedDict()
        self._lent: OrderedDict[tuple[Hashable, int | None], None] = OrderedDict()  # by cache key and digest
        self._cache: Any = None  # the embedding cache, if it has been used since the last step was recorded
        self._looked_up: set[Hashable] = set()
        self._stored: Counter[Hashable] = Counter()

    def describe(self, req: Any) -> PromptMedia | None:
        """None if some of the request's items could not be read."""
        items = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
        if not items and req.session is None and not getattr(req, "inherits_session_context", False):
            return PromptMedia({}, [])
        sent = sent_with(req).items
        new_items = [item for item in items if _DIGEST not in vars(item)]
        for item, digest in zip(
            new_items, sent if len(sent) == len(new_items) else [None] * len(new_items), strict=True
        ):
            vars(item)[_DIGEST] = digest
        media = PromptMedia({}, [])
        unexplained = np.asarray(req.origin_input_ids, np.int64) >= FIRST_PAD_VALUE
        for item in items:
            digest = vars(item)[_DIGEST]
            spans = _spans(item)
            # An item that was given to another request may be in the prefix cache under that request's context.
            if digest is None or not spans or (_cache_key(item), digest) in self._lent:
                return None
            media.digests[spans[0][0]] = media.digests.get(spans[0][0], 0) ^ digest
            media.placeholders.extend(spans)
            for start, stop in spans:
                unexplained[start:stop] = False
        return None if unexplained.any() else media

    def note_lookup(self, cache: Any, key: Hashable) -> None:
        self._cache = cache
        self._looked_up.add(key)

    def note_store(self, key: Hashable) -> None:
        """SGLang offers every output of the encoder to its cache, even to one that has no room."""
        self._stored[key] += 1

    def note_clear(self) -> None:
        """The guard also keeps later requests from a misplaced item's KV. After a mere flush, a store may have it."""
        if self._probe.source.settings.guard:
            self._lent.clear()

    def record(self, step: int, numbers: list[int], reqs: list[Any], batch: Any) -> None:
        """Call once a pass has been recorded as `step`."""
        if self._cache is None:
            return
        chunks = zip(numbers, reqs, batch.extend_prefix_lens_cpu or (), batch.extend_seq_lens_cpu or (), strict=False)
        for number, req, start, length in chunks:
            if req.multimodal_inputs:
                for item, key, is_encoded in self._uses_of_cache(req.multimodal_inputs.mm_items, start, start + length):
                    self._record_item(number, item, key, is_encoded, _overlaps(item, start, start + length))
        self._cache = None
        self._looked_up.clear()
        self._stored.clear()
        self._pool.record(step)

    def _uses_of_cache(self, items: list[Any], start: int, stop: int) -> Iterator[tuple[Any, Hashable, bool]]:
        """Each item, its key, and whether it was encoded. In a batch, SGLang encodes the first item of each key."""
        for modality in dict.fromkeys(item.modality for item in items):
            group = [item for item in items if item.modality == modality]
            combined = self._cache.combine_hashes([_cache_key(item) for item in group])
            if combined in self._looked_up:  # some models cache all of a request's items as one
                is_encoded = self._take_stored(combined)
                yield from ((item, (combined, index), is_encoded) for index, item in enumerate(group))
                continue
            for item in group:
                if (key := _cache_key(item)) in self._looked_up and _overlaps(item, start, stop):
                    yield item, key, self._take_stored(key)

    def _take_stored(self, key: Hashable) -> bool:
        self._stored[key] -= 1
        return self._stored[key] >= 0

    def _record_item(
        self, number: int, item: Any, key: Hashable, is_encoded: bool, computed: list[tuple[int, int]]
    ) -> None:
        digest = vars(item).get(_DIGEST)
        if is_encoded:
            self._num_encoded += 1
            lru_put(self._cached, key, _Encoded(self._num_encoded, digest))
            if computed and digest is not None:
                self._pool.queue_write(number, computed[0][0], self._num_encoded)
            return
        served = self._cached.get(key, _Encoded(0, None))
        if served.id:
            self._cached.move_to_end(key)
        if digest is None or served.digest == digest:
            return
        for start, stop in computed:
            self._pool.queue_read(number, start, stop, None if served.digest is None else served.id)
            lru_put(self._lent, (_cache_key(item), served.digest), None)


def _overlaps(item: Any, start: int, stop: int) -> list[tuple[int, int]]:
    return [(max(first, start), min(end, stop)) for first, end in _spans(item) if first < stop and end > start]
