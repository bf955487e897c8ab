"""Which rank of which server a scheduler is."""

import hashlib
import socket
import sys
from typing import Any

from kvforensics.probe.ranks import Rank


def parallel_state(scheduler: Any) -> Any:
    """The sizes of the process groups that were built, and this rank's place in each."""
    return getattr(scheduler, "ps", None) or sys.modules[type(scheduler).__module__].get_parallel()


def rank_of(scheduler: Any) -> Rank:
    parallel = parallel_state(scheduler)
    replica = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank
    address = scheduler.server_args.dist_init_addr or f"{socket.gethostname()}:{scheduler.server_args.port}"
    role = scheduler.disaggregation_mode.value
    server = hashlib.blake2b(f"{address} {role} {replica}".encode(), digest_size=8).hexdigest()
    return Rank("kv" if role == "null" else role, server, replica, parallel.attn_tp_rank, parallel.attn_tp_size)
