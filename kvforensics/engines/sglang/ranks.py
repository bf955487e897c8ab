"""Which rank of which server a scheduler is. The ranks of one replica run the same requests, on their own heads."""

import hashlib
import socket
import sys
from typing import Any, NamedTuple


class Rank(NamedTuple):
    role: str
    server: str  # the same on all ranks of a replica, whichever host they are on
    replica: int | None
    rank: int
    ranks: int

    def pool_name(self, part: str = "") -> str:
        replica = "" if self.replica is None else f"dp{self.replica}"
        words = "kv" if self.role == "null" else self.role, part, replica, f"tp{self.rank}" * (self.ranks > 1)
        return "-".join(filter(None, words))

    def info(self) -> dict[str, Any]:
        return {"server": self.server, "rank": self.rank, "ranks": self.ranks} if self.ranks > 1 else {}


def of(scheduler: Any) -> Rank:
    parallel = getattr(scheduler, "ps", None) or sys.modules[type(scheduler).__module__].get_parallel()
    replica = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank
    meeting_place = scheduler.server_args.dist_init_addr or f"{socket.gethostname()}:{scheduler.server_args.port}"
    role = scheduler.disaggregation_mode.value
    server = hashlib.blake2b(f"{meeting_place} {role} {replica}".encode(), digest_size=8).hexdigest()
    return Rank(role, server, replica, parallel.attn_tp_rank, parallel.attn_tp_size)
