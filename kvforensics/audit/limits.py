"""The engine's sizes and features, as its capture and its API give them. The traffic aims at these edges."""

from typing import NamedTuple

from kvforensics.analysis.core import Analysis
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.observations import usable_slots
from kvforensics.errors import BadInput

LONGEST_PROMPT = 1 << 22
_LEAST_MAX_LENGTH = 64  # the scenarios do not fit into fewer tokens


class EngineLimits(NamedTuple):
    pool_sizes: list[int]  # in slots, ascending
    page_sizes: list[int]  # ascending
    context_length: int  # 0 if unknown
    has_transfers: bool
    takes_salt: bool
    takes_samples: bool
    adapters: list[str]

    @property
    def max_length(self) -> int:
        """A request whose prompt and answer have up to this many tokens fits every pool and the context."""
        return min(self.pool_sizes[0] - self.page_sizes[-1], self.context_length or LONGEST_PROMPT) - 8

    @property
    def usual_length(self) -> int:
        """The length of an ordinary prompt: a few pages."""
        return min(self.max_length // 2, max(4 * self.page_sizes[-1], 80))

    @property
    def pools_below_context(self) -> list[int]:
        """The sizes of the pools that one prompt can outgrow."""
        return [size for size in self.pool_sizes if size < (self.context_length or LONGEST_PROMPT)]


def find_limits(analysis: Analysis, deployment: Deployment) -> EngineLimits:
    pools = [pool.info for stream in analysis.streams for pool in stream.results.pools.values()]
    # These hold only the end of a request, so their size is no limit on its length.
    paged = [pool for pool in pools if not any(map(pool.get, ("recurrent", "ring", "first_token")))] or pools
    contexts = [pool.get("context_length", 0) for pool in paged] + [deployment.context_length]
    limits = EngineLimits(
        pool_sizes=sorted(set(map(usable_slots, paged))),
        page_sizes=sorted({pool["page"] for pool in paged}),
        context_length=min(filter(None, contexts), default=0),
        has_transfers=bool(deployment.addresses.prefill) or any(pool["name"].startswith("prefill") for pool in pools),
        takes_salt=deployment.dialect.takes_salt,
        takes_samples=deployment.dialect.takes_samples,
        adapters=deployment.adapters,
    )
    if limits.max_length < _LEAST_MAX_LENGTH:
        raise BadInput(
            f"a request may have only {limits.max_length} tokens here; an audit needs {_LEAST_MAX_LENGTH}, "
            "so enlarge it"
        )
    return limits
