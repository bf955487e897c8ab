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
from kvforensics.audit.captures import AuditCaptures
from kvforensics.audit.deployment import connect
from kvforensics.audit.driver import ServerStopped, TrafficDriver
from kvforensics.audit.engine_process import EngineProcess
from kvforensics.audit.limits import EngineLimits, find_limits
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.prompts import WORDS, PromptBuilder, as_text
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import SERVED, TENANTS, AuditRequest, IdGenerator, Traffic, audit_id_in, served_ids
from kvforensics.errors import BadInput, warn
from kvforensics.text import printable

_RECORDING_WAIT_SECONDS = 10.0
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
        self.stopped = ""  # why a server could not be driven to the end
        if engine:
            self.captures = AuditCaptures([capture], already_recording=False)
            deployment = connect(options.addresses, options.model, options.start_seconds, engine.require_running)
        else:
            self.captures = AuditCaptures(options.captures, already_recording=True)
            deployment = connect(options.addresses, options.model, 0.0, lambda: None)
        self._commands = list(map(flags.without_secrets, engine.command_lines() if engine else options.flags))
        poll = engine.supervise_collector if engine else lambda: None
        self.driver = TrafficDriver(deployment, PromptBuilder(options.seed), poll)

    def choose_dialect(self, fallback_engine: str | None = None) -> None:
        """An engine that starts only at its first request is not in the capture before it."""
        releases = self.captures.snapshot().releases
        self.driver.deployment.set_engine(releases[0].engine if releases else fallback_engine)

    def _send_ordinary(self, prompt: str) -> str:
        """Returns its id. If it is not served, the deployment cannot be audited."""
        address = self.options.addresses.answering[0]
        request = AuditRequest(self.ids.request_id(TENANTS[0]), 2, prompt=prompt)
        try:
            [reply] = self.driver.send([request], min_timeout=max(self.options.start_seconds, _MIN_CALIBRATION_TIMEOUT))
        except ServerStopped as error:
            raise BadInput(f"{error} at an ordinary request; see its log") from None
        http_client.require_authorized(address, reply.status)
        if reply.outcome != SERVED:
            how = f"HTTP {reply.status} {printable(reply.text)}".strip() if reply.status else reply.outcome
            raise BadInput(f"{address} did not serve an ordinary request to /v1/completions ({how}); see its log")
        return request.id

    def calibrate(self) -> EngineLimits:
        """Make sure that our requests are recorded, and learn whether each of our words is one token."""
        self.choose_dialect()
        words = random.Random(self.options.seed).sample(range(len(WORDS)), len(WORDS))
        prompts = [words[:_SHORT_CALIBRATION_WORDS]]
        prompts += [words[start : start + _CALIBRATION_WORDS] for start in range(0, len(words), _CALIBRATION_WORDS)]
        word_counts = {self._send_ordinary(as_text(prompt)): len(prompt) for prompt in prompts}
        analysis = self.captures.wait_until_recorded(word_counts, _RECORDING_WAIT_SECONDS)
        token_counts = {audit_id_in(request.request): request.prompt_length for request in analysis.requests}
        if not word_counts.keys() <= token_counts.keys():
            raise NotRecorded
        self.choose_dialect()
        added = {token_counts[request_id] - count for request_id, count in word_counts.items()}
        if len(added) > 1 and self.driver.deployment.dialect.takes_token_ids:
            self.driver.prompts = replace(self.driver.prompts, as_ids=True)
        else:
            self.driver.prompts = replace(self.driver.prompts, added_tokens=max(0, min(added)))
        return find_limits(analysis, self.driver.deployment)

    def replay(self, traffic: Traffic) -> None:
        began = time.monotonic()
        try:
            for requests in traffic:
                self.driver.send(requests, min_timeout=self.options.seconds / len(traffic))
        except ServerStopped as error:
            self.stopped = str(error)
        self.traffic_seconds = time.monotonic() - began

    def wait_until_recorded(self) -> None:
        seconds = 0 if self.stopped else _RECORDING_WAIT_SECONDS
        self.captures.wait_until_recorded(served_ids(self.driver.replies), seconds)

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
