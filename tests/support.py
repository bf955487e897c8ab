"""What many tests do: run the command line, and turn a list of events into a capture."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import h5py

import kvforensics
from kvforensics.collector.importing import import_events

ROOT = Path(__file__).parent.parent
KEPT = sorted(path.name for path in (ROOT / "captures").iterdir() if path.is_dir() and "-run" not in path.name)
CLI = [sys.executable, "-m", "kvforensics"]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1"}


def run(*command, env=None, **options):
    environment = {**os.environ, **QUIET, **(env or {})}
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, env=environment, **options
    )


@contextlib.contextmanager
def started(*command, **options):
    """A process that, with all in its group, does not outlast the test."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | QUIET, process_group=0, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def cli(*arguments, **options):
    return run(*CLI, *arguments, **options)


def write_events(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def imported(folder, events, tokens=False):
    folder.mkdir(exist_ok=True)
    import_events(write_events(folder / "events.jsonl", events), folder / "capture", tokens)
    return kvforensics.open(folder / "capture")


def kept(name):
    """A capture in captures/, with all its servers."""
    return kvforensics.open(*sorted({file.parent for file in (ROOT / "captures" / name).rglob("*.h5")}))


class Page(HTMLParser):
    """The tags and the text of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def found(capture):
    """Each finding as (kind, cause, reader, writer, positions)."""
    return [
        (
            each["kind"],
            each["cause"],
            each["reader"]["request"],
            (each["writer"] or {}).get("request"),
            each["positions"],
        )
        for each in capture.to_dict()["findings"]
    ]


def stored_bytes(folder, but=()):
    """All that a capture's datasets hold, uncompressed."""
    with h5py.File(folder / "segment-000001.h5") as file:
        return b"".join(file[name][:].tobytes() for name in file if name not in but)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def collector_of(capture_pid):
    """The collector that this `kvforensics capture` started."""
    children = Path(f"/proc/{capture_pid}/task/{capture_pid}/children").read_text().split()
    [collector] = [pid for pid in children if b"kvforensics.collector" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return int(collector)
