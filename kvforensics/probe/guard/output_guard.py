"""Holds an engine's output until the collector has passed its fence. A thread releases it, so no step waits."""

import atexit
import bisect
import os
import select
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvforensics.errors import describe_error, warn
from kvforensics.events import guard, guard_notes
from kvforensics.events.guard import Doubt, Eviction, Hello, Message, Passed, Report, StopOrder, Stored
from kvforensics.events.settings import RECONNECT_SECONDS, STRICT, Settings
from kvforensics.probe.guard.link import GuardLink
from kvforensics.probe.guard.requests import GuardedRequest, RequestRegistry
from kvforensics.probe.transport.refusal import lasting_doubts

# What the client is told. It is the same for every cause, and names nobody.
ERROR_MESSAGE = "The request was aborted because its KV cache could not be verified. Please retry."
MAX_HELD_TOKENS = 1 << 20
_MAX_ORDERS = 1 << 16  # older ones are dropped. That leaks nothing: whoever reads that KV is stopped in turn
_WARN_SECONDS = 60.0
_LAST_REPORT_SECONDS = 0.5


@dataclass(slots=True)
class Output:
    """What one step has for some requests. Of one request, a later output must not have a lower fence."""

    fence: int
    requests: Sequence[GuardedRequest]
    token_counts: Sequence[int]  # new tokens for each; an embedding or a score counts as one
    finished: Collection[GuardedRequest]  # those for which it is the last
    # Passes it on, but for the given requests, which are stopped. It is called once, on any thread.
    send: Callable[[Collection[GuardedRequest]], None]
    deadline: float = 0.0
    size: int = 0


@dataclass(frozen=True)
class Abort:
    """For the engine's thread: end this request if it still runs, and cache none of its KV from `position` on."""

    request: GuardedRequest
    position: int | None  # None if nothing is known against its KV


