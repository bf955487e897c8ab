"""The traffic of an audit: every scenario once, then mostly what has not been seen, until a finding or a bound."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kvforensics.analysis.views.wording import counted
from kvforensics.audit import slot_reuse
from kvforensics.audit.captures import AuditCaptures
from kvforensics.audit.driver import Stopped, TrafficDriver
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import Play
from kvforensics.audit.scenarios import Scenario
from kvforensics.audit.slot_reuse import LifeCycle
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.errors import warn

_LOOK_EVERY, _TRAFFIC_TO_A_LOOK = 4.0, 4  # a look reads the whole capture, so looks grow rarer as it grows
_PROGRESS_EVERY = 10.0
_UNSEEN_WEIGHT = 12


class TrafficBudget(NamedTuple):
    seconds: float
    requests: int


class Course(NamedTuple):
    seconds: float
    tries: Counter[str]  # by scenario
    stopped: str | None  # why the engine could not be driven to the end


class ScenarioChooser:
    def __init__(self, plays: TrafficGenerator, scenarios: list[Scenario], limits: EngineLimits, seed: int) -> None:
        self._plays, self._scenarios, self._limits, self._chance = plays, scenarios, limits, random.Random(seed)
        self.cycles = slot_reuse.possible(limits.transfers)
        self.seen: set[Scenario | LifeCycle] = set()
        self.tries: Counter[Scenario | LifeCycle] = Counter()

    def learn(self, survey: Observations) -> None:
        self.seen |= {each for each in self._scenarios if each.is_reached(survey, self._limits)}
        self.seen |= set(survey.cycles).intersection(self.cycles)

    def _weight(self, aim: Scenario | LifeCycle) -> float:
        """What stays unseen may be out of this engine's reach, so it fades."""
        if aim in self.seen:
            return 1.0 * isinstance(aim, Scenario)
        return isinstance(aim, Scenario) + _UNSEEN_WEIGHT / (1 + self.tries[aim]) ** 2

    def _allowed(self, cycle: LifeCycle) -> bool:
        """A life cycle is no way around a scenario that the user left out."""
        names = {each.name for each in self._scenarios}
        needs = {slot_reuse.ABORTED: {"abort-decode", "abort-prefill"}, slot_reuse.PREEMPTED: {"full-pool"}}
        shares = {"shared-prefix"} if cycle.sharing != slot_reuse.PRIVATE else set()
        return {"recycling", *needs.get(cycle.ending, ()), *shares} <= names

    def __iter__(self) -> Iterator[tuple[str, Play]]:
        aims: list[Scenario | LifeCycle] = [*self._scenarios, *filter(self._allowed, self.cycles)]
        opening = iter(self._scenarios)
        while True:
            aim = next(opening, None) or self._chance.choices(aims, list(map(self._weight, aims)))[0]
            self.tries[aim] += 1
            yield (
                (aim.name, aim.play(self._plays))
                if isinstance(aim, Scenario)
                else ("life cycles", self._plays.towards(aim))
            )

    def progress(self) -> str:
        scenarios = len(self.seen.intersection(self._scenarios))
        cycles = len(self.seen) - scenarios
        return f"{scenarios} of {len(self._scenarios)} scenarios, {cycles} of {len(self.cycles)} slot life cycles"


def explore(driver: TrafficDriver, evidence: AuditCaptures, chooser: ScenarioChooser, bounds: TrafficBudget) -> Course:
    began = told = time.monotonic()
    deadline, next_look, sent = began + bounds.seconds, began + _LOOK_EVERY, len(driver.replies)
    tries, previous = Counter[str](), None

    def course(stopped: str | None = None) -> Course:
        return Course(time.monotonic() - began, tries, stopped)

    for name, play in chooser:
        for index, asks in enumerate(play):
            if (left := deadline - time.monotonic()) <= 0 or sent + len(asks) > bounds.requests:
                return course()
            tries[name] += not index
            sent += len(asks)
            try:
                driver.send(asks, left)
            except Stopped as error:
                return course(f"{error} in the scenario {name}" + (f", which followed {previous}" if previous else ""))
            if (now := time.monotonic()) >= told + _PROGRESS_EVERY:
                warn(f"{now - began:.0f} of {bounds.seconds:g} s, {counted(sent, 'request')}, {chooser.progress()}")
                told = now
        previous = name
        if deadline > (now := time.monotonic()) >= next_look:
            capture = evidence.look()
            if capture._summary["findings"]:
                return course()
            chooser.learn(Observations(capture, driver.replies))
            next_look = time.monotonic() + max(_LOOK_EVERY, _TRAFFIC_TO_A_LOOK * (time.monotonic() - now))
    raise AssertionError("a chooser never ends")
