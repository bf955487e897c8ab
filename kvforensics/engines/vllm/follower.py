"""A worker follows its scheduler: it is recorded while a journal comes and a collector listens."""

from collections.abc import Callable
from typing import Any

from kvforensics.engines.vllm.journal import ATTRIBUTE, Entry
from kvforensics.engines.vllm.recording import rank_of
from kvforensics.engines.vllm.runners import Runner
from kvforensics.engines.vllm.session import Session
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.source import EventSource

_NO_JOURNAL = "a vLLM worker's scheduler is not recorded: it runs outside `capture`, or has said why not"
_PAUSED = "a vLLM worker went unrecorded while its scheduler was"


class Follower:
    """Recording starts with the scheduler's first step. Earlier ones are the worker's own warm-up."""

    def __init__(self, runner: Runner, info: dict[str, Any], watch: Callable[[Session | None], None]) -> None:
        """`watch` points the hooks at a session, or at none."""
        self._runner, self._info, self._watch = runner, info, watch
        self._line = CollectorClient(info, self._begin, self._end)
        self._session: Session | None = None
        self._server = ""
        self._steps = 0
        # On another host than the scheduler, our collector may come back without a new journal beginning.
        self._arrivals: dict[int, Entry] = {}
        self._closed = False

    def _begin(self, source: EventSource) -> None:
        self._session = Session(self._runner, source, rank_of(self._runner.config, self._server), self)
        late = [(*entry[:-1], entry[-1] | {"after_gap": True}) for entry in self._arrivals.values()]
        self._session.recording.replay(late)
        self._watch(self._session)

    def _end(self) -> None:
        """Let go of our views of the cache."""
        if self._session:
            self._session.resume()
        self._session = None
        self._watch(None)

    def close(self) -> None:
        self._closed = True
        self._line.close()

    def expect_journal(self, output: Any) -> None:
        if not hasattr(output, ATTRIBUTE) and not self._closed:
            report_unrecorded("vllm", _NO_JOURNAL)
            self.close()

    def step(self, output: Any) -> None:
        """Before the runner's pass, and the hooks around it."""
        if not hasattr(output, ATTRIBUTE) or self._closed:
            return
        self._steps += 1
        if (entries := getattr(output, ATTRIBUTE)) is None:
            self._line.disconnect(_PAUSED)
            self._line.served = True
        else:
            self._follow(entries)
        if self._session:
            self._session.recording.probe.turn = self._steps

    def deliver(self, entries: list[Entry]) -> None:
        """From a scheduler in this process, between steps."""
        if not self._closed:
            self._follow(entries)
        if self._session:
            recording = self._session.resume()
            recording.replay(entries)
            recording.rest()

    def _follow(self, entries: list[Entry]) -> None:
        if self._session:
            self._session.resume()
        if starts := bool(entries) and entries[0][0] == "start":
            self._line.disconnect(_PAUSED)
            # Only the scheduler knows which ranks belong together.
            self._server, self._arrivals = entries[0][1], {}
            self._line.info = self._info | rank_of(self._runner.config, self._server).info()
        self._line.turn(at_once=starts)
        for entry in entries:
            if entry[0] == "arrive":
                self._arrivals[entry[1]], self._line.served = entry, True
            elif entry[0] == "end":
                self._arrivals.pop(entry[1], None)