class OutputGuard:
    """One for each engine, in the process that its output leaves. Any thread may call it.

    `send_error` gives a stopped request's client the engine's error, once, in place of the rest of its output. It and
    `Output.send` run under the guard's lock, so they keep their order. They may call `hold` and `stop`.
    """

    def __init__(
        self, settings: Settings, guard_id: str, ranks: int, send_error: Callable[[GuardedRequest], None]
    ) -> None:
        """`ranks` counts the probes that record this id's fences, and report to this host's collector."""
        self.id = guard_id
        self.is_strict = settings.guard == STRICT
        # The engine's thread must carry these out after it takes in new requests, and before it schedules them. They
        # are here before the client has its error, so a retry cannot meet the same KV.
        self.orders: deque[Abort | Eviction] = deque(maxlen=_MAX_ORDERS)
        self._wait_seconds = settings.guard_wait
        self._send_error = send_error
        self._lock = threading.RLock()
        self._released = threading.Condition(self._lock)
        self._requests = RequestRegistry()
        hello = Hello(guard.guard_number(guard_id), ranks, self.is_strict, settings.guard_wait)
        self._link = GuardLink(settings, hello)
        self._inbox: deque[Message] = deque()
        self._held: list[Output] = []  # by fence
        self._held_tokens = 0
        self._held_by_request: Counter[GuardedRequest] | None = None  # counted only when a request is stopped
        self._is_releasing = False
        self._passed = Passed(0, 0)
        self._passed_at = 0.0
        self._is_stalled = False  # an output has waited in vain, and the collector has passed no fence since it came
        self._warn_at: dict[str, float] = {}
        self._has_doubts = False
        self._has_failed = False
        self._closed = False
        _guards.add(self)
        guard_notes.write(settings, guard_notes.GuardNote(guard_notes.GUARDED))
        self._link.connect()
        threading.Thread(target=self._run, name="kvforensics-guard", daemon=True).start()
        atexit.register(self.close)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def may_save(self, fence: int) -> bool:
        """For the `send` of an output that is KV for a store, and no request's. Strict saves nothing unchecked."""
        return not self.is_strict or (fence <= self._passed.fence and not (lasting_doubts or self._has_failed))

    def add_request(self, request_id: str, last_fence: int, address: Any = None) -> GuardedRequest:
        """`last_fence` covers all steps that have been launched. Keep the result for as long as the request runs."""
        with self._lock:
            return self._requests.add(request_id, last_fence, address)

    def hold(self, output: Output) -> None:
        output.deadline = time.monotonic() + self._wait_seconds
        output.size = 1 + len(output.requests) + sum(output.token_counts)
        with self._lock:
            bisect.insort(self._held, output, key=lambda held: held.fence)
            self._held_tokens += output.size
            self._held_by_request = None
            self._release()

    def stop(self, request: GuardedRequest, reason: str, position: int | None = None, order: int = 0) -> None:
        """No more of its output leaves. Adapters call this for what the checker cannot know, such as a fork."""
        with self._lock:
            is_repeat = bool(request.stop_reason) or request.is_done
            request.stop_reason = request.stop_reason or reason
            self.orders.append(Abort(request, position))
            start = request.released_tokens
            stop = start + (0 if is_repeat else self._held_tokens_of(request))
            what = guard.short_id(request.request_id), guard.STOPPED, reason, start, stop, time.time()
            self._link.report(Report(*what, order, request.released_fence, is_repeat, request.arrived_after))
            self._link.flush()  # first, as the caller may end the engine as soon as it has the error
            if not is_repeat:
                self._call(self._send_error, request)
                self._released.notify_all()

    def wait(self, is_over: Callable[[], bool] = lambda: False) -> None:
        """For a caller with nothing else to do: returns once nothing is held, or `is_over`, within --guard-wait."""
        with self._lock:
            self._released.wait_for(lambda: not self._held or is_over(), self._wait_seconds + 2 * RECONNECT_SECONDS)
            self._release()  # the guard's thread may not have had its turn

    def close(self) -> None:
        """Waits for the output that is held."""
        atexit.unregister(self.close)
        if self._closed:
            return
        self.wait()
        with self._lock:
            self._obey_collector()
            self._closed = True
            self._release()
            deadline = time.monotonic() + _LAST_REPORT_SECONDS
            while self._link.channel and self._link.has_reports and time.monotonic() < deadline:
                self._link.flush(everything=True)
                self._released.wait(0.005)
            if unsent := self._link.unsent_tokens:
                warn(f"the guard let {unsent:,} tokens through unchecked, and no collector was there to record which")
            self._link.close()

    def _forget_parent(self) -> None:
        """In a forked child, which has no thread, and must neither repeat its parent's output nor use its socket."""
        self._lock = threading.RLock()
        self._released = threading.Condition(self._lock)
        self._held = []
        self._held_tokens = 0
        self._is_releasing = False
        self._passed = Passed(0, 0)
        self._closed = True
        self._link.close()

    def _held_tokens_of(self, request: GuardedRequest) -> int:
        if self._held_by_request is None:
            self._held_by_request = Counter()
            for output in self._held:
                self._held_by_request.update(dict(zip(output.requests, output.token_counts, strict=False)))
        return self._held_by_request[request]

    def _run(self) -> None:
        while not self._closed:
            try:
                self._await_collector()
                with self._lock:
                    self._obey_collector()
                    self._release()
                    self._link.flush()
            except Exception as error:  # it must live on, or held output would never leave
                self._warn_of_fault(error)
                time.sleep(RECONNECT_SECONDS)

    def _await_collector(self) -> None:
        poller = select.poll()
        channel = self._link.channel
        if channel and (descriptor := channel.fileno()) >= 0:
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
        poller.poll(1000 * RECONNECT_SECONDS)

    def _obey_collector(self) -> None:
        if self._closed:
            return
        try:
            if self._link.channel is None:
                self._link.connect()
                self._passed = Passed(0, 0)
                self._is_stalled &= self._link.channel is None
            self._inbox += self._link.receive()
            while self._inbox:  # a callback may come here again, and must not overtake these
                self._obey(self._inbox.popleft())
        except Exception as error:  # an order may be lost, so nothing counts as checked any more
            self._has_failed = True
            self._warn_of_fault(error)

    def _obey(self, message: Message) -> None:
        if isinstance(message, Passed):
            self._passed = message
            self._passed_at = time.monotonic()
            self._is_stalled = False
        elif isinstance(message, Stored):  # it answers, so the fence may only have been behind a very long step
            self._is_stalled &= not message.has_all_ranks
        elif isinstance(message, Eviction):
            self.orders.append(message)
        elif isinstance(message, Doubt) and (request := self._requests.find(message.request_id, message.fence)):
            self._has_doubts = True
            for each in (request, *self._requests.rivals(request)):
                each.doubt = min(each.doubt or message, message, key=lambda doubt: doubt.first_fence)
        elif isinstance(message, StopOrder) and (request := self._requests.find(message.request_id, message.fence)):
            rivals = self._requests.rivals(request)
            # If the id is in use twice, the answer must not depend on which of the two made the read.
            is_doubtful = any(rival.released_fence > request.arrived_after for rival in rivals)
            self.stop(request, message.reason, message.position, 0 if is_doubtful else message.serial)
            for rival in rivals:
                self.stop(rival, message.reason, message.position)

    def _release(self) -> None:
        if self._is_releasing:  # a callback has called `hold`, and the loop below goes on when it returns
            return
        self._is_releasing = True
        try:
            if self._held and self._held[0].fence > self._passed.fence and self._is_overdue(self._held[0]):
                self._obey_collector()  # its answer may lie unread, if this process was the one that was held up
            while self._held and (problem := self._judge(self._held[0])) is not None:
                self._release_first(problem)
        finally:
            self._is_releasing = False

    def _judge(self, output: Output) -> str | None:
        """Why it leaves unchecked; empty if it has been checked. None while it should go on waiting."""
        if output.fence > self._passed.fence:
            return self._why_give_up(output) or None
        return guard.GAP if lasting_doubts or self._has_failed else ""

    def _release_first(self, problem: str) -> None:
        output = self._held[0]
        try:
            problems = self._problems(output, problem)
            if self.is_strict:
                self._stop_unverified(problems)
        finally:
            # A callback may have put another output before it.
            del self._held[next(index for index, held in enumerate(self._held) if held is output)]
            self._held_tokens -= output.size
            self._held_by_request = None
            self._released.notify_all()
        self._send(output, problems)

    def _problems(self, output: Output, problem: str) -> dict[GuardedRequest, str]:
        """A wrong read in a gap affects all later tokens of its request, although their own steps are recorded."""
        if problem:
            return dict.fromkeys(output.requests, problem)
        gap_fence = self._passed.gap_fence
        problems = {}
        for request in output.requests if gap_fence or self._has_doubts else ():
            if request.arrived_after < gap_fence:
                problems[request] = guard.GAP
            elif request.doubt and output.fence >= request.doubt.first_fence:
                problems[request] = request.doubt.reason
        return problems

    def _is_overdue(self, output: Output) -> bool:
        is_hopeless = self._is_stalled or (self._link.channel is None and not self.is_strict)
        return is_hopeless or time.monotonic() > output.deadline or self._held_tokens > MAX_HELD_TOKENS

    def _why_give_up(self, output: Output) -> str:
        """Empty while the output should go on waiting."""
        if not (self._closed or self._is_overdue(output)):
            return ""
        if time.monotonic() > output.deadline and any(output.token_counts):  # only then is there a report to answer
            # Waiting again for each later output would delay every token, and check none.
            self._is_stalled = self._passed_at < output.deadline - self._wait_seconds
        return guard.COLLECTOR_LATE if self._link.channel else guard.COLLECTOR_GONE

    def _stop_unverified(self, problems: dict[GuardedRequest, str]) -> None:
        for request, problem in problems.items():
            if not request.stop_reason:
                self._warn(f"the guard aborts requests that it cannot verify ({problem})")
                self.stop(request, problem)

    def _send(self, output: Output, problems: dict[GuardedRequest, str]) -> None:
        for request, count in zip(output.requests, output.token_counts, strict=True) if problems else ():
            if count and request in problems and not request.stop_reason:
                self._warn(f"the guard lets output through unchecked ({problems[request]})")
                self._link.report_unchecked(request, count, problems[request])
        stopped = set()
        fence = output.fence
        for request, count in zip(output.requests, output.token_counts, strict=True):
            if request.stop_reason:
                stopped.add(request)
                continue
            request.released_tokens += count
            request.released_fence = fence
        for request in output.finished:
            request.is_done = True
        self._call(output.send, stopped)

    def _call(self, callback: Callable[[Any], None], argument: object) -> None:
        try:
            callback(argument)
        except Exception as error:
            self._warn(f"the guard could not pass output on ({describe_error(error)})")

    def _warn_of_fault(self, error: Exception) -> None:
        self._warn(f"the guard met an error ({describe_error(error)}); please report this")

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._warn_at.get(message, 0.0):
            self._warn_at[message] = time.monotonic() + _WARN_SECONDS
            warn(message)


_guards: "weakref.WeakSet[OutputGuard]" = weakref.WeakSet()


def _after_fork() -> None:
    for each in list(_guards):
        each._forget_parent()


os.register_at_fork(after_in_child=_after_fork)
