"""The engine's sizes and features, as its capture and its API give them. The traffic aims at these edges."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvforensics.analysis.core import Analysis
from kvforensics.audit.api import dialects, endpoints
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.observations import usable_slots
from kvforensics.errors import BadInput

LONGEST_PROMPT = 1 << 22
SMALL_POOL = 1 << 14  # slots; any engine fills this many in seconds
_LEAST_MAX_LENGTH = 64  # the scenarios do not fit into fewer tokens
_VLLM_TRANSFER_CONNECTOR = re.compile(r"(Nixl|Mooncake)(Pull|Push)?Connector")


@dataclass(frozen=True)
class ApiFeatures:
    endpoints: tuple[str, ...] = (endpoints.COMPLETIONS.name,)  # the first is the default
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by endpoint
    media: Mapping[str, str] = field(default_factory=dict)  # by kind: the endpoint that takes it
    conversations: tuple[str, ...] = ()  # the endpoints that keep them
    actions: frozenset[str] = frozenset()

    def has_field(self, endpoint: str, name: str) -> bool:
        return name in self.fields.get(endpoint, ())


class EngineLimits(NamedTuple):
    pool_sizes: list[int]  # in slots, ascending
    page_sizes: list[int]  # ascending
    context_length: int  # 0 if unknown
    has_transfers: bool = False
    dialect: dialects.Dialect = dialects.PLAIN
    adapters: tuple[str, ...] = ()
    api: ApiFeatures = ApiFeatures()
    adapter_id: str = ""  # the engine's own for the first adapter, if it tells
    generates: bool = True  # a server for embeddings does not
    has_host_tier: bool = False
    has_store: bool = False
    prefill_servers: int = 0  # among which the audit routes
    is_ours: bool = False  # the audit started it
    added_tokens: int = 0  # that the server puts before a text
    token_budget: int = sys.maxsize  # the prompt tokens for which one scenario has time

    @property
    def max_length(self) -> int:
        """A request whose prompt and answer have up to this many tokens fits every pool and the context."""
        return min(self.pool_sizes[0] - self.page_sizes[-1], self.context_length or LONGEST_PROMPT) - 8

    @property
    def usual_length(self) -> int:
        """The length of an ordinary prompt: a few pages of our own."""
        return min(self.max_length // 2, self.added_tokens + max(4 * self.page_sizes[-1], 80))

    @property
    def pools_below_context(self) -> list[int]:
        """The sizes of the pools that one prompt can outgrow."""
        return [size for size in self.pool_sizes if size < (self.context_length or LONGEST_PROMPT)]

    @property
    def small_pool_advice(self) -> str:
        """Empty if the pool is small already."""
        page = self.page_sizes[-1]
        slots = max(SMALL_POOL // 4, 32 * page)
        if self.pool_sizes[-1] <= max(SMALL_POOL, slots):
            return ""
        context = min(slots // 2, self.context_length or slots)
        flags = self.dialect.small_pool_flags.format(slots=slots, blocks=slots // page, context=context)
        return f"start the engine with {flags or f'a pool of about {slots:,} slots'}"


def find_limits(analysis: Analysis, deployment: Deployment, flags: Iterable[str]) -> EngineLimits:
    """`flags` are those of the servers' commands."""
    pools = [pool.info for stream in analysis.streams for pool in stream.results.pools.values()]
    on_device = [pool for pool in pools if "-host" not in pool["name"] and "-media" not in pool["name"]]
    # These hold only the end of a request, so their size is no limit on its length.
    paged = [pool for pool in on_device if not any(map(pool.get, ("recurrent", "ring", "first_token")))] or pools
    # What a pool for sliding-window layers must hold is the window, not the context.
    contexts = [pool.get("context_length", 0) for pool in paged if "-window" not in pool["name"]]
    contexts.append(deployment.context_length)
    # Behind a router, SGLang's pools are named for their side. vLLM's are not.
    has_prefill_pool = any(pool["name"].startswith("prefill") for pool in pools)
    has_connector = any(map(_VLLM_TRANSFER_CONNECTOR.search, flags))
    limits = EngineLimits(
        pool_sizes=sorted(set(map(usable_slots, paged))),
        page_sizes=sorted({pool["page"] for pool in paged}),
        context_length=min(filter(None, contexts), default=0),
        has_transfers=bool(deployment.addresses.prefill) or has_prefill_pool or has_connector,
        dialect=deployment.dialect,
        adapters=tuple(deployment.adapters),
        adapter_id=deployment.adapter_ids.get(next(iter(deployment.adapters), ""), ""),
        generates=deployment.default_endpoint.generates,
        has_host_tier=any("-host" in pool["name"] for pool in pools),
        has_store=any(pool.get("store") for pool in pools),
        prefill_servers=len(deployment.addresses.prefill),
        is_ours=bool(deployment.scratch),
    )
    if limits.max_length < _LEAST_MAX_LENGTH:
        raise BadInput(
            f"a request may have only {limits.max_length} tokens here; an audit needs {_LEAST_MAX_LENGTH}, "
            "so enlarge it"
        )
    return limits
