"""One run of a collector, from taking its folders to closing the capture."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvforensics.check.results import RawFinding
from kvforensics.collector import directories
from kvforensics.collector.config import CollectorConfig
from kvforensics.collector.control import ControlServer, Message
from kvforensics.collector.gpu import sampler
from kvforensics.collector.live import Live, Status
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.probes.server import ProbeServer
from kvforensics.collector.probes.tensor_fetcher import TensorFetcher
from kvforensics.collector.recording_switch import RecordingSwitch
from kvforensics.collector.sources.credential_names import CredentialNames
from kvforensics.collector.sources.digests import Digests
from kvforensics.errors import BadInput, cause_of, warn
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

# Frames that are read together cost a fraction, as the processor's caches are then warm.
_POLL_SECONDS = 0.1
_PROMPT_POLL_SECONDS = 0.01  # for when someone waits on us
_STALL_SECONDS = 5.0
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 10.0


class CollectorLoop(PipelineObserver):
    def __init__(self, plan: CollectorConfig, locks: contextlib.ExitStack) -> None:
        folder, digests = Path(plan.folder), Digests(key := plan.key())
        # Locked before it is judged: a collector that is running there would make it look like an old capture.
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.is_dir():
            locks.callback(os.close, directories.lock(folder, "choose another folder"))
        if plan.resume or not plan.restarted:
            capture_folder.create(folder, plan.resume)
        locks.callback(os.close, directories.hold_private(Path(plan.settings.socket).parent))
        self._plan, self.settings = plan, replace(plan.settings, seed=digests.seed)
        self._findings, self._continued, self._started = 0, False, False
        standby, former = plan.standby, _left_behind(plan.settings)
        if former and (plan.standby or plan.restarted):
            standby = not former.recording or former.for_snapshot
        (former or self.settings).publish()  # to learn now whether we can

        info = {**plan.info, "devices": sampler.describe()}
        self._pipeline = pipeline = EventPipeline(folder, self.settings, digests, info, plan.keep, self._warn)
        self._live = Live(replace(plan.live, capture=plan.folder), pipeline, key, digests.key_id)
        self._started = True
        pipeline.ingest.credential_names = CredentialNames(key)
        self._sampler = sampler.GpuSampler(pipeline, self._warn)
        evidence = TensorFetcher(pipeline) if self.settings.tensors == "findings" else None
        pipeline.observers += [self, self._live, self._sampler, *filter(None, [evidence])]
        self._recorder = ProbeServer(self.settings.socket, pipeline.ingest, pipeline.upkeep, self._live.holds, evidence)
        self._switch = RecordingSwitch(self.settings, self._recorder, standby)
        self._desk = ControlServer(folder, self.settings.beside_socket("control"), self._answer, self._switch.left)
        self.standby = standby
        if former:
            self._warn("restarted", "the last collector died, so the capture has a gap; this one begins a new run")

    def _warn(self, kind: str, sentence: str) -> None:
        if self._started:
            self._live.warn(kind, sentence)
        else:
            warn(sentence)

    def found(self, finding: RawFinding) -> None:
        self._findings += 1

    def _status(self) -> Status:
        service = self._recorder
        dropped = any(peer.ring.lost for peer in service.peers if peer.ring and peer.ingest)
        return Status(service.recording, len(service.engines), service.backlog, service.lag(), dropped=dropped)

    def _answer(self, caller: int, message: Message) -> Message:
        if message["command"] != "status":
            reply = self._switch.answer(caller, message)
            if message["command"] == "stop":  # so that all is on disk when the command returns
                self._pipeline.commit()
            return reply
        status, storage = self._status(), self._pipeline.storage()
        return {
            "state": "recording" if status.recording else "standby",
            "pid": os.getpid(),
            "engines": [peer.describe() for peer in self._recorder.engines],
            "findings": self._findings,
            "backlog_bytes": status.backlog_bytes,
            "lag_seconds": status.lag_seconds,
            "tensors": self.settings.tensors,
            "keep": self._plan.keep,
            **storage._asdict(),
        }

    def _note_stall(self, seconds: float) -> None:
        """`seconds` passed in the last turn without this process running. A frozen container gets no SIGCONT."""
        if self._continued or seconds > _STALL_SECONDS:
            self._continued = False
            lost = "what did not fit in an engine's ring meanwhile is a gap"
            self._warn("stalled", f"the collector was stopped or held up for {seconds:.1f} s; {lost}")

    def _is_awaited(self) -> bool:
        """By a command, by a peer, or by an engine whose raw KV would be overwritten or fill its ring."""
        live, raw = self._plan.live, self.settings.tensors in ("findings", "all")
        return self._desk.busy or (self._recorder.recording and bool(raw or live.peers or live.listen))

    def serve(self, ending: int, grace: float, why: str) -> None:
        """Until a byte comes on `ending` and the engines have gone, for `grace` seconds at most or until a second byte.

        If that pipe just closes, outlast the engines. `why` is said of one that is left running.
        """
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_continued", True))
        deadline, orphaned, idled = float("inf"), False, time.monotonic() - time.thread_time()
        while time.monotonic() < deadline:
            told, service = deadline < float("inf"), self._switch.service
            busy = service.turn()
            if (told or orphaned) and not service.peers:
                break
            self._desk.poll()
            self._sampler.poll()
            self._pipeline.upkeep()
            self._live.poll(self._status())
            pause = 0 if busy else _PROMPT_POLL_SECONDS if told or self._is_awaited() else _POLL_SECONDS
            if select.select([] if orphaned else [ending], [], [], pause)[0]:
                if os.read(ending, 1):
                    deadline = time.monotonic() + grace * (not told)
                else:
                    orphaned = True
            before, idled = idled, time.monotonic() - time.thread_time()
            self._note_stall(idled - before)
        self._desk.close()
        self._switch.service.stop(why)
        self._sampler.close()
        self._pipeline.close()
        self._live.close()
        for name in ("socket", "settings"):
            with contextlib.suppress(OSError):
                os.unlink(self.settings.beside_socket(name))


def _left_behind(address: Settings) -> Settings | None:
    """A collector that ends properly removes its settings."""
    try:
        return address.published()
    except (OSError, ValueError, TypeError):
        return None


def start_collector(
    plan: CollectorConfig, ending: int, waiting: Callable[[], None] = lambda: None
) -> CollectorLoop | None:
    """A flight recorder keeps trying, and says what is in its way. None if `ending` speaks first."""
    pause, told = _FIRST_RETRY, ""
    while True:
        try:
            with contextlib.ExitStack() as locks:
                run = CollectorLoop(plan, locks)
                locks.pop_all()
                return run
        except (BadInput, OSError) as error:
            if plan.keep is None:
                raise
            why = str(error) if isinstance(error, BadInput) else f"the collector cannot start ({cause_of(error)})"
        if why != told:
            warn(f"{why}. Nothing is recorded meanwhile; the collector keeps trying")
            told = why
        waiting()
        if select.select([ending], [], [], pause)[0]:
            return None
        pause = min(2 * pause, _LONGEST_RETRY)
