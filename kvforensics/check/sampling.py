"""Which context ids of a request are worth keeping, to tell later whether it had sent some text."""

import numpy as np

from kvforensics.events.model import FIRST_DIGEST, MAX_POSITION
from kvforensics.events.runs import Array
from kvforensics.events.senders import ROOT, Samples, only_root

_DOUBLING = np.append(0, 1 << np.arange(MAX_POSITION.bit_length()))
_AFTER_DIVERGENCE = np.array([1, 2, 4, 8, 16])
_MAX_DIVERGENCES = 32  # on each side of a text, in sorted order


def sample(texts: list[Array], others: list[Array]) -> tuple[Samples, Array]:
    """Samples of each text's context ids, and each text's last node. `others` only show where texts diverge.

    A text is sampled wherever it diverges from another, since that is where a template or a system prompt ends
    and private text starts. In between, positions at powers of two limit the uncertainty.
    """
    everything = [*texts, *others]
    lengths = np.array([len(text) for text in everything])
    starts = lengths.cumsum() - lengths
    contexts = np.concatenate(everything)
    order = np.array(sorted(range(len(everything)), key=lambda index: everything[index].tobytes()))
    shared = _shared_lengths(contexts, starts[order], lengths[order])
    last_divergence = np.empty(len(order), np.int64)
    last_divergence[order] = np.maximum(np.append(0, shared), np.append(shared, 0))

    indices = np.arange(len(texts))
    doubling = _DOUBLING[: _DOUBLING.searchsorted(lengths.max())]
    chosen = [
        (indices.repeat(len(doubling)), np.tile(doubling, len(texts))),
        (indices.repeat(len(_AFTER_DIVERGENCE)), (last_divergence[indices, None] + _AFTER_DIVERGENCE).ravel()),
        (indices, lengths[indices] - 1),
        *_divergences(order, shared),
        *_divergences(order[::-1], shared[::-1]),
    ]
    owners, positions = map(np.concatenate, zip(*chosen, strict=True))
    within = (owners < len(texts)) & (positions < lengths[owners])
    places = np.sort(starts[owners[within]] + positions[within])
    places = places[(np.diff(places, prepend=-1) > 0) & (contexts[places] >= FIRST_DIGEST)]

    owners = starts.searchsorted(places, "right") - 1
    nodes = np.arange(len(places)) + 1
    parents = np.where(np.diff(owners, prepend=-1) == 0, nodes - 1, ROOT)
    last_nodes = np.full(len(texts), ROOT)
    np.maximum.at(last_nodes, owners, nodes)
    columns = [parents, places - starts[owners], contexts[places]]
    return Samples(*map(np.append, only_root(), columns)), last_nodes


def _shared_lengths(contexts: Array, starts: Array, lengths: Array) -> Array:
    """How many tokens each text shares with the next, by binary search."""
    low = np.zeros(len(starts) - 1, np.int64)
    high = np.minimum(lengths[:-1], lengths[1:])
    while len(searching := np.flatnonzero(low < high)):
        middle = (low[searching] + high[searching]) // 2
        equal = contexts[starts[searching] + middle] == contexts[starts[searching + 1] + middle]
        low[searching[equal]] = middle[equal] + 1
        high[searching[~equal]] = middle[~equal]
    return low


def _divergences(order: Array, shared: Array) -> list[tuple[Array, Array]]:
    """Pairs of a text and a position at which it diverges from one that sorts before it."""
    lengths = shared.tolist()
    previous_shorter = []
    rising: list[int] = []
    for index, length in enumerate(lengths):
        while rising and lengths[rising[-1]] >= length:
            rising.pop()
        previous_shorter.append(rising[-1] if rising else -1)
        rising.append(index)
    earlier = np.array(previous_shorter, np.int64)
    owners = order[1:]
    places = np.arange(len(shared))
    pairs = []
    for _ in range(_MAX_DIVERGENCES):
        pairs.append((owners, shared[places]))
        places = earlier[places]
        owners = owners[places >= 0]
        places = places[places >= 0]
    return pairs
