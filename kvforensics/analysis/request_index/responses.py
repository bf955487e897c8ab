"""Groups requests into prompts, and prompts into responses."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from kvforensics.analysis.results import Request

_SECONDS_BETWEEN_SIDES = 5.0


def group_by_prompt(requests: Iterable[Request], receivers: dict[int, int]) -> list[list[Request]]:
    """Each prompt's samples in the order of their arrival, and then the requests that sent them their KV."""
    groups: dict[int, list[Request]] = {}  # by the first sample
    latest: dict[Hashable, tuple[int, float]] = {}  # by key: the latest group, and when its last sample ended
    senders = defaultdict(list)
    for request in sorted(requests, key=lambda request: request.arrived or 0):
        if request.number in receivers:
            senders[receivers[request.number]].append(request)
            continue
        # Samples of one prompt share an id and run together. An id that is used again later is another prompt.
        key = (request.request, request.tenant, request.prompt_length)
        first, ended = latest.get(key, (0, 0.0))
        deadline = ended
        # One side of a transfer may reject a request before the other side has received it.
        if first and any(other.status == "rejected" and other.pools != request.pools for other in groups[first]):
            deadline += _SECONDS_BETWEEN_SIDES
        if not request.arrived or request.arrived > deadline:
            first = request.number
            ended = 0.0
        latest[key] = (first, max(ended, request.ended or request.arrived or 0))
        groups.setdefault(first, []).append(request)
    for group in groups.values() if senders else ():
        # The list grows as it is walked, so senders of senders are reached too.
        for request in group:
            group += senders.pop(request.number, [])
    # Senders are left only in a damaged capture, where requests send to each other.
    return [*groups.values(), *senders.values()]


def join_remote_copies(prompts: list[list[Request]], remote: set[int]) -> list[list[Request]]:
    """A live peer's summary repeats its requests, with no times. Join each to the original, if only one fits."""
    if not remote:
        return prompts
    matches = defaultdict(list)
    for group in prompts:
        for key in {_engine_key(request) for request in group if request.number not in remote}:
            matches[key].append(group)
    joined = []
    for group in prompts:
        is_copy = remote.issuperset(request.number for request in group)
        originals = matches[_engine_key(group[0])] if is_copy else []
        if len(originals) == 1:
            originals[0].extend(group)
        else:
            joined.append(group)
    return joined


def _engine_key(request: Request) -> Hashable:
    return request.sequence, request.tenant, request.prompt_length


def group_by_response(prompts: list[list[Request]], labels: dict[int, str]) -> dict[int, list[Request]]:
    """Join the prompts of one HTTP request, which its front end gave one label. Keys are first requests' numbers."""
    responses: dict[Hashable, list[Request]] = defaultdict(list)
    for group in prompts:
        label = (
            next((labels[request.number] for request in group if request.number in labels), None) if labels else None
        )
        responses[label or group[0].number] += group
    return {members[0].number: members for members in responses.values()}
