"""Wires a collector's parts together, and polls them until it is told to stop."""

import contextlib
import gc
import math
import os
import select
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from kvforensics.check.results import RawFinding
from kvforensics.collector import directories, keys, run_key
from kvforensics.collector.config import CollectorConfig
from kvforensics.collector.control import ControlServer, Message
from kvforensics.collector.gpu.sampler import GpuSampler, describe_gpus
from kvforensics.collector.guard.server import GuardServer
from kvforensics.collector.monitor import LiveMonitor
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.probes.server import ProbeServer
from kvforensics.collector.probes.tensor_fetcher import TensorFetcher
from kvforensics.collector.recording_switch import RecordingSwitch
from kvforensics.collector.regain.regainer import KvRegainer
from kvforensics.collector.sources.credential_names import CredentialNames
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.store_loads import StoreLoadMatcher
from kvforensics.errors import BadInput, cause_of, warn
from kvforensics.events import guard
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

# An engine makes no system call for a frame, so the rings are polled. This is the longest that a frame waits unseen.
_POLL_SECONDS = 0.1
_IDLE_PASS_SECONDS = 0.5  # between two passes of the loop while no frame comes
_URGENT_POLL_SECONDS = 0.01
_STALL_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10.0


class CollectorLoop(PipelineObserver):
    def __init__(self, config: CollectorConfig, locks: contextlib.ExitStack) -> None:
        folder = Path(config.folder)
        key = keys.load(Path(config.key_file)) if config.key_file else None
        _take_directories(config, locks)
        self._socket_folder = Path(config.settings.socket).parent
        digests = Digests(key or run_key.load(self._socket_folder, folder))
        self._config = config
        self.settings = replace(config.settings, seed=digests.seed)
        self._finding_count = 0
        self._got_sigcont = False
        self.standby = config.standby
        predecessor = _settings_of_dead_collector(config.settings)
        if predecessor and (config.standby or config.restarted):
            self.standby = not predecessor.recording or predecessor.for_snapshot
        (predecessor or self.settings).publish()  # fails early if the socket folder cannot be written

        # The pipeline may have to warn before the monitor exists.
        self._warn: Callable[[str, str], None] = lambda kind, message: warn(message)
        info = {**config.info, "devices": describe_gpus()}
        pipeline = EventPipeline(folder, self.settings, digests, info, config.keep, lambda *args: self._warn(*args))
        pipeline.ingest.credential_names = CredentialNames(key)
        self._pipeline = pipeline
        self._monitor = LiveMonitor(replace(config.live, capture=config.folder), pipeline, key, digests.key_id)
        self._warn = self._monitor.warn
        self._sampler = GpuSampler(pipeline, self._warn)
        self._guards = GuardServer(pipeline, self.settings.beside_socket(guard.SOCKET_NAME), self._warn)
        self._monitor.watch(self._guards)
        pipeline.observers += [self, self._monitor, self._guards, self._sampler, StoreLoadMatcher(pipeline)]
        fetcher = TensorFetcher(pipeline) if self.settings.tensors == "findings" else None
        if fetcher:
            pipeline.observers.append(fetcher)
        self._regainer = KvRegainer(pipeline, folder, self._warn)
        pipeline.observers.append(self._regainer)  # last, as it stores events that must follow the one checked
        self._server = ProbeServer(
            self.settings.socket, pipeline.ingest, pipeline.after_frame, self._monitor.should_defer, fetcher
        )
        self._switch = RecordingSwitch(self.settings, self._server, self.standby)
        self._guards.listen(self._server.recording)
        control_path = self.settings.beside_socket("control")
        self._control = ControlServer(folder, control_path, self._handle_command, self._switch.on_disconnect)
        if predecessor:
            self._warn("restarted", "the last collector died, so the capture has a gap; this one begins a new run")

    def on_finding(self, finding: RawFinding) -> None:
        self._finding_count += 1

    def _handle_command(self, client: int, message: Message) -> Message:
        if message["command"] != "status":
            reply = self._switch.handle_command(client, message)
            self._guards.listen(self._server.recording)
            if message["command"] == "stop":  # so that everything is on disk when the command returns
                self._pipeline.commit()
            return reply
        status = self._server.status()
        return {
            "state": "recording" if status.recording else "standby",
            "pid": os.getpid(),
            "engines": [probe.describe() for probe in self._server.engines],
            "findings": self._finding_count,
            "guard": asdict(self._monitor.guard_status()),
            "backlog_bytes": status.backlog_bytes,
            "lag_seconds": status.lag_seconds,
            "tensors": self.settings.tensors,
            "keep": self._config.keep,
            **asdict(self._pipeline.storage()),
        }

    def _warn_if_stalled(self, seconds_off_cpu: float) -> None:
        """The time is checked too, since a container that was frozen gets no SIGCONT."""
        if self._got_sigcont or seconds_off_cpu > _STALL_SECONDS:
            self._got_sigcont = False
            consequence = "what did not fit in an engine's ring meanwhile is a gap"
            self._warn("stalled", f"the collector was stopped or held up for {seconds_off_cpu:.1f} s; {consequence}")

    def _is_urgent(self) -> bool:
        """Whether a command or a peer may be waiting, or raw KV could be overwritten or fill an engine's ring."""
        has_peers = bool(self._config.live.peers or self._config.live.listen)
        stores_raw_kv = self.settings.tensors in ("findings", "all")
        return self._control.has_clients or (self._server.recording and (stores_raw_kv or has_peers))

    def _wait_for_frames(self, stop_pipes: list[int]) -> bool:
        """Only looks at the rings meanwhile, which costs far less than a pass. Returns whether to stop."""
        server = self._switch.active_server
        watched = [*stop_pipes, self._control.fileno(), *server.descriptors(), *self._guards.descriptors()]
        deadline = time.monotonic() + _IDLE_PASS_SECONDS
        # A frame that is there already may be one that the last pass could not read, so the first look comes soon.
        pause = _URGENT_POLL_SECONDS if server.has_frames else _POLL_SECONDS
        while True:
            if _is_readable(watched, pause):
                # The pause keeps the loop from spinning on a socket that stays readable.
                return _is_readable(stop_pipes, _URGENT_POLL_SECONDS)
            if server.has_frames or time.monotonic() > deadline:
                return False

    def _wait_for_fence(self, stop_pipes: list[int], seconds: float) -> bool:
        """Output waits for the checker, so a guarded engine wakes the loop. Returns whether to stop."""
        watched = [*stop_pipes, self._control.fileno(), *self._server.descriptors(), *self._guards.descriptors()]
        return _is_readable(watched, seconds) and _is_readable(stop_pipes, 0)

    def serve(self, stop_pipe: int, grace_seconds: float, gap_reason: str) -> None:
        """Run until a byte arrives on `stop_pipe`, then give the engines `grace_seconds` to exit.

        A second byte ends the wait. If the pipe closes with no byte, run until the engines have exited.
        `gap_reason` is recorded for each engine that is left running.
        """
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_got_sigcont", True))
        gc.freeze()  # a full collection would otherwise visit every imported object, and alerts wait for it
        deadline = math.inf
        pipe_closed = False
        off_cpu = _seconds_off_cpu()
        while time.monotonic() < deadline:
            stopping = deadline < math.inf
            server = self._switch.active_server
            has_more = server.poll()
            self._guards.poll()
            if (stopping or pipe_closed) and not server.probes:
                break
            self._control.poll()
            self._sampler.poll()
            self._pipeline.upkeep()
            self._monitor.update(self._server.status())
            stop_pipes = [] if pipe_closed else [stop_pipe]
            if has_more or self._pipeline.has_work:
                is_told_to_stop = _is_readable(stop_pipes, 0)
            elif self._guards.is_active:
                is_urgent = stopping or self._pipeline.is_rotating or self._is_urgent()
                is_told_to_stop = self._wait_for_fence(stop_pipes, _URGENT_POLL_SECONDS if is_urgent else _POLL_SECONDS)
            elif stopping or self._pipeline.is_rotating or self._is_urgent():
                is_told_to_stop = _is_readable(stop_pipes, _URGENT_POLL_SECONDS)
            else:
                is_told_to_stop = self._wait_for_frames(stop_pipes)
            if is_told_to_stop:
                if os.read(stop_pipe, 1):
                    deadline = time.monotonic() + (0 if stopping else grace_seconds)
                else:
                    pipe_closed = True
            self._warn_if_stalled(_seconds_off_cpu() - off_cpu)
            off_cpu = _seconds_off_cpu()
        self._control.close()
        self._switch.active_server.stop(gap_reason)
        self._guards.close()
        self._sampler.close()
        self._regainer.close()
        run_key.forget(self._socket_folder)
        self._pipeline.close()
        self._monitor.close()
        for name in ("socket", "settings", guard.SOCKET_NAME):
            with contextlib.suppress(OSError):
                os.unlink(self.settings.beside_socket(name))


