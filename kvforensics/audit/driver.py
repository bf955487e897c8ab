"""Sends rounds, within a deadline, and keeps what came of them."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from kvforensics.audit.deployment import Deployment
from kvforensics.audit.in_flight import InFlightRequest
from kvforensics.audit.prompts import PromptBuilder
from kvforensics.audit.requests import CUT_OFF, REFUSED, SERVED, TIMED_OUT, UNREACHABLE, AuditReply, AuditRequest, Round

_LEAST_PATIENCE, _TIMES_EXPECTED = 20.0, 5
_TOKENS_TO_A_STEP = 100
_FAILED_ROUNDS = 5  # in a row; the edges alone give three


class Stopped(Exception):
    """A server no longer answers. The message says which."""


class TrafficDriver:
    def __init__(self, deployment: Deployment, speller: PromptBuilder, tend: Callable[[], None]) -> None:
        self.deployment, self.speller, self._tend = deployment, speller, tend
        self.rounds: list[list[AuditReply]] = []
        self._served: dict[str, AuditReply] = {}
        self._tokens, self._seconds = 0, 0.0

    @property
    def replies(self) -> list[AuditReply]:
        return [reply for each in self.rounds for reply in each]

    def _spelled(self, ask: AuditRequest) -> AuditRequest:
        if ask.prompt is not None:
            return ask
        prompt, earlier = self.speller.spell(ask.pieces), self._served.get(ask.follows or "")
        if earlier and isinstance(earlier.prompt, str):
            prompt = f"{earlier.prompt}{earlier.text}{prompt}"
        return replace(ask, prompt=prompt)

    def _patience(self, asks: Round) -> float:
        """Seconds after which a round is taken to hang, going by the engine's pace so far."""
        return _LEAST_PATIENCE + _TIMES_EXPECTED * _work(asks) * self._seconds / max(1, self._tokens)

    def send(self, asks: Round, left: float = math.inf, patience: float = 0.0) -> list[AuditReply]:
        """What is not answered in the seconds `left` is aborted. So is what hangs, but not before `patience` ends."""
        patience = max(patience, self._patience(asks))
        seconds, why = (left, CUT_OFF) if left < patience else (patience, TIMED_OUT)
        first = InFlightRequest(
            self.deployment, self._spelled(asks[0]), None, any(each.joins_after_chunks for each in asks[1:])
        )
        exchanges = [
            first,
            *(InFlightRequest(self.deployment, self._spelled(ask), first, leads=False) for ask in asks[1:]),
        ]
        began = time.monotonic()
        with ThreadPoolExecutor(len(asks)) as threads:
            futures = [threads.submit(each.run) for each in exchanges]
            try:
                while (left := began + seconds - time.monotonic()) > 0 and wait(futures, min(1, left)).not_done:
                    self._tend()
            finally:
                for each in exchanges:
                    each.give_up(why)
        replies = [future.result()._replace(ask=ask) for future, ask in zip(futures, asks, strict=True)]
        self.rounds.append(replies)
        self._served |= {reply.ask.id: reply for reply in replies if reply.outcome == SERVED}
        if len(self.rounds) > 1 and all(reply.outcome == SERVED for reply in replies):  # the first warms it up
            self._tokens, self._seconds = self._tokens + _work(asks), self._seconds + time.monotonic() - began
        self._expect_alive(replies)
        return replies

    def _expect_alive(self, replies: list[AuditReply]) -> None:
        """A server's HTTP process may outlive its engine."""
        if all(each.outcome not in (REFUSED, TIMED_OUT, UNREACHABLE) for each in replies):
            return
        if silent := self.deployment.silent():
            raise Stopped(f"{silent[0]} stopped answering")
        lately = [reply for each in self.rounds[-_FAILED_ROUNDS:] for reply in each if not reply.ask.aborts]
        broken = (each.outcome in (TIMED_OUT, UNREACHABLE) or each.status >= 500 for each in lately)
        if len(lately) >= _FAILED_ROUNDS and all(broken):
            raise Stopped(f"every request of {_FAILED_ROUNDS} rounds failed or hung")


def _work(asks: Round) -> int:
    """In prompt tokens. Answers grow side by side, a step for each token."""
    steps = max(min(ask.new, ask.abort_after_chunks or ask.new) for ask in asks)
    return sum(ask.length for ask in asks) + _TOKENS_TO_A_STEP * max(0, steps)
