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


class Peaks(threading.Thread):
    """On a thread, as the feeder waits while the collector rotates."""

    def __init__(self, feeder: Feeder, folder: Path) -> None:
        super().__init__(daemon=True)
        self.memory = 0
        self.disk = 0
        self.stopping = threading.Event()
        self._feeder = feeder
        self._folder = folder
        self.start()

    def run(self) -> None:
        while not self.stopping.wait(_SAMPLE_SECONDS):
            self.memory = max(self.memory, self._feeder.resident_bytes())
            self.disk = max(self.disk, folder_bytes(self._folder))


def _alerts(folder: Path) -> list[tuple[tuple[str, str], float]]:
    """Each alert's reader and writer, and when the command had written it."""
    return [(reader_and_writer(json.loads(path.read_text())), path.stat().st_mtime) for path in folder.iterdir()]


def run(frames: Iterator[Frame], steps: int, keep: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "capture")
        alert_folder = Path(name, "alerts")
        alert_folder.mkdir()
        feeder = Feeder(folder, keep=keep, live=LiveOptions(on_finding=f"cat > {shlex.quote(str(alert_folder))}/$$"))
        peaks = Peaks(feeder, folder)
        rows = []
        started = feeder.cpu_seconds()
        for step, frame in enumerate(frames, 1):
            feeder.feed(frame)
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
        segments = max(int(path.stem.rpartition("-")[2]) for path in folder.glob("segment-*.h5"))
    delays = [when - feeder.planted[leak] for leak, when in alerts]
    summary = {
        "Tokens": f"{feeder.tokens:,}",
        "Tokens a CPU second": f"{feeder.tokens / seconds:,.0f}",
        "Segments written": f"{segments:,}",
        "Leaks alerted": f"{len(alerts)}",
        "Still in the folder": f"{len(kept)}",
        "Read to alert, median": f"{statistics.median(delays):.2f} s",
        "Slowest": f"{max(delays):.2f} s",
    }
    reporting.print_table([summary])
    print("Targets: flat memory, and an alert within 1 s. A read during a rotation has the longest wait in the ring.")
