"""Finds which of a GPU's processes are not the engine's.

This reads /proc itself: psutil gives neither a process's PID inside its container nor the devices that it has open.
"""

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_HOST_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_MPS_SERVER = "nvidia-cuda-mps"  # as /proc truncates its name
_RING_MAPPING = "/memfd:kvforensics"
_INIT_PID = 1


class OtherProcesses(NamedTuple):
    at_least: int | None  # None if /proc cannot tell
    pids: tuple[int, ...] = ()


class _ProcStatus(NamedTuple):
    pid: int
    inner_pid: int  # in the process's own PID namespace
    parent: int
    group: int
    session: int
    name: str


class ProcessScan:
    """One look at /proc. `engine_pids` are the PIDs that the recorded sources gave for themselves."""

    def __init__(self, engine_pids: Collection[int], proc: Path = Path("/proc")) -> None:
        self._engine_pids = engine_pids
        self._proc = proc
        self._statuses: dict[int, _ProcStatus | None] = {}

    def others(self, gpu_pids: Collection[int] | None, pool_pids: Collection[int], mps: bool = False) -> OtherProcesses:
        """`gpu_pids` is NVML's list for one GPU, and `pool_pids` are the engines with a KV pool on that GPU."""
        if not gpu_pids or not pool_pids:
            return OtherProcesses(None)
        if self._is_host_namespace:
            return self._by_ancestry(gpu_pids, pool_pids)
        return OtherProcesses(self._by_count(gpu_pids, pool_pids, mps))

    def includes(self, gpu_pids: Collection[int] | None, engine_pid: int) -> bool:
        if not self._is_host_namespace:
            return False
        return any(process.inner_pid == engine_pid for process in self._visible(gpu_pids or ()))

    @cached_property
    def _is_host_namespace(self) -> bool:
        try:
            return os.readlink(self._proc / "self/ns/pid") == _HOST_NAMESPACE
        except OSError:
            return False

    def _by_ancestry(self, gpu_pids: Collection[int], pool_pids: Collection[int]) -> OtherProcesses:
        if not all(self.includes(gpu_pids, pid) for pid in pool_pids):
            return OtherProcesses(None)
        visible = self._visible(gpu_pids)
        engines = [process for process in visible if process.inner_pid in self._engine_pids]
        unrelated = sorted(
            process.pid
            for process in visible
            if process.name != _MPS_SERVER
            and not any(self._is_related(process, engine) for engine in engines)
            and not any(ancestor.inner_pid in self._engine_pids for ancestor in self._self_and_ancestors(process))
        )
        if not unrelated and len(visible) < len(gpu_pids):
            return OtherProcesses(None)
        return OtherProcesses(len(unrelated), tuple(unrelated))

    def _is_related(self, process: _ProcStatus, engine: _ProcStatus) -> bool:
        """Whether it started the engine, or descends from the engine's process group or a sibling in its session."""
        return process in self._self_and_ancestors(engine) or any(
            ancestor.group == engine.group or (ancestor.parent, ancestor.session) == (engine.parent, engine.session)
            for ancestor in self._self_and_ancestors(process)
        )

    def _self_and_ancestors(self, process: _ProcStatus | None) -> Iterator[_ProcStatus]:
        while process and process.pid != _INIT_PID:
            yield process
            process = self._status(process.parent)

    def _by_count(self, gpu_pids: Collection[int], pool_pids: Collection[int], mps: bool) -> int | None:
        """In a container, NVML's host PIDs cannot be looked up. Any more than the container can explain are others'."""
        if not all(map(self._has_ring, pool_pids)):
            return None
        if len(gpu_pids) == len(pool_pids):
            # A driver that translates PIDs leaves out the processes of other containers.
            return 0 if set(gpu_pids).isdisjoint(pool_pids) else None
        unexplained = len(gpu_pids) - len(self._possible_gpu_users | set(pool_pids))
        if mps:  # the server is listed too, and runs outside the container
            unexplained -= 1
        return unexplained if unexplained > 0 else None

    def _has_ring(self, pid: int) -> bool:
        """Whether this PID is really an engine's here: a sidecar may have a process of its own with that number."""
        try:
            return _RING_MAPPING in (self._proc / f"{pid}/maps").read_text(errors="replace")
        except OSError:
            return False

    @cached_property
    def _possible_gpu_users(self) -> set[int]:
        pids = {int(name) for name in os.listdir(self._proc) if name.isdigit()} - {os.getpid()}
        return set(filter(self._may_use_gpu, pids))

    def _may_use_gpu(self, pid: int) -> bool:
        try:
            # A process that is exiting has no open files, while NVML may still list it.
            files = list((self._proc / f"{pid}/fd").iterdir())
            return not files or any(os.readlink(file).startswith("/dev/nvidia") for file in files)
        except OSError:
            return True

    def _visible(self, pids: Collection[int]) -> list[_ProcStatus]:
        return list(filter(None, map(self._status, pids)))

    def _status(self, pid: int) -> _ProcStatus | None:
        if pid not in self._statuses:
            try:
                lines = (self._proc / f"{pid}/status").read_text(errors="replace").split("\n")
                fields = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
                numbers = fields["NSpid"][-1], fields["PPid"][0], fields["NSpgid"][0], fields["NSsid"][0]
                inner_pid, parent, group, session = map(int, numbers)
                self._statuses[pid] = _ProcStatus(pid, inner_pid, parent, group, session, " ".join(fields["Name"]))
            except (OSError, LookupError, ValueError):
                self._statuses[pid] = None
        return self._statuses[pid]
