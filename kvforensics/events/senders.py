"""Who sent which prompts, for requests that a checkpoint no longer carries: a prefix tree of sampled context ids.

Equal context ids mean equal text from the first token on. So one id that differs proves that two requests had diverged
by then, and a few ids a request are enough to tell who cannot have sent a text. Taking samples away only ever makes
more senders possible.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvforensics.events.model import FIRST_DIGEST, UNKNOWN, Event, Kind, Record
from kvforensics.events.runs import Array, expand

ROOT = 0  # the node that stands for no text at all
SAMPLE_BYTES = 16
TEXT_BYTES = 16


class Samples(NamedTuple):
    """The tree's nodes. A node's parent is a sample of the same text at an earlier position."""

    parent: Array
    position: Array
    context: Array


class Texts(NamedTuple):
    """One row for each request, or for several of one sender. The oldest come first."""

    request: Array  # 0 once nothing else is known of it
    sender: Array  # an index into the list of senders
    node: Array  # its last sample
    length: Array


def only_root() -> Samples:
    return Samples(np.array([ROOT]), np.array([-1]), np.array([UNKNOWN], np.uint64))


def no_texts() -> Texts:
    return Texts(*np.empty((len(Texts._fields), 0), np.int64))


@dataclass(frozen=True)
class SenderTree:
    senders: list[Record]  # a tenant, or else a request's ids; empty for one that is no longer known
    samples: Samples
    texts: Texts

    def to_event(self) -> Event:
        # Two 32-bit numbers go in each of the event's. The requests come first, for `carried.requests_in`.
        columns = [*self.texts, self.samples.parent[1:], self.samples.position[1:]]
        return Event(
            Kind.SENDERS,
            stop=len(self.texts.request),
            numbers=np.concatenate(columns).astype("<i4").view("<i8"),
            digests=self.samples.context[1:],
            info={"senders": self.senders},
        )

    @classmethod
    def from_event(cls, event: Event) -> "SenderTree":
        """Raises ValueError for anything but a tree."""
        numbers = event.numbers.view("<i4").astype(np.int64)
        split = event.stop * len(Texts._fields)
        senders = event.info.get("senders")
        if len(numbers) != split + 2 * len(event.digests) or numbers.min(initial=0) < 0:
            raise ValueError("a table of senders has the wrong size")
        if not isinstance(senders, list) or not all(isinstance(sender, dict) for sender in senders):
            raise ValueError("a table of senders does not name them")
        texts = Texts(*numbers[:split].reshape(len(Texts._fields), -1))
        stored = [*numbers[split:].reshape(2, -1), event.digests]
        samples = Samples(*map(np.append, only_root(), stored))
        if max(samples.parent.max(), texts.node.max(initial=ROOT)) >= len(samples.parent):
            raise ValueError("a table of senders points outside itself")
        if texts.sender.max(initial=-1) >= len(senders):
            raise ValueError("a table of senders points outside itself")
        if (samples.position[samples.parent] >= samples.position)[1:].any():
            raise ValueError("a table of senders is out of order")
        return cls(senders, samples, texts)

    @cached_property
    def _children(self) -> "_InvertedIndex":
        parents = self.samples.parent.copy()
        parents[ROOT] = len(parents)  # not its own child
        return _InvertedIndex(parents, len(parents))

    @cached_property
    def _texts_at(self) -> "_InvertedIndex":
        return _InvertedIndex(self.texts.node, len(self.samples.parent))

    @cached_property
    def _last_samples(self) -> dict[int, int]:
        known = self.texts.request > 0
        return dict(zip(self.texts.request[known].tolist(), self.texts.node[known].tolist(), strict=True))

    def sampled(self, request: int) -> dict[int, int]:
        """By position, the context ids that are kept for one request."""
        found = {}
        node = self._last_samples.get(request, ROOT)
        while node != ROOT:
            found[self.samples.position.item(node)] = self.samples.context.item(node)
            node = self.samples.parent.item(node)
        return found

    def may_have_sent(self, contexts: Array) -> Array:
        """The senders who may have sent a text with these context ids, up to its end. Some ids may be UNKNOWN."""
        last = len(contexts) - 1
        found = []
        nodes = np.array([ROOT])
        while len(nodes):
            texts = self._texts_at.of(nodes)
            found.append(self.texts.sender[texts[self.texts.length[texts] > last]])
            nodes = self._children.of(nodes)
            positions = self.samples.position[nodes]
            theirs = contexts[positions.clip(max=last)]
            differs = (positions <= last) & (theirs >= FIRST_DIGEST) & (theirs != self.samples.context[nodes])
            nodes = nodes[~differs]
        return np.unique(np.concatenate(found))


class _InvertedIndex:
    """The indices at which an array has given values."""

    def __init__(self, values: Array, count: int) -> None:
        self._order = np.argsort(values, kind="stable")
        self._starts = values[self._order].searchsorted(np.arange(count + 1))

    def of(self, values: Array) -> Array:
        indices: Array = self._order[expand(np.column_stack([self._starts[values], self._starts[values + 1]]))]
        return indices
