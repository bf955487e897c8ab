"""Decode context parallelism: the ranks take turns in storing a request's tokens.

Every rank records the scheduler's slots, of which a block has `ranks` times as many as one rank has rows. So claims,
block tables and positions are as without it. Only writes and fingerprints go by the rows of a rank's own tensors.
"""

from typing import Any, NamedTuple, TypeVar

Values = TypeVar("Values", bound=Any)  # an integer, or an array or tensor of them


class PositionShard(NamedTuple):
    """One rank's part. A page holds whole rounds of turns, so a slot is on the same rank as its position."""

    rank: int
    ranks: int
    interleave: int = 1  # consecutive tokens in one turn

    @classmethod
    def from_info(cls, pool_info: dict[str, Any]) -> "PositionShard | None":
        """None for a pool that has all positions."""
        if "position_shard" not in pool_info:
            return None
        shard = cls(*map(int, pool_info["position_shard"]))
        if not 0 <= shard.rank < shard.ranks or not 0 < shard.ranks * shard.interleave <= pool_info["slots"]:
            raise ValueError("an impossible share of positions")
        return shard

    def holds(self, positions: Values) -> Values:
        """Whether this rank stores these positions, or these slots."""
        held: Values = positions // self.interleave % self.ranks == self.rank
        return held

    def widen(self, rows: Values) -> Values:
        """The slots that these rows of the rank's tensors stand for."""
        slots: Values = (rows // self.interleave * self.ranks + self.rank) * self.interleave + rows % self.interleave
        return slots

    def local(self, slots: Values) -> Values:
        """The inverse of `widen`; -1 for another rank's slots."""
        rows = slots // (self.interleave * self.ranks) * self.interleave + slots % self.interleave
        own_rows: Values = (rows + 1) * self.holds(slots) - 1
        return own_rows

    def stops(self, local_seq_lens: Values) -> Values:
        """The position after the last that a kernel with these lengths reads; 0 or less if it reads none."""
        stops: Values = self.widen(local_seq_lens - 1) + 1
        return stops
