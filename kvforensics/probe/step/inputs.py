"""What an adapter tells the probe of one forward pass."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.events.wire import Integers
from kvforensics.probe.cache.attention_metadata import AttentionMetadata

TokenIdsOf = Callable[[int, int, int], Integers]  # of a batch row, from a start to a stop


class StepInputs(NamedTuple):
    """Request i computes `input_ids[query_start_loc[i] : query_start_loc[i + 1]]`. Any further tokens are padding."""

    requests: list[int]  # numbers from `Probe.add_request`; the list must not be changed afterwards
    input_ids: Tensor
    positions: Tensor
    query_start_loc: Tensor
    attn_metadata: list[AttentionMetadata]  # one for each pool
    max_seq_lens: Callable[[], Array]  # the host's upper bound on each seq_len; called only now and then
    # The scheduler's token ids, since those of a prefix-cache hit never reach the model. None if the adapter reports
    # them with `Probe.add_tokens`.
    token_ids_of: TokenIdsOf | None
    table_rows: Sequence[int] = ()  # each request's row in the engine's persistent block table, if there is one
    discarded: Collection[int] = ()  # requests that have already ended, so that their output reaches no client
    warm_ups: Collection[int] = ()  # the engine's own requests, whose reads are not recorded
    allocated: Tensor | None = None  # the slot of the first pool that each request got just before this step
    # The adapter may pass the same `requests` and `attn_metadata` objects again. That promises that nothing differs
    # but the tensors' values, and which tensors `positions` and `allocated` are. Such a step costs far less.
    reusable: bool = False
