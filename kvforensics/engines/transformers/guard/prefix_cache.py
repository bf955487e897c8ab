"""Takes blocks out of the prefix cache and out of de-duplication, which share one table of hashes."""

import secrets
from collections.abc import Iterable
from typing import Any


def evict(allocator: Any, block_ids: Iterable[int]) -> None:
    """Give each block a hash that no prompt has. Its holders keep it, and the engine frees it as it would any other.

    With no hash at all, a holder would register it again when its next block is complete.
    """
    ledger = allocator.ledger
    for block_id in block_ids:
        if block_id in ledger.block_to_hash:
            ledger.hash_to_block.pop(ledger.block_to_hash[block_id], None)
            unmatched = secrets.randbits(64)
            ledger.block_to_hash[block_id] = unmatched
            ledger.hash_to_block[unmatched] = block_id
