"""Which of a GPU's processes are not the engine's. Where /proc cannot tell, the answer is None."""

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_HOST_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_MPS_SERVER = "nvidia-cuda-mps"  # as /proc cuts its name short
_RING = "/memfd:kvforensics"
_INIT = 1


class Others(NamedTuple):
    at_least: int | None
    pids: tuple[int, ...] = ()


class _Process(NamedTuple):
    pid: int
    inner_pid: int  # as it knows itself
    parent: int
    group: int
    session: int
    name: str


class ProcessScan:
    """One look at /proc. `engines` are the PIDs that all recorded sources gave for themselves."""

    def __init__(self, engines: Collection[int], proc: Path = Path("/proc")) -> None:
        self._engines, self._proc = engines, proc
        self._known: dict[int, _Process | None] = {}

    def others(self, listed: Collection[int] | None, holders: Collection[int], mps: bool = False) -> Others:
        """`listed` is NVML's answer for one GPU, and `holders` are the engines with a pool on it."""
        if not listed or not holders:
            return Others(None)
        return self._by_descent(listed, holders) if self._on_host else self._by_count(listed, holders, mps)

    def includes(self, listed: Collection[int] | None, engine: int) -> bool:
        return self._on_host and any(each.inner_pid == engine for each in self._processes(listed or ()))

    @cached_property
    def _on_host(self) -> bool:
        try:
            return os.readlink(self._proc / "self/ns/pid") == _HOST_NAMESPACE
        except OSError:
            return False

    def _by_descent(self, listed: Collection[int], holders: Collection[int]) -> Others:
        if not all(self.includes(listed, holder) for holder in holders):
            return Others(None)
        seen = self._processes(listed)
        engines = [each for each in seen if each.inner_pid in self._engines]
        strangers = sorted(
            each.pid
            for each in seen
            if each.name != _MPS_SERVER
            and not any(self._related(each, engine) for engine in engines)
            and not any(ancestor.inner_pid in self._engines for ancestor in self._line(each))
        )
        return Others(len(strangers) if strangers or len(seen) == len(listed) else None, tuple(strangers))

    def _related(self, process: _Process, engine: _Process) -> bool:
        """It started the engine, or descends from a process of the engine's job or from one started beside it."""
        return process in self._line(engine) or any(
            each.group == engine.group or (each.parent, each.session) == (engine.parent, engine.session)
            for each in self._line(process)
        )

    def _line(self, process: _Process | None) -> Iterator[_Process]:
        while process and process.pid != _INIT:
            yield process
            process = self._process(process.parent)

    def _by_count(self, listed: Collection[int], holders: Collection[int], mps: bool) -> Others:
        """NVML's PIDs are the host's. But those beyond all that could be this container's are outside it."""
        if not all(map(self._is_here, holders)):
            return Others(None)
        if len(listed) == len(holders):
            # A driver that translates PIDs leaves out the processes of other containers.
            return Others(0 if set(listed).isdisjoint(holders) else None)
        # An MPS server is listed too, and lives elsewhere.
        beyond = len(listed) - len(self._possible_users | set(holders)) - mps
        return Others(beyond if beyond > 0 else None)

    def _is_here(self, engine: int) -> bool:
        """A sidecar may have a process of its own under the engine's number."""
        try:
            return _RING in (self._proc / f"{engine}/maps").read_text(errors="replace")
        except OSError:
            return False

    @cached_property
    def _possible_users(self) -> set[int]:
        pids = {int(name) for name in os.listdir(self._proc) if name.isdigit()} - {os.getpid()}
        return set(filter(self._may_use_a_gpu, pids))

    def _may_use_a_gpu(self, pid: int) -> bool:
        try:
            # One that is exiting has no files any more, while NVML may still list it.
            files = list((self._proc / f"{pid}/fd").iterdir())
            return not files or any(os.readlink(file).startswith("/dev/nvidia") for file in files)
        except OSError:
            return True

    def _processes(self, pids: Collection[int]) -> list[_Process]:
        return list(filter(None, map(self._process, pids)))

    def _process(self, pid: int) -> _Process | None:
        if pid not in self._known:
            try:
                lines = (self._proc / f"{pid}/status").read_text(errors="replace").split("\n")
                status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
                numbers = status["NSpid"][-1], status["PPid"][0], status["NSpgid"][0], status["NSsid"][0]
                inner_pid, parent, group, session = map(int, numbers)
                self._known[pid] = _Process(pid, inner_pid, parent, group, session, " ".join(status["Name"]))
            except (OSError, LookupError, ValueError):
                self._known[pid] = None
        return self._known[pid]
