"""KV whose heads come from several sending ranks. A slot is only as right as the worst of its parts."""

from typing import NamedTuple

import numpy as np

from kvforensics.check.pool import SlotProvenance
from kvforensics.events.model import NO_FINGERPRINT, UNKNOWN
from kvforensics.events.runs import Array


class Part(NamedTuple):
    sent: SlotProvenance
    seen: Array  # the fingerprints of these heads as they arrived, for each slot of `sent`; or NO_FINGERPRINT

    @property
    def differs(self) -> Array:
        """Where other bytes arrived than were sent."""
        comparable = (self.sent.fingerprint != NO_FINGERPRINT) & (self.seen != NO_FINGERPRINT)
        differs: Array = comparable & (self.sent.fingerprint != self.seen)
        return differs


def worst_part(parts: list[Part], expected: Array) -> Part:
    """Slot by slot, for the slots that all the senders filled. `expected` has the context ids that were requested."""
    size = min(len(part.seen) for part in parts)
    harms = []
    for part in parts:
        sent = part.sent.select(slice(size))
        unknown = sent.context == UNKNOWN
        wrong = ~unknown & (sent.context != expected[:size])
        harms.append(np.select([part.differs[:size], wrong, sent.taint != 0, unknown], [4, 3, 2, 1]))
    starts = np.cumsum([0, *(len(part.seen) for part in parts[:-1])])
    chosen = starts[np.argmax(harms, axis=0)] + np.arange(size)
    sent = SlotProvenance.concatenate([part.sent for part in parts])
    return Part(sent.select(chosen), np.concatenate([part.seen for part in parts])[chosen])
