"""Sends rounds of requests, with a deadline, and keeps their replies."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from kvforensics.audit.deployment import Deployment, is_healthy
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.in_flight import InFlightRequest
from kvforensics.audit.prompts import PromptBuilder
from kvforensics.audit.requests import (
    CUT_OFF,
    REFUSED,
    SERVED,
    TIMED_OUT,
    UNREACHABLE,
    AuditReply,
    AuditRequest,
    Round,
)
from kvforensics.events import delays

_MIN_TIMEOUT = 20.0
_TIMEOUT_FACTOR = 5  # times a round's expected duration
_DECODE_STEP_COST = 100  # in prompt tokens
_DECODED_TOKEN_COST = 10  # on top of that; it decides in a batch of hundreds
_MAX_FAILED_ROUNDS = 5  # in a row; the scenarios with overlong prompts alone give three


class ServerStopped(Exception):
    """A server no longer answers. The message says which."""


class TrafficDriver:
    def __init__(self, deployment: Deployment, prompts: PromptBuilder, poll: Callable[[], None]) -> None:
        """`poll` is called every second while a round runs."""
        self.deployment = deployment
        self.prompts = prompts
        self.rounds: list[list[AuditReply]] = []
        self._poll = poll
        self._served: dict[str, AuditReply] = {}
        self._last_turns: dict[str | None, str | None] = {}  # by conversation: the server's id for it
        self._rounds_before_start = 0
        self._cost_served = 0
        self._seconds_served = 0.0

    @property
    def replies(self) -> list[AuditReply]:
        return [reply for replies in self.rounds for reply in replies]

    def _with_prompt(self, request: AuditRequest) -> AuditRequest:
        if request.prompt is not None or request.action:
            return request
        endpoint = self.deployment.endpoint_of(request)
        wants_ids = self.prompts.prefers_ids or not endpoint.takes_text
        prompt = self.prompts.build(request.pieces, as_ids=wants_ids and endpoint.takes_ids)
        earlier = self._served.get(request.follows or "")
        if earlier and isinstance(earlier.prompt, str):
            prompt = f"{earlier.prompt}{earlier.text}{prompt}"
        return replace(request, prompt=prompt)

    def send(self, requests: Round, seconds_left: float = math.inf, min_timeout: float = 0.0) -> list[AuditReply]:
        """Requests are aborted after `seconds_left`, or when they take far longer than the engine's pace so far."""
        expected = _cost(requests) * self._seconds_served / max(1, self._cost_served)
        timeout = max(min_timeout, _MIN_TIMEOUT + _TIMEOUT_FACTOR * expected)
        timeout += delays.MAX_SECONDS * any(request.late or request.action for request in requests)
        is_followed = any(request.joins_after_chunks for request in requests[1:])
        in_flight = [
            InFlightRequest(self.deployment, request, is_followed and not n, self._last_turns.get(request.conversation))
            for n, request in enumerate(map(self._with_prompt, requests))
        ]
        began = time.monotonic()
        deadline = began + min(seconds_left, timeout)
        with ThreadPoolExecutor(len(requests)) as threads:
            futures = [threads.submit(request.run, in_flight) for request in in_flight]
            try:
                while (remaining := deadline - time.monotonic()) > 0 and wait(futures, min(1, remaining)).not_done:
                    self._poll()
            finally:
                for request in in_flight:
                    request.cancel(CUT_OFF if seconds_left < timeout else TIMED_OUT)
                    if request.late:
                        request.late.end()
        replies = [
            future.result()._replace(request=sent, was_late=bool(request.late and request.late.was_held))
            for future, sent, request in zip(futures, requests, in_flight, strict=True)
        ]
        for reply in replies:
            if reply.request.conversation and reply.outcome == SERVED:
                self._last_turns[reply.request.conversation] = reply.response_id
        self.rounds.append(replies)
        self._served |= {reply.request.id: reply for reply in replies if reply.outcome == SERVED}
        if len(self.rounds) > 1 and all(reply.outcome == SERVED for reply in replies):  # the first is a warm-up
            self._cost_served += _cost(requests)
            self._seconds_served += time.monotonic() - began
        if any(reply.outcome in (REFUSED, TIMED_OUT, UNREACHABLE) for reply in replies):
            self._require_alive()
        return replies

    def forget_failures(self) -> None:
        """Call when the servers were restarted."""
        self._rounds_before_start = len(self.rounds)

    def _require_alive(self) -> None:
        is_suspect = any(reply.has_failed for reply in self.rounds[-1])
        for address in self.deployment.addresses.all:
            if not address.is_listening() or (is_suspect and _has_stopped(address)):
                raise ServerStopped(f"{address} stopped answering")
        # A server's HTTP process may outlive its engine.
        recent = self.rounds[max(self._rounds_before_start, len(self.rounds) - _MAX_FAILED_ROUNDS) :]
        failed = [
            reply.has_failed
            for replies in recent
            for reply in replies
            if not reply.request.aborts and not reply.request.is_exploratory
        ]
        if len(failed) >= _MAX_FAILED_ROUNDS and all(failed):
            raise ServerStopped(f"every request of {_MAX_FAILED_ROUNDS} rounds failed or hung")


def _has_stopped(address: ServerAddress) -> bool:
    """An engine that has crashed takes seconds to close its port. A busy one may fail one check."""
    return not any(is_healthy(address) for _ in range(3))


def _cost(requests: Round) -> int:
    """In prompt tokens. The requests decode in one batch, so only the longest answer counts."""
    steps = max(min(request.max_tokens, request.abort_after_chunks or request.max_tokens) for request in requests)
    step_cost = _DECODE_STEP_COST + _DECODED_TOKEN_COST * len(requests)
    return sum(request.length for request in requests) + step_cost * max(0, steps)
