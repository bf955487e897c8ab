"""One stretch of traffic to one running deployment: from starting or finding it, to the capture that it leaves."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.findings.summary import releases
from kvforensics.analysis.views.wording import printable
from kvforensics.audit import deployment, flags, http_client, limits, prompts
from kvforensics.audit.captures import AuditCaptures
from kvforensics.audit.driver import Stopped, TrafficDriver
from kvforensics.audit.engine_process import EngineProcess
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import SERVED, TENANTS, AuditReply, AuditRequest, IdGenerator, Play, id_in
from kvforensics.errors import BadInput, warn

_SETTLE_SECONDS = 10.0
_FEW_WORDS, _WORDS_AT_ONCE = 8, 32
_LEAST_FIRST_SECONDS = 60.0


class Unrecorded(Exception):
    """The engine serves, and its capture does not show it."""


class AuditSession:
    def __init__(self, options: AuditOptions, engine: EngineProcess | None, capture: Path) -> None:
        self._options, self.stopped = options, ""
        seconds = options.start_seconds if engine else 0.0
        self.evidence = AuditCaptures([capture] if engine else options.captures, in_use=not engine)
        reached = deployment.reach(
            options.addresses, options.model, seconds, engine.expect_running if engine else lambda: None
        )
        self._commands = list(map(flags.public, engine.command_lines() if engine else options.flags))
        self.driver = TrafficDriver(
            reached, prompts.PromptBuilder(options.seed), engine.tend if engine else lambda: None
        )

    def choose_dialect(self, otherwise: str | None = None) -> None:
        """An engine that starts at its first request is not in the capture before it."""
        engines = releases(self.evidence.look()._parts)
        self.driver.deployment.speak(engines[0]["engine"] if engines else otherwise)

    def _first(self, ask: AuditRequest) -> AuditReply:
        address = self._options.addresses.answering[0]
        try:
            [reply] = self.driver.send([ask], patience=max(self._options.start_seconds, _LEAST_FIRST_SECONDS))
        except Stopped as error:
            raise BadInput(f"{error} at an ordinary request; see its log") from None
        if reply.status in (401, 403):
            raise BadInput(
                f"{address} refused us with status {reply.status}; put its API key in {http_client.KEY_VARIABLE}"
            )
        if reply.outcome != SERVED:
            how = f"HTTP {reply.status} {printable(reply.text)}".strip() if reply.status else reply.outcome
            raise BadInput(f"{address} did not serve an ordinary request to /v1/completions ({how}); see its log")
        return reply

    def greet(self, names: IdGenerator) -> limits.EngineLimits:
        """Make sure that our requests are recorded, and learn how to give a prompt an exact length."""
        self.choose_dialect()
        numbers = random.Random(self._options.seed).sample(range(len(prompts.WORDS)), len(prompts.WORDS))
        words = [
            numbers[:_FEW_WORDS],
            *(numbers[n : n + _WORDS_AT_ONCE] for n in range(0, len(numbers), _WORDS_AT_ONCE)),
        ]
        replies = [self._first(AuditRequest(names.id(TENANTS[0]), 2, prompt=prompts.spaced(each))) for each in words]
        capture = self.evidence.settled((each.ask.id for each in replies), _SETTLE_SECONDS)
        lengths = {id_in(each["request"]): each["prompt_length"] for each in capture._requests}
        if any(each.ask.id not in lengths for each in replies):
            raise Unrecorded
        self.choose_dialect()
        added = {lengths[reply.ask.id] - len(each) for reply, each in zip(replies, words, strict=True)}
        if len(added) > 1 and self.driver.deployment.dialect.token_ids:
            self.driver.speller = replace(self.driver.speller, as_ids=True)
        else:
            self.driver.speller = replace(self.driver.speller, added=max(0, min(added)))
        return limits.learn(capture, self.driver.deployment)

    def replay(self, play: Play) -> None:
        try:
            for asks in play:
                self.driver.send(asks, patience=self._options.bounds.seconds / len(play))
        except Stopped as error:
            self.stopped = str(error)

    def settle(self) -> None:
        served = (each.ask.id for each in self.driver.replies if each.outcome == SERVED)
        self.evidence.settled(served, 0 if self.stopped else _SETTLE_SECONDS)

    def setting(self, capture: Capture) -> EngineSetup:
        [model] = flags.public([self.driver.deployment.model])
        addresses = self._options.addresses
        return EngineSetup(
            releases(capture._parts), self._commands, model, len(addresses.prefill), len(addresses.answering)
        )


@contextlib.contextmanager
def sit(options: AuditOptions, folder: Path) -> Iterator[AuditSession]:
    """A command is run with its capture and its log in `folder`, and does not outlast this."""
    engine = None
    if options.command:
        if taken := [each for each in options.addresses.all if each.is_listening()]:
            raise BadInput(
                f"something already listens at {taken[0]}, and would get our traffic; stop it, or change the port"
            )
        warn(f"starting {Path(options.command[0]).name}; its output goes to {options.output / 'engine.log'}")
        engine = EngineProcess(options.command, folder / "capture", options.output / "engine.log")
    try:
        sitting = AuditSession(options, engine, folder / "capture")
        yield sitting
        sitting.settle()
    finally:
        if engine:
            engine.stop()