def _is_readable(descriptors: list[int], timeout: float) -> bool:
    poller = select.poll()  # `select` refuses descriptors from 1024 on
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def _seconds_off_cpu() -> float:
    return time.monotonic() - time.thread_time()


def _take_directories(config: CollectorConfig, locks: contextlib.ExitStack) -> None:
    folder = Path(config.folder)
    # Lock first: a folder that another collector is writing to would be mistaken for an old capture.
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.is_dir():
        locks.callback(os.close, directories.lock(folder, "choose another folder"))
    if config.resume or not config.restarted:
        capture_folder.create(folder, config.resume)
    locks.callback(os.close, directories.lock_socket_folder(Path(config.settings.socket).parent))


def _settings_of_dead_collector(settings: Settings) -> Settings | None:
    """A collector that exits normally removes its settings file."""
    try:
        return settings.published()
    except (OSError, ValueError, TypeError):
        return None


def start_collector(
    config: CollectorConfig, stop_pipe: int, on_retry: Callable[[], None] = lambda: None
) -> CollectorLoop | None:
    """A flight recorder that cannot start warns and retries. Returns None if `stop_pipe` becomes readable first."""
    backoff = _FIRST_RETRY_SECONDS
    last_problem = ""
    while True:
        try:
            with contextlib.ExitStack() as locks:
                collector = CollectorLoop(config, locks)
                locks.pop_all()
                return collector
        except (BadInput, OSError) as error:
            if config.keep is None:
                raise
            problem = str(error) if isinstance(error, BadInput) else f"the collector cannot start ({cause_of(error)})"
        if problem != last_problem:
            warn(f"{problem}. Nothing is recorded meanwhile; the collector keeps trying")
            last_problem = problem
        on_retry()
        if select.select([stop_pipe], [], [], backoff)[0]:
            return None
        backoff = min(2 * backoff, _MAX_RETRY_SECONDS)
