"""The traffic to one running deployment: from starting or finding it, to the capture that it leaves."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvforensics.analysis.core import Analysis
from kvforensics.audit import flags, http_client
from kvforensics.audit.api import endpoints
from kvforensics.audit.captures import AuditCaptures
from kvforensics.audit.deployment import connect, wait_until_up
from kvforensics.audit.driver import ServerStopped, TrafficDriver
from kvforensics.audit.engine_process import EngineProcess
from kvforensics.audit.limits import EngineLimits, find_limits
from kvforensics.audit.observations import Observations, audit_ids
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.prompts import WORDS, PromptBuilder, as_text
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import (
    SERVED,
    TENANTS,
    AuditReply,
    AuditRequest,
    IdGenerator,
    Traffic,
    served_ids,
)
from kvforensics.errors import BadInput, warn
from kvforensics.text import printable

RECORDING_WAIT_SECONDS = 10.0
_ROUND_WAIT_SECONDS = 2.0
_SHORT_CALIBRATION_WORDS = 8
_CALIBRATION_WORDS = 32
_MIN_CALIBRATION_TIMEOUT = 60.0


class NotRecorded(Exception):
    """The engine serves our requests, but its capture does not show them."""


class AuditSession:
    def __init__(self, options: AuditOptions, engine: EngineProcess | None, capture: Path) -> None:
        """Without an `engine`, the deployment is running already."""
        self.options = options
        self.ids = IdGenerator(options.seed)
        self.tries: Counter[str] = Counter()  # by scenario
        self.traffic_seconds = 0.0
        self.restart_seconds = 0.0
        self.first_finding_seconds: float | None = None  # into the traffic
        self.stops: list[str] = []  # why a server stopped, each time
        self.is_down = False
        self.interrupted = False
        self._engine = engine
        began = time.monotonic()
        if engine:
            self.captures = AuditCaptures([capture], already_recording=False)
            wait_until_up(options.addresses, options.start_seconds, engine.require_running)
        else:
            self.captures = AuditCaptures(options.captures, already_recording=True)
            wait_until_up(options.addresses, 0.0, lambda: None)
        self.start_seconds = time.monotonic() - began
        deployment = connect(options.addresses, options.model)
        deployment.scratch = engine.scratch if engine else None
        self._commands = list(map(flags.without_secrets, engine.command_lines() if engine else options.flags))
        poll = engine.supervise_collector if engine else lambda: None
        self.driver = TrafficDriver(deployment, PromptBuilder(options.seed), poll)

    @property
    def flags(self) -> set[str]:
        return {word for command in self._commands for word in command}

    def recover(self, why: str) -> bool:
        """Note that a server stopped, and restart it if it is ours. Returns whether the traffic can go on."""
        self.stops.append(why)
        self.is_down = True
        if not self._engine or len(self.stops) > self.options.restarts:
            return False
        warn(f"{why}; restarting it. See {self.options.output / 'engine.log'}")
        began = time.monotonic()
        try:
            self._engine.restart()
            wait_until_up(self.options.addresses, self.options.start_seconds, self._engine.require_running)
        except BadInput as error:
            warn(f"the engine did not start again: {error}")
            return False
        finally:
            self.restart_seconds += time.monotonic() - began
        self.driver.forget_failures()
        self.is_down = False
        return True

    @contextlib.contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Ctrl-C ends this part of the audit, and what was found is still reported."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            warn("reporting what was found so far; interrupt again to stop at once")

    def observe(self, wait: bool = False) -> Observations:
        """With `wait`, once the last round is in the capture."""
        last = served_ids(self.driver.rounds[-1])
        analysis = self.captures.wait_until_recorded(last, _ROUND_WAIT_SECONDS) if wait else self.captures.snapshot()
        return Observations(analysis, self.driver.replies)

    def choose_dialect(self, fallback_engine: str | None = None) -> None:
        """An engine that starts only at its first request is not in the capture before it."""
        releases = self.captures.snapshot().releases
        self.driver.deployment.set_engine(releases[0].engine if releases else fallback_engine)

    def _send_ordinary(self, prompt: str) -> AuditReply:
        request = AuditRequest(self.ids.request_id(TENANTS[0]), 2, prompt=prompt)
        try:
            [reply] = self.driver.send([request], min_timeout=max(self.options.start_seconds, _MIN_CALIBRATION_TIMEOUT))
        except ServerStopped as error:
            raise BadInput(f"{error} at an ordinary request; see its log") from None
        http_client.require_authorized(self.options.addresses.answering[0], reply.status)
        return reply

    def _first_reply(self, prompt: str) -> AuditReply:
        """Sets the default endpoint. If none serves the prompt, the deployment cannot be audited."""
        deployment = self.driver.deployment
        replies = []
        for endpoint in list(filter(deployment.may_serve, endpoints.PRIMARY)) or [endpoints.COMPLETIONS]:
            deployment.default_endpoint = endpoint
            replies.append(self._send_ordinary(prompt))
            if replies[-1].outcome == SERVED:
                return replies[-1]
        reply = replies[0]
        how = f"HTTP {reply.status} {printable(reply.text)}".strip() if reply.status else reply.outcome
        paths = ", ".join(endpoint.path for endpoint in endpoints.PRIMARY)
        address = self.options.addresses.answering[0]
        raise BadInput(f"{address} did not serve an ordinary request to any of {paths} ({how}); see its log")

    def calibrate(self) -> EngineLimits:
        """Make sure that our requests are recorded, and learn whether each of our words is one token."""
        self.choose_dialect()
        words = random.Random(self.options.seed).sample(range(len(WORDS)), len(WORDS))
        prompts = [words[:_SHORT_CALIBRATION_WORDS]]
        prompts += [words[start : start + _CALIBRATION_WORDS] for start in range(0, len(words), _CALIBRATION_WORDS)]
        replies = [
            self._first_reply(as_text(prompts[0])),
            *(self._send_ordinary(as_text(each)) for each in prompts[1:]),
        ]
        word_counts = {reply.request.id: len(prompt) for reply, prompt in zip(replies, prompts, strict=True)}
        analysis = self.captures.wait_until_recorded(word_counts, RECORDING_WAIT_SECONDS)
        sent_ids = audit_ids(analysis)
        token_counts = {sent_ids.get(request.number): request.prompt_length for request in analysis.requests}
        if not word_counts.keys() <= token_counts.keys():
            raise NotRecorded
        self.choose_dialect()
        added = {token_counts[request_id] - count for request_id, count in word_counts.items()}
        if len(added) > 1 and self.driver.deployment.dialect.takes_token_ids:
            self.driver.prompts = replace(self.driver.prompts, prefers_ids=True)
        else:
            self.driver.prompts = replace(self.driver.prompts, added_tokens=max(0, min(added)))
        limits = find_limits(analysis, self.driver.deployment, self.flags)
        return limits._replace(added_tokens=self.driver.prompts.added_tokens)

    def replay(self, traffic: Traffic) -> None:
        began = time.monotonic()
        try:
            for requests in traffic:
                self.driver.send(requests, min_timeout=self.options.seconds / len(traffic))
        except ServerStopped as error:
            self.stops.append(str(error))
            self.is_down = True
        self.traffic_seconds = time.monotonic() - began

    def wait_until_recorded(self) -> None:
        seconds = 0 if self.is_down or self.interrupted else RECORDING_WAIT_SECONDS
        replies = [reply for reply in self.driver.replies if not reply.request.is_exploratory]
        self.captures.wait_until_recorded(served_ids(replies), seconds)

    def setup(self, analysis: Analysis) -> EngineSetup:
        [model] = flags.without_secrets([self.driver.deployment.model])
        addresses = self.options.addresses
        return EngineSetup(analysis.releases, self._commands, model, len(addresses.prefill), len(addresses.answering))


@contextlib.contextmanager
def open_session(options: AuditOptions, folder: Path) -> Iterator[AuditSession]:
    """If there is a command, it is run with its capture in `folder`, and is stopped on leaving."""
    engine = None
    if options.command:
        for address in options.addresses.all:
            if address.is_listening():
                raise BadInput(
                    f"something already listens at {address}, and would get our traffic; stop it, or change the port"
                )
        warn(f"starting {Path(options.command[0]).name}; its output goes to {options.output / 'engine.log'}")
        engine = EngineProcess(options.command, folder / "capture", options.output / "engine.log")
    try:
        session = AuditSession(options, engine, folder / "capture")
        yield session
        session.wait_until_recorded()
    finally:
        if engine:
            engine.stop()
