"""The edges to aim at, as the capture gives them."""

from typing import NamedTuple

from kvforensics.analysis.capture import Capture
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.observations import usable
from kvforensics.errors import BadInput

LONGEST_PROMPT = 1 << 22
_LEAST_ROOM = 64


class EngineLimits(NamedTuple):
    pools: list[int]  # sizes, ascending
    pages: list[int]
    context: int  # 0 if unknown
    transfers: bool
    salts: bool
    samples: bool
    adapters: list[str]

    @property
    def room(self) -> int:
        """A request of up to so many tokens, with its answer, fits everywhere."""
        return min(self.pools[0] - self.pages[-1], self.context or LONGEST_PROMPT) - 8

    @property
    def short(self) -> int:
        """The length of an ordinary prompt: a few pages."""
        return min(self.room // 2, max(4 * self.pages[-1], 80))

    @property
    def reachable_pools(self) -> list[int]:
        """Those that one prompt can outgrow."""
        return [size for size in self.pools if size < (self.context or LONGEST_PROMPT)]


def learn(capture: Capture, deployment: Deployment) -> EngineLimits:
    pools = [pool.info for part in capture._parts for pool in part.results.pools.values()]
    # These hold only the end of a request, so their size is no limit on its length.
    paged = [each for each in pools if not each.get("recurrent") and not each.get("ring")] or pools
    contexts = [each.get("context_length", 0) for each in paged] + [deployment.context]
    limits = EngineLimits(
        sorted(set(map(usable, paged))),
        sorted({each["page"] for each in paged}),
        min(filter(None, contexts), default=0),
        bool(deployment.addresses.prefill) or any(each["name"].startswith("prefill") for each in pools),
        deployment.dialect.salts,
        deployment.dialect.samples,
        deployment.adapters,
    )
    if limits.room < _LEAST_ROOM:
        raise BadInput(
            f"a request may have only {limits.room} tokens here; an audit needs {_LEAST_ROOM}, so enlarge it"
        )
    return limits
