"""A runtime under `capture` that serves one request for each line on its standard input, and answers on its output."""

import contextlib
import json
import subprocess
import sys
import time

import kvforensics
from tests.support import CLI, ROOT, cli, started, wait_for

COMMAND = [sys.executable, "-m", "tests.collector.runtime"]
PREFIX = [1, 2, 3, 4]


def main():
    """A line is a request's name. All share the prefix that the first computed; a `thief` reads the last one's KV."""
    recorder = kvforensics.Recorder()
    recorder.pool("kv", 8)
    print("up", flush=True)
    for number, name in enumerate(map(str.strip, sys.stdin)):
        recorder.request(name, [*PREFIX, *[100 + number] * (4000 if "long" in name else 4)])
        (recorder.share if number else recorder.alloc)("kv", name, [[0, 4]])
        if not number:
            recorder.write("kv", name, 0, [[0, 4]])
        recorder.alloc("kv", name, [[4, 8]])
        if "thief" not in name:
            recorder.write("kv", name, 4, [[4, 8]])
        recorder.read("kv", name, 0, [[0, 8]])
        recorder.release("kv", name, [[0, 8]])
        recorder.end(name)
        print(name, flush=True)


class Runtime:
    def __init__(self, process):
        self.process = process
        assert process.stdout.readline() == "up\n", process.stderr.read()

    def serve(self, *names):
        for name in names:
            print(name, file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == f"{name}\n"

    def join(self, folder):
        """It asks for a collector only when it has something to say."""
        wait_for(lambda: self.serve(f"filler-{time.monotonic_ns()}") or (status(folder) or {}).get("engines"))

    def finish(self):
        """Returns its standard error."""
        output, errors = self.process.communicate(timeout=120)
        assert (self.process.returncode, output) == (0, ""), errors
        return errors


@contextlib.contextmanager
def running(*options, within=()):
    with started(*within, *CLI, "capture", *options, "--", *COMMAND, stdin=subprocess.PIPE, cwd=ROOT) as process:
        yield Runtime(process)


def status(folder):
    return json.loads(cli("status", folder, "--json").stdout or "null")


if __name__ == "__main__":
    main()
