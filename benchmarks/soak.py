"""A long run of a flight recorder: its memory, its folder, and how soon it alerts on a bad read."""

import json
import shlex
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from benchmarks import reporting
from benchmarks.feeding import Feeder, folder_bytes, leaks_found, reader_and_writer
from benchmarks.frames import Frame
from kvforensics.collector.live_options import LiveOptions

_PARTS = 10
_SAMPLE_SECONDS = 0.05
_LEAK_EVERY_STEPS = 64  # during a rotation


class Peaks(threading.Thread):
    """Also watches for rotations. It is a thread, as the feeder may be waiting for the collector."""

    def __init__(self, feeder: Feeder, folder: Path) -> None:
        super().__init__(daemon=True)
        self.memory = 0
        self.disk = 0
        self.is_rotating = False  # from the fork until the next segment is there
        self.stopping = threading.Event()
        self._feeder = feeder
        self._folder = folder
        self.start()

    def run(self) -> None:
        segment = 0
        forks: set[int] = set()
        while not self.stopping.wait(_SAMPLE_SECONDS):
            processes = self._feeder.processes()
            newest = _newest_segment(self._folder)
            if newest > segment > 0:
                self.is_rotating = False
            elif forks & processes.forks:  # any new command looks like a fork for a moment
                self.is_rotating = True
            segment = newest
            forks = processes.forks
            self.memory = max(self.memory, processes.resident_bytes)
            self.disk = max(self.disk, folder_bytes(self._folder))


def _newest_segment(folder: Path) -> int:
    return max((int(path.stem.rpartition("-")[2]) for path in folder.glob("segment-*.h5")), default=0)


def _delay_row(when: str, delays: list[float]) -> dict[str, str]:
    if not delays:
        return {"Leaks": when, "Count": "0", "Read to alert, median": "", "Slowest": ""}
    return {
        "Leaks": when,
        "Count": f"{len(delays)}",
        "Read to alert, median": f"{statistics.median(delays):.2f} s",
        "Slowest": f"{max(delays):.2f} s",
    }


def _alerts(folder: Path) -> list[tuple[tuple[str, str], float]]:
    """Each alert's reader and writer, and when the command had written it."""
    return [(reader_and_writer(json.loads(path.read_text())), path.stat().st_mtime) for path in folder.iterdir()]


def run(frames: Iterator[Frame], faulty: set[int], steps: int, keep: int) -> None:
    """Adds steps to `faulty`, from which the frames are made, while the collector rotates."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "capture")
        alert_folder = Path(name, "alerts")
        alert_folder.mkdir()
        feeder = Feeder(folder, keep=keep, live=LiveOptions(on_finding=f"cat > {shlex.quote(str(alert_folder))}/$$"))
        peaks = Peaks(feeder, folder)
        rows = []
        during_rotations: set[tuple[str, str]] = set()
        started = feeder.cpu_seconds()
        for step, frame in enumerate(frames, 1):
            feeder.feed(frame)
            if peaks.is_rotating:
                during_rotations |= frame.planted
                if step % _LEAK_EVERY_STEPS == 0:
                    faulty.add(step + 1)
            if step % (steps // _PARTS) == 0:
                rows.append(
                    {
                        "Up to step": f"{step:,}",
                        "Peak resident memory": f"{peaks.memory / 2**20:,.0f} MiB",
                        "Folder's peak": f"{peaks.disk / keep:.0%} of the cap",
                        "Longest wait in the ring": f"{feeder.longest_wait:.2f} s",
                    }
                )
                if peaks.disk > keep:
                    sys.exit(f"the folder grew to {peaks.disk:,} bytes, past its cap of {keep:,}")
                peaks.memory = 0
                peaks.disk = 0
                feeder.longest_wait = 0
        peaks.stopping.set()
        peaks.join()
        seconds = feeder.finish() - started
        alerts = _alerts(alert_folder)
        reporting.print_table(rows)
        if sorted(leak for leak, _ in alerts) != sorted(feeder.planted):
            sys.exit(f"planted {list(feeder.planted)}, but the alerts named {alerts}")
        if next(iter(feeder.planted)) not in (kept := leaks_found(folder)) or kept - feeder.planted.keys():
            sys.exit(f"planted {list(feeder.planted)}, but what is left of the capture names {kept}")
        segments = _newest_segment(folder)
    delays = {leak: when - feeder.planted[leak] for leak, when in alerts}
    summary = {
        "Tokens": f"{feeder.tokens:,}",
        "Tokens a CPU second": f"{feeder.tokens / seconds:,.0f}",
        "Segments written": f"{segments:,}",
        "Leaks alerted": f"{len(alerts)}",
        "Still in the folder": f"{len(kept)}",
    }
    reporting.print_table([summary])
    between = [delay for leak, delay in delays.items() if leak not in during_rotations]
    during = [delays[leak] for leak in during_rotations]
    reporting.print_table([_delay_row("between rotations", between), _delay_row("during a rotation", during)])
    print("Targets: flat memory, and an alert within 0.25 s, during a rotation too.")
