"""A process's place in its server. The ranks of one replica run the same requests, on their own heads and layers."""

from typing import Any, NamedTuple


class Rank(NamedTuple):
    role: str  # "kv", or the server's side of a transfer
    server: str  # the same on all ranks of a replica, whichever host they are on
    replica: int | None
    tensor_rank: int
    tensor_ranks: int
    stage: int = 0
    stages: int = 1

    @property
    def share(self) -> str:
        """Which heads and layers it has. Only ranks with the same share have comparable bytes."""
        return f"{self.tensor_rank}/{self.tensor_ranks}" + f" {self.stage}/{self.stages}" * (self.stages > 1)

    def pool_name(self, part: str = "") -> str:
        replica = "" if self.replica is None else f"dp{self.replica}"
        places = f"pp{self.stage}" * (self.stages > 1), f"tp{self.tensor_rank}" * (self.tensor_ranks > 1)
        return "-".join(filter(None, (self.role, part, replica, *places)))

    def info(self) -> dict[str, Any]:
        rank, ranks = self.stage * self.tensor_ranks + self.tensor_rank, self.stages * self.tensor_ranks
        return {"server": self.server, "rank": rank, "ranks": ranks} if ranks > 1 else {}
