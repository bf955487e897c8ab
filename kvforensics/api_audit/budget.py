"""The rate and the budget. Every attempt at a request passes through here first."""

import threading
import time

from kvforensics.api_audit.options import Limits

_SLOWDOWN = 1.25  # of the interval between requests, after each 429
TEMPLATE_TOKENS = 512  # allowed for what the server adds to a prompt, until it reports more
LIMIT_SLACK = 8  # some servers count a few control tokens on top of the limit


def worst_case(text: str, answer_tokens: int, template_tokens: int = TEMPLATE_TOKENS) -> int:
    """The most that a request can cost. No tokenizer makes more tokens than there are bytes."""
    return len(text) + template_tokens + answer_tokens + LIMIT_SLACK


class Stop(Exception):
    """Nothing more may be sent. The message has the cause and the next step, and none of the server's text."""


class Clock:
    def __init__(self) -> None:
        self.interrupted = threading.Event()

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        self.interrupted.wait(seconds)


class Budget:
    def __init__(self, limits: Limits, clock: Clock) -> None:
        self.requests = 0
        self.tokens = 0
        self._limits = limits
        self._clock = clock
        self._interval = 60 / limits.requests_per_minute
        self._next_start = clock.now()

    def reserve(self, tokens: int) -> None:
        """Waits for the next request's turn, and charges the most that it can cost."""
        if self.requests >= self._limits.requests:
            raise Stop(f"the budget of {self._limits.requests:,} requests is spent; raise --max-requests")
        if self.tokens + tokens > self._limits.tokens:
            raise Stop(f"another request could exceed the budget of {self._limits.tokens:,} tokens; raise --max-tokens")
        self._clock.sleep(max(0, self._next_start - self._clock.now()))
        if self._clock.interrupted.is_set():
            raise Stop("it was interrupted")
        self._next_start = self._clock.now() + self._interval
        self.requests += 1
        self.tokens += tokens

    def settle(self, reserved: int, used: int) -> None:
        self.tokens += used - reserved

    def pause(self, seconds: float) -> None:
        self._next_start = max(self._next_start, self._clock.now() + seconds)

    def slow_down(self) -> None:
        self._interval *= _SLOWDOWN
