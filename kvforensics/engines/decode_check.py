"""Whether `--guard strict` could ever verify what a decode server receives. It needs the prefill side's record.

Without peers, only a prefill server that joins the same collector gives that. One may start at any time, so decode
refuses only if nothing is left that could start one, and warns otherwise.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from kvforensics.errors import warn
from kvforensics.events.settings import STRICT, Settings
from kvforensics.probe.transport.refusal import NO_PEER, refuse_if_strict

_ONE_COLLECTOR = (
    "what this connector brings from prefill is verified only by a collector that records prefill too; "
    "use NixlConnector with --peer, or start both servers from one script under one `capture`"
)
_SERVER = re.compile(rb"(^|[\0/])((vllm|sglang)\0serve|sglang\.launch_server|vllm\.entrypoints\.[\w.]+)\0")
_SERVER_CHILD = re.compile(rb"^(VLLM|sglang)::|\0from multiprocessing\.")
_WAITING_FOR_A_CHILD = ("do_wait", "sigsuspend")  # in the kernel; the second is the `wait` of some shells


class _Process(NamedTuple):
    parent: int
    command: bytes
    is_captured: bool  # it has the collector's address


def check_decode(settings: Settings, *, can_ask_peers: bool = True) -> None:
    """Call as a decode server starts. Peers know nothing of a transfer that is verified as a store's load is."""
    if settings.guard != STRICT:
        return
    if settings.has_shared_socket:
        try:
            settings = settings.published()
        except (OSError, ValueError, TypeError):  # the sidecar may come later, and with peers
            return
    if settings.has_peers and can_ask_peers:
        return
    why = NO_PEER if can_ask_peers else _ONE_COLLECTOR
    if not settings.has_shared_socket and _is_only_server(settings.socket):
        refuse_if_strict(settings, why)
    warn(f"--guard strict will stop each request whose prefill server does not report to this collector: {why}")


def _is_only_server(socket: str) -> bool:
    """Whether all that `capture` runs is this server, and scripts that only wait for its end. False if in doubt."""
    try:
        ancestors = _ancestors(socket)
        servers = [pid for pid, process in ancestors.items() if _SERVER.search(process.command)]
        if not servers:  # a program of the user's, which may build any engine next
            return False
        scripts = list(ancestors)[list(ancestors).index(servers[0]) + 1 :]
        waits = [_wait_of(script) for script in scripts]
        processes = _all_processes(socket)
        if None in waits or waits != [_wait_of(script) for script in scripts]:
            return False
    except OSError:
        return False
    return not any(_is_stranger(pid, processes, ancestors, servers[0]) for pid in processes)


def _ancestors(socket: str) -> dict[int, _Process]:
    """From this process up to the command that `capture` started."""
    ancestors: dict[int, _Process] = {}
    pid = os.getpid()
    # An engine's own processes overwrite their environment with their title.
    while (process := _read(pid, socket)).is_captured or _SERVER_CHILD.search(process.command):
        ancestors[pid] = process
        pid = process.parent
    return ancestors


def _is_stranger(pid: int, processes: dict[int, _Process], ancestors: dict[int, _Process], server: int) -> bool:
    """Whether it is part of the command, but not of the server. It may be the server's child from before an `exec`."""
    is_captured = processes[pid].is_captured
    while pid in processes and pid not in ancestors:
        parent, command, _ = processes[pid]
        if parent == server:
            return not (_SERVER_CHILD.search(command) or command == ancestors[server].command)
        if parent in ancestors:
            return not _SERVER_CHILD.search(ancestors[parent].command)
        pid = parent
    return is_captured and pid not in ancestors


def _wait_of(pid: int) -> list[str] | None:
    """None unless its one thread waits for a child. The result changes if it has run in between."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    is_waiting = any(name in Path(f"/proc/{pid}/wchan").read_text() for name in _WAITING_FOR_A_CHILD)
    return re.findall(r"ctxt_switches:\s*(\d+)", status) if is_waiting and "\nThreads:\t1\n" in status else None


def _all_processes(socket: str) -> dict[int, _Process]:
    processes = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has ended
            processes[pid] = _read(pid, socket)
    return processes


def _read(pid: int, socket: str) -> _Process:
    folder = Path(f"/proc/{pid}")
    parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    is_captured = False
    with contextlib.suppress(PermissionError):  # another user's cannot reach the collector
        is_captured = os.fsencode(socket) in (folder / "environ").read_bytes()
    return _Process(parent, (folder / "cmdline").read_bytes(), is_captured)
