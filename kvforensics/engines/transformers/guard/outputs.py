"""What the guard holds and sends in place of the engine: `GenerationOutput`s, on their way to its `OutputRouter`."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE, Output
from kvforensics.probe.guard.requests import GuardedRequest

Deliver = Callable[[list[Any]], None]


@dataclass(slots=True)
class Client:
    """A request's `address`."""

    request_id: Any  # as the caller gave it
    latest: Any  # the last `GenerationOutput` that it was sent, or one with no tokens; None once it expects no more
    prompt_hash: int = 0  # 0 once a stop has been counted against it
    skips_cache: bool = False
    held_tokens: int = 0  # how many of its tokens have gone to the guard, released or not
    last_block_tables: list[list[int]] = field(default_factory=list)  # by allocator, once it has given them up


def new_client(request_id: Any, state: Any) -> Client:
    no_tokens = GenerationOutput(request_id, state.initial_tokens, created_time=state.created_time)
    return Client(request_id, no_tokens, hash(tuple(state.initial_tokens)))


class Routed(NamedTuple):
    """Outputs that the engine takes for delivered, and that wait for the same fence."""

    fence: int
    requests: list[GuardedRequest]
    outputs: list[Any]  # one for each request
    finished: Collection[GuardedRequest]


def to_hold(routed: Routed, deliver: Deliver) -> Output:
    """A `GenerationOutput` has all of its request's tokens so far, in lists of its own."""
    token_counts = []
    for request, output in zip(routed.requests, routed.outputs, strict=True):
        client: Client = request.address
        token_counts.append(max(0, len(output.generated_tokens) - client.held_tokens))
        client.held_tokens += token_counts[-1]
    return Output(routed.fence, routed.requests, token_counts, routed.finished, partial(_send, deliver, routed))


def _send(deliver: Deliver, routed: Routed, stopped: Collection[GuardedRequest]) -> None:
    released = []
    for request, output in zip(routed.requests, routed.outputs, strict=True):
        if request in stopped:
            continue
        released.append(output)
        client: Client = request.address
        if request.is_done:  # the guard remembers many finished requests, so they must be small
            client.latest = None
            client.last_block_tables = []
        elif client.latest is not None:
            client.latest = output
    deliver(released)


def send_error(deliver: Deliver, request: GuardedRequest) -> None:
    """The engine's failed output, with the tokens that the client already has."""
    client: Client = request.address
    latest = client.latest
    if latest is None:
        return
    client.latest = None
    failed = GenerationOutput(
        request_id=latest.request_id,
        prompt_ids=latest.prompt_ids,
        generated_tokens=list(latest.generated_tokens),
        logprobs=list(latest.logprobs),
        error=ERROR_MESSAGE,
        status=RequestStatus.FAILED,
        created_time=latest.created_time,
        lifespan=(latest.lifespan[0], time.perf_counter()),
        timestamps=latest.timestamps,
    )
    deliver([failed])
