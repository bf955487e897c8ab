"""A process's place in a parallel server. A replica's ranks run the same requests, each on its own heads and layers."""

from typing import Any, NamedTuple


class Rank(NamedTuple):
    role: str  # "kv", or the server's side of a KV transfer, such as "prefill"
    server: str  # an id that all ranks of a replica share, on whichever host
    replica: int | None  # the data-parallel rank
    tensor_rank: int
    tensor_ranks: int
    stage: int = 0  # the pipeline-parallel rank
    stages: int = 1
    context_rank: int = 0  # with prefill context parallelism, which takes ranks of its own
    context_ranks: int = 1

    @property
    def shard(self) -> str:
        """Which of the heads and layers it has. Only ranks with the same shard have comparable KV bytes."""
        heads = f"{self.tensor_rank}/{self.tensor_ranks}"
        return f"{heads} {self.stage}/{self.stages}" if self.stages > 1 else heads

    def pool_name(self, part: str = "") -> str:
        words = [self.role, part]
        if self.replica is not None:
            words.append(f"dp{self.replica}")
        if self.stages > 1:
            words.append(f"pp{self.stage}")
        if self.context_ranks > 1:
            words.append(f"cp{self.context_rank}")
        if self.tensor_ranks > 1:
            words.append(f"tp{self.tensor_rank}")
        return "-".join(filter(None, words))

    def info(self) -> dict[str, Any]:
        rank = (self.stage * self.context_ranks + self.context_rank) * self.tensor_ranks + self.tensor_rank
        world_size = self.stages * self.context_ranks * self.tensor_ranks
        return {"server": self.server, "rank": rank, "ranks": world_size} if world_size > 1 else {}
