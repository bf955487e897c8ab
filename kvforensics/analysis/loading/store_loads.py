"""Lets a checker match loads from a store with all the writes of its stream, in other runs and on other nodes too."""

from functools import partial

import numpy as np

from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.saves import SaveIndex, with_doubts
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_DIGESTS, Kind, is_store_load
from kvforensics.store.joined import Stream


def index_saves(state: CheckerState, stream: Stream) -> None:
    """Call before the first event. Only writes that are loaded somewhere are kept."""
    receipts = stream.skim([Kind.RECEIVE], 1, stream.length, ["digests", "info"])
    loaded = np.unique(np.concatenate([NO_DIGESTS, *(each.digests for each in receipts if is_store_load(each))]))
    if not len(loaded):
        return
    index = SaveIndex()

    def add(pool: ShadowPool, writes: SlotProvenance) -> None:
        nearest = loaded.take(loaded.searchsorted(writes.fingerprint), mode="clip")
        index.add(pool, with_doubts(state.results, writes.select(nearest == writes.fingerprint)))

    state.save_index = index
    state.on_store_pool = lambda pool: pool.recent_writes.listen(partial(add, pool))
