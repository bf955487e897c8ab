"""Reads at positions whose tokens are not on record, such as those past the reader's length.

Its next tokens may only have gone unreported. But no next tokens can make KV right that was computed from a text
which already differs from the reader's.
"""

import numpy as np

from kvforensics.check.pool import ShadowPool
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array


def known_prefix(sequence: Sequence) -> Array:
    """The request's context ids, up to the first that is unknown."""
    contexts = sequence.all_contexts()
    [unknown] = (contexts < FIRST_DIGEST).nonzero()
    return contexts[: unknown[0]] if len(unknown) else contexts


def cannot_be_right(state: CheckerState, known: Array, pool: ShadowPool, slots: Array, suspects: Array) -> Array:
    """Which of `suspects`, read past the `known` prefix, are wrong whatever follows it. `slots` were read with them."""
    # KV of a position within the prefix is wrong at any position past it.
    wrong: Array = pool.position[suspects] < len(known)
    wrong |= np.isin(_write_keys(pool, suspects), _write_keys(pool, _differing(known, pool, slots)))
    writers = pool.writer[suspects]
    for writer in np.unique(writers[~wrong]).tolist():
        # Another node's checker would not have a sender's tokens, and all checkers must give the same answer.
        if writer in state.sequences and state.sequences[writer].result.source == pool.source:
            undecided = ~wrong & (writers == writer)
            wrong[undecided] = _writer_differs(state.sequence(writer), known, pool, suspects[undecided])
    return wrong


def _write_keys(pool: ShadowPool, slots: Array) -> Array:
    """Equal for slots that one request computed in one event, and so from the same tokens."""
    return np.rec.fromarrays([pool.writer[slots], pool.computed[slots]])


def _differing(known: Array, pool: ShadowPool, slots: Array) -> Array:
    """The slots that were computed for a position in the known prefix, but from other tokens."""
    within = slots[(pool.context[slots] >= FIRST_DIGEST) & (pool.position[slots] < len(known))]
    within = within[~np.isin(pool.computed[within], pool.merged_steps)]
    differing: Array = within[pool.context[within] != known[pool.position[within]]]
    return differing


def _writer_differs(writer: Sequence, known: Array, pool: ShadowPool, slots: Array) -> Array:
    positions = pool.position[slots]
    contexts = writer.contexts(0, int(positions.max()) + 1)
    last_known = contexts[len(known) - 1]
    # If its tokens were replaced since, they no longer say what the slot was computed from.
    differs: Array = contexts[positions] == pool.context[slots]
    differs &= bool(last_known >= FIRST_DIGEST and last_known != known[-1])
    return differs
