"""Choosing and sending traffic: each scenario once, then mostly what has not occurred, until a finding or a limit."""

import random
import time
from collections import Counter
from collections.abc import Iterator

from kvforensics.audit import slot_reuse
from kvforensics.audit.driver import ServerStopped
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import IdGenerator, Traffic
from kvforensics.audit.scenarios import Scenario
from kvforensics.audit.session import AuditSession
from kvforensics.audit.slot_reuse import LifeCycle
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.errors import warn
from kvforensics.text import counted

_MIN_SECONDS_BETWEEN_CHECKS = 4.0
_TRAFFIC_TO_CHECK_RATIO = 4  # a check reads the whole capture, so checks get rarer as it grows
_PROGRESS_SECONDS = 10.0
_UNSEEN_WEIGHT = 12


class ScenarioChooser:
    """An endless iterator over a scenario's name and its traffic."""

    def __init__(self, scenarios: list[Scenario], limits: EngineLimits, ids: IdGenerator, seed: int) -> None:
        self._generator = TrafficGenerator(limits, ids, seed)
        self._scenarios = scenarios
        self._limits = limits
        self._random = random.Random(seed)
        self.cycles = slot_reuse.possible_life_cycles(limits.has_transfers)
        self.seen: set[Scenario | LifeCycle] = set()
        self.tries: Counter[Scenario | LifeCycle] = Counter()

    def update(self, observed: Observations) -> None:
        self.seen |= {scenario for scenario in self._scenarios if scenario.is_reached(observed, self._limits)}
        self.seen |= set(observed.cycles).intersection(self.cycles)

    def _weight(self, target: Scenario | LifeCycle) -> float:
        """What stays unseen may be impossible on this engine, so its weight falls with each try."""
        base = 1.0 if isinstance(target, Scenario) else 0.0
        return base if target in self.seen else base + _UNSEEN_WEIGHT / (1 + self.tries[target]) ** 2

    def _is_allowed(self, cycle: LifeCycle) -> bool:
        """A life cycle must not bring back the traffic of a scenario that the user skipped."""
        needed = {"recycling"}
        if cycle.ending == slot_reuse.ABORTED:
            needed |= {"abort-decode", "abort-prefill"}
        if cycle.ending == slot_reuse.PREEMPTED:
            needed.add("full-pool")
        if cycle.sharing != slot_reuse.PRIVATE:
            needed.add("shared-prefix")
        return needed <= {scenario.name for scenario in self._scenarios}

    def __iter__(self) -> Iterator[tuple[str, Traffic]]:
        targets: list[Scenario | LifeCycle] = [*self._scenarios, *filter(self._is_allowed, self.cycles)]
        first_pass = iter(self._scenarios)
        while True:
            target = next(first_pass, None) or self._random.choices(targets, list(map(self._weight, targets)))[0]
            self.tries[target] += 1
            if isinstance(target, Scenario):
                yield target.name, target.generate(self._generator)
            else:
                yield "life cycles", self._generator.life_cycle(target)

    def progress(self) -> str:
        scenarios = len(self.seen.intersection(self._scenarios))
        cycles = len(self.seen) - scenarios
        return f"{scenarios} of {len(self._scenarios)} scenarios, {cycles} of {len(self.cycles)} slot life cycles"


def explore(session: AuditSession, chooser: ScenarioChooser) -> None:
    driver = session.driver
    options = session.options
    began = time.monotonic()
    deadline = began + options.seconds
    next_check = began + _MIN_SECONDS_BETWEEN_CHECKS
    next_progress = began + _PROGRESS_SECONDS
    sent = len(driver.replies)
    after_previous = ""
    for name, traffic in chooser:
        for index, requests in enumerate(traffic):
            seconds_left = deadline - time.monotonic()
            sent += len(requests)
            if seconds_left <= 0 or sent > options.max_requests:
                return
            if index == 0:
                session.tries[name] += 1
            try:
                driver.send(requests, seconds_left)
            except ServerStopped as error:
                session.stopped = f"{error} in the scenario {name}{after_previous}"
                return
            now = time.monotonic()
            if now >= next_progress:
                warn(f"{now - began:.0f} of {options.seconds:g} s, {counted(sent, 'request')}, {chooser.progress()}")
                next_progress = now + _PROGRESS_SECONDS
        after_previous = f", which followed {name}"
        now = time.monotonic()
        if next_check <= now < deadline:
            analysis = session.captures.snapshot()
            if analysis.summary.findings:
                return
            chooser.update(Observations(analysis, driver.replies))
            checking = time.monotonic() - now
            next_check = time.monotonic() + max(_MIN_SECONDS_BETWEEN_CHECKS, _TRAFFIC_TO_CHECK_RATIO * checking)
