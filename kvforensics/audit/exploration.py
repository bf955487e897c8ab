"""Choosing and sending traffic: each scenario once, then mostly what has not occurred, until a finding or a limit."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from kvforensics.audit import scenarios, slot_reuse
from kvforensics.audit.cache_keys import judging
from kvforensics.audit.driver import ServerStopped
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import Traffic, all_requests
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
_SCREENED_PER_TURN = 24
_LIFE_CYCLES = "life cycles"


class ScenarioChooser:
    """An endless iterator over a scenario's name and its traffic. The screening of fields takes turns with the rest."""

    def __init__(self, chosen: list[Scenario], generator: TrafficGenerator, screen: Iterable[Traffic] = ()) -> None:
        self._generator = generator
        self._scenarios = chosen
        self._limits = generator.limits
        self._random = random.Random(generator.random.random())
        self._screen = iter(screen)
        self._is_screening = False
        self._only_cache_keys = False
        self._dropped: set[str] = set()
        self.cycles = slot_reuse.possible_life_cycles(self._limits.has_transfers)
        self.seen: set[Scenario | LifeCycle] = set()
        self.tries: Counter[Scenario | LifeCycle] = Counter()

    def update(self, observed: Observations) -> None:
        self.seen |= {scenario for scenario in self._scenarios if scenario.is_reached(observed, self._limits)}
        self.seen |= set(observed.cycles).intersection(self.cycles)

    def drop(self, name: str) -> None:
        """It stopped the server. The screening goes on with the next field."""
        self._dropped.add(name)

    def finish_cache_keys(self) -> None:
        """A wrong cache key does not damage the engine, so the table can still be filled. Then the iterator ends."""
        self._only_cache_keys = True

    def _weight(self, target: Scenario | LifeCycle) -> float:
        """What stays unseen may be impossible on this engine, so its weight falls with each try."""
        name = target.name if isinstance(target, Scenario) else _LIFE_CYCLES
        if name in self._dropped or (isinstance(target, Scenario) and not target.weight):
            return 0.0
        base = target.weight if isinstance(target, Scenario) else 0.0
        return base if target in self.seen else base + _UNSEEN_WEIGHT / (1 + self.tries[target]) ** 2

    def _is_allowed(self, cycle: LifeCycle) -> bool:
        """A life cycle must not bring back the traffic of a scenario that the user skipped."""
        needed = {"recycling"}
        if cycle.ending == slot_reuse.ABORTED:
            needed |= {"abort-decode", "abort-prefill"}
        if cycle.ending == slot_reuse.PREEMPTED:
            needed |= {"full-pool", "preemption"}
        if cycle.sharing != slot_reuse.PRIVATE:
            needed.add("shared-prefix")
        return needed <= {scenario.name for scenario in self._scenarios}

    def _targets(self) -> Iterator[Scenario | LifeCycle]:
        for scenario in self._scenarios:
            if scenario.tests_cache_key or not self._only_cache_keys:
                yield scenario
        targets: list[Scenario | LifeCycle] = [*self._scenarios, *filter(self._is_allowed, self.cycles)]
        while not self._only_cache_keys and any(weights := list(map(self._weight, targets))):
            yield self._random.choices(targets, weights)[0]

    def _screening(self, count: int | None) -> Iterator[tuple[str, Traffic]]:
        parts = itertools.islice(self._screen, count)
        while self._is_screening and not self._only_cache_keys and (traffic := next(parts, None)) is not None:
            yield scenarios.REQUEST_FIELDS, traffic

    def __iter__(self) -> Iterator[tuple[str, Traffic]]:
        for target in self._targets():
            self.tries[target] += 1
            if isinstance(target, LifeCycle):
                yield _LIFE_CYCLES, self._generator.life_cycle(target)
            elif target.name == scenarios.REQUEST_FIELDS:
                self._is_screening = True
            else:
                yield target.name, target.generate(self._generator)
            yield from self._screening(_SCREENED_PER_TURN)
        yield from self._screening(None)

    def progress(self) -> str:
        reached = len(self.seen.intersection(self._scenarios))
        cycles = len(self.seen) - reached
        return f"{reached} of {len(self._scenarios)} scenarios, {cycles} of {len(self.cycles)} slot life cycles"


class _OutOfBudget(Exception):
    pass


class Explorer:
    def __init__(self, session: AuditSession, chooser: ScenarioChooser) -> None:
        self._session = session
        self._chooser = chooser
        self._began = self._clock()
        self._next_check = _MIN_SECONDS_BETWEEN_CHECKS
        self._next_progress = _PROGRESS_SECONDS
        self._sent = len(session.driver.replies)
        self._previous = ""

    def _clock(self) -> float:
        """It stands still during a restart."""
        return time.monotonic() - self._session.restart_seconds

    @property
    def seconds(self) -> float:
        return self._clock() - self._began

    def run(self) -> None:
        for name, traffic in self._chooser:
            try:
                self._send(name, traffic)
            except _OutOfBudget:
                return
            except ServerStopped as error:
                self._chooser.drop(name)
                if self._has_findings() or not self._session.recover(f"{error} {self._occasion(name, traffic)}"):
                    return
            if self._next_check <= self.seconds < self._session.options.seconds and self._has_findings():
                return
            self._previous = name

    def _occasion(self, name: str, traffic: Traffic) -> str:
        if name == scenarios.REQUEST_FIELDS:
            request = all_requests(traffic)[-1]
            return f"at the field {request.tested_field} of {request.endpoint}"
        return f"in the scenario {name}" + (f", which followed {self._previous}" if self._previous else "")

    def _send(self, name: str, traffic: Traffic) -> None:
        options = self._session.options
        for index, requests in enumerate(traffic):
            self._sent += len(requests)
            if self.seconds >= options.seconds or self._sent > options.max_requests:
                raise _OutOfBudget
            if index == 0:
                self._session.tries[name] += 1
            self._session.driver.send(requests, options.seconds - self.seconds)
            if self.seconds >= self._next_progress:
                sent = counted(self._sent, "request")
                warn(f"{self.seconds:.0f} of {options.seconds:g} s, {sent}, {self._chooser.progress()}")
                self._next_progress = self.seconds + _PROGRESS_SECONDS

    def _has_findings(self) -> bool:
        """Whether there is one that ends the traffic at once."""
        began = self.seconds
        observed = self._session.observe()
        findings = judging.with_findings_by_bytes(observed).summary.findings
        if findings and self._session.first_finding_seconds is None:
            self._session.first_finding_seconds = self.seconds
        if findings and not self._session.options.keep_going:
            self._chooser.finish_cache_keys()
        self._chooser.update(observed)
        checking = self.seconds - began
        self._next_check = self.seconds + max(_MIN_SECONDS_BETWEEN_CHECKS, _TRAFFIC_TO_CHECK_RATIO * checking)
        return not all(judging.is_by_cache_key(finding, observed.sent) for finding in findings)
