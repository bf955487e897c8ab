"""Who sent which text, for requests that a collector's checker has forgotten, within a budget.

Sampled context ids form a prefix tree, and each text is a path in it. See events/senders.py.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kvforensics.check import sampling
from kvforensics.check.sequences import Sequence
from kvforensics.events.model import FIRST_DIGEST, Record
from kvforensics.events.runs import Array
from kvforensics.events.senders import (
    ROOT,
    SAMPLE_BYTES,
    TEXT_BYTES,
    Samples,
    SenderTree,
    Texts,
    no_texts,
    only_root,
)

MAX_BYTES = 1 << 23
_FRACTION_OF_KEEP = 64
_BATCH_REQUESTS = 2048
_BATCH_TOKENS = 1 << 20
_MIN_BATCH = 8  # requests, however long: one alone does not show where its system prompt ends
_NEIGHBOURS = 32
_PRIVATE_TOKENS = 8  # many requests start alike by chance, but few go on alike for this long
_IDS = ("name", "client_id", "response", "aliases")  # by which a gateway's log may give a request its tenant
_UNKNOWN_SENDER = 0  # stands for senders who are no longer known


class SenderLog:
    def __init__(self, keep: int | None = None) -> None:
        """`keep` is the cap on the capture's folder."""
        self._budget = min(keep // _FRACTION_OF_KEEP, MAX_BYTES) if keep else MAX_BYTES
        self._senders: list[Record] = [{}]
        self._tenants: dict[str, int] = {}
        self._parts = [(only_root(), no_texts())]
        self._batch: list[Array] = []
        self._rows: list[tuple[int, int]] = []  # the request and the sender of each text in the batch
        self._tokens = 0

    def restore(self, tree: SenderTree) -> None:
        """Call it before anything is added."""
        self._senders = list(tree.senders)
        self._tenants = {sender["tenant"]: index for index, sender in enumerate(tree.senders) if "tenant" in sender}
        self._parts = [(tree.samples, tree.texts)]

    def add(self, sequence: Sequence) -> None:
        contexts = sequence.all_contexts()
        if contexts.max(initial=0) < FIRST_DIGEST:
            return
        self._batch.append(contexts.copy())
        self._rows.append((sequence.number, self._sender(sequence.result.info)))
        self._tokens += len(contexts)
        long_enough = self._tokens > _BATCH_TOKENS and len(self._batch) >= _MIN_BATCH
        if long_enough or len(self._batch) >= _BATCH_REQUESTS:
            # The latest stay, so that the next to be sampled are never alone.
            self._sample(len(self._batch) - _MIN_BATCH // 2, [])

    def _sender(self, info: Record) -> int:
        tenant = info.get("tenant")
        if tenant is None:
            self._senders.append({key: info[key] for key in _IDS if key in info})
            return len(self._senders) - 1
        if tenant not in self._tenants:
            self._tenants[tenant] = len(self._senders)
            self._senders.append({"tenant": tenant})
        return self._tenants[tenant]

    def _sample(self, count: int, others: list[Array]) -> None:
        if not count:
            return
        batch = self._batch[:count]
        requests, senders = np.array(self._rows[:count]).T
        del self._batch[:count], self._rows[:count]
        self._tokens = sum(map(len, self._batch))
        samples, last_nodes = sampling.sample(batch, [*self._batch, *others])
        lengths = np.array([len(text) for text in batch])
        self._parts.append(_merged([(samples, Texts(requests, senders, last_nodes, lengths))]))

    def tree(self, others: Iterable[Sequence] = ()) -> SenderTree:
        """All that was added. `others` are requests that the checker still has, which show where texts diverge."""
        self._sample(len(self._batch), [*map(Sequence.all_contexts, others)])
        if len(self._parts) > 1:
            self._parts = [_merged(self._parts)]
        return SenderTree(self._senders, *self._parts[0])

    def samples_of(self, request: int, sequences: dict[int, Sequence]) -> SenderTree:
        """One request's samples alone, by which a later checkpoint can tell who had not sent its text."""
        latest = [*itertools.islice(reversed(sequences.values()), _NEIGHBOURS)]
        if request in sequences and sequences[request].result.length:
            latest = [other for other in latest if other.number != request]
            samples, [node] = sampling.sample(
                [sequences[request].all_contexts()], [*map(Sequence.all_contexts, latest)]
            )
        else:
            tree = self.tree(latest)
            found = sorted(tree.sampled(request).items())
            positions = np.array([position for position, _ in found], np.int64)
            contexts = np.array([context for _, context in found], np.uint64)
            samples = Samples(*map(np.append, only_root(), (np.arange(len(found)), positions, contexts)))
            node = len(found)
        # Its length is 0, so that the request does not count as a sender here.
        return SenderTree([{}], samples, Texts(*np.array([[request], [_UNKNOWN_SENDER], [node], [0]])))

    def for_checkpoint(self, others: Iterable[Sequence], carried: Array) -> SenderTree:
        """Within the budget. `carried` has the requests that the checkpoint still names."""
        tree = self.tree(others)
        requests = np.where(np.isin(tree.texts.request, carried), tree.texts.request, 0)
        tree = _compacted(replace(tree, texts=tree.texts._replace(request=requests)))
        if _size(tree) > self._budget:
            tree = _compacted(_without_tails(tree))
        while (size := _size(tree)) > self._budget and len(tree.texts.node) > 1:
            tree = _compacted(_with_fewer_texts(tree, 0.9 * self._budget / size))
        return tree


def _size(tree: SenderTree) -> int:
    return len(tree.samples.parent) * SAMPLE_BYTES + len(tree.texts.node) * TEXT_BYTES + len(str(tree.senders))


def _merged(parts: list[tuple[Samples, Texts]]) -> tuple[Samples, Texts]:
    """One node for each context id. Of its parents, which are all samples of its text, the nearest is kept."""
    sizes = [len(samples.parent) for samples, _ in parts]
    offsets = np.cumsum(sizes) - sizes
    samples = Samples(*map(np.concatenate, zip(*(samples for samples, _ in parts), strict=True)))
    texts = Texts(*map(np.concatenate, zip(*(texts for _, texts in parts), strict=True)))
    parents = samples.parent + offsets.repeat(sizes)
    last_nodes = texts.node + offsets.repeat([len(texts.node) for _, texts in parts])

    # A root's id is below all digests, so the roots become node 0.
    contexts, numbers = np.unique(samples.context, return_inverse=True)
    positions = np.empty(len(contexts), np.int64)
    positions[numbers] = samples.position
    nearest = np.zeros(len(contexts), np.int64)
    np.maximum.at(nearest, numbers, (samples.position[parents] + 1) << 32 | numbers[parents])
    return Samples(nearest & 0xFFFFFFFF, positions, contexts), texts._replace(node=numbers[last_nodes])


def _with_ancestors(parents: Array, chosen: Array) -> Array:
    chosen = chosen.copy()
    chosen[ROOT] = True
    while (parents != ROOT).any():
        chosen[parents[chosen]] = True
        parents = parents[parents]
    return chosen


def _nearest(parents: Array, chosen: Array) -> Array:
    """For each node, itself if it is chosen, or else the nearest ancestor that is."""
    nearest = np.where(chosen, np.arange(len(parents)), parents)
    while not chosen[nearest].all():
        nearest = nearest[nearest]
    return nearest


def _with_only(tree: SenderTree, kept: Array) -> SenderTree:
    samples = tree.samples
    numbers = (kept.cumsum() - 1)[_nearest(samples.parent, kept)]
    fewer = Samples(numbers[samples.parent[kept]], samples.position[kept], samples.context[kept])
    return SenderTree(tree.senders, fewer, tree.texts._replace(node=numbers[tree.texts.node]))


def _compacted(tree: SenderTree) -> SenderTree:
    """Without repeated texts, and the samples and senders that no text uses."""
    texts = tree.texts
    # The text of a request that the checkpoint names keeps its own row.
    keys = np.where(texts.request > 0, -1 - np.arange(len(texts.node)), texts.sender << 32 | texts.node)
    distinct, groups = np.unique(keys, return_inverse=True)
    latest, lengths = np.zeros((2, len(distinct)), np.int64)
    np.maximum.at(latest, groups, np.arange(len(keys)))
    np.maximum.at(lengths, groups, texts.length)
    rows = np.sort(latest)
    named, senders = np.unique(np.append(_UNKNOWN_SENDER, texts.sender[rows]), return_inverse=True)
    texts = Texts(texts.request[rows], senders[1:], texts.node[rows], lengths[groups[rows]])
    used = np.zeros(len(tree.samples.parent), np.bool_)
    used[texts.node] = True
    tree = SenderTree([tree.senders[index] for index in named.tolist()], tree.samples, texts)
    return _with_only(tree, _with_ancestors(tree.samples.parent, used))


def _without_tails(tree: SenderTree) -> SenderTree:
    """Keep only two samples of a suffix that just one request sent: the first, and one a little further on."""
    parents, positions, _ = tree.samples
    uses = np.bincount(np.append(parents[1:], tree.texts.node), minlength=len(parents))
    shared = _with_ancestors(parents, uses > 1)
    kept = shared | shared[parents]
    enough = positions[_nearest(parents, kept)] + _PRIVATE_TOKENS
    return _with_only(tree, kept | ((positions[parents] < enough) & ((positions >= enough) | _is_leaf(parents))))


def _is_leaf(parents: Array) -> Array:
    is_leaf: Array = np.bincount(parents, minlength=len(parents)) == 0
    return is_leaf


def _with_fewer_texts(tree: SenderTree, share: float) -> SenderTree:
    """Drop the oldest texts of those who sent most. From then on, they count as possible senders of any text.

    Requests of no known tenant count as one sender's. Where even the tenants' names are too many, the names go too.
    """
    texts = tree.texts
    has_tenant = np.array(["tenant" in sender for sender in tree.senders])
    owners = np.where(has_tenant[texts.sender], texts.sender, _UNKNOWN_SENDER)
    [rows] = np.nonzero(texts.node != ROOT)
    if not len(rows):
        unnamed = np.arange(len(owners)) <= len(owners) * (1 - share) + 1
        senders = np.where(unnamed, _UNKNOWN_SENDER, owners)
        return replace(tree, texts=texts._replace(sender=senders, request=np.zeros_like(senders)))
    # Texts with KV in a pool go last: if one is read, its samples are what clears everyone else.
    rows = rows[np.lexsort((-rows, texts.request[rows] == 0, owners[rows]))]
    ranks = np.arange(len(rows)) - owners[rows].searchsorted(owners[rows])
    dropped = rows[np.lexsort((-rows, ranks))][int(len(rows) * share) :]
    requests = texts.request.copy()
    senders = texts.sender.copy()
    nodes = texts.node.copy()
    requests[dropped] = 0
    senders[dropped] = owners[dropped]
    nodes[dropped] = ROOT
    return replace(tree, texts=Texts(requests, senders, nodes, texts.length))
