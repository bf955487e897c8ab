"""Under decode context parallelism, a rank's slot mapping skips the tokens that other ranks store."""

import numpy as np

from kvforensics.collector.steps.step import Step


def add_other_ranks(step: Step) -> None:
    """Give those tokens the slots that the block table has for them, so that the step reads as an unsharded one.

    No rank is judged by these slots. They carry taint, and keep the checker on its fast paths.
    """
    for attention in step.pools:
        pool = attention.pool
        if pool.shard is None:
            continue
        bounds = step.query_start_loc
        tokens = np.arange(bounds[0], bounds[-1])
        rows = np.repeat(np.arange(len(step.requests)), np.diff(bounds))
        positions = step.positions[tokens]
        skipped = (attention.written_slots[tokens] == pool.trash) & ~pool.shard.holds(positions)
        skipped &= (positions >= attention.firsts[rows]) & (positions < attention.stops[rows])
        slots = attention.written_slots.copy()
        slots[tokens[skipped]] = attention.slots(rows[skipped], positions[skipped])
        attention.written_slots = slots
        attention.slot_mapping = slots
