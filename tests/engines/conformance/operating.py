"""An operator who acts at given steps of an engine. Loaded by path into the engine's process, by each rig's plant."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np


def break_hooks(path):
    """Each hook fails at its second call, and again at its fourth, after the engine's method. Notes which have."""
    sys.modules["kvforensics.probe.transport.source"]._MAX_FAILURES = 1000
    calls = Counter()

    def fail(cell, method, at):
        if calls[id(cell)] == at:
            with open(path, "a") as note:
                print(method, file=note)
            raise ZeroDivisionError("secret")

    def fail_afterwards(cell, method):
        yield
        fail(cell, method, 4)

    def breaking(cell, watch, method):
        def broken(*arguments):
            calls[id(cell)] += 1
            fail(cell, method, 2)
            if calls[id(cell)] != 4:
                return watch(*arguments)
            return fail(cell, method, 4) if hasattr(watch, "runs_after") else fail_afterwards(cell, method)

        return broken

    gc.unfreeze()  # SGLang hides what it has at its start
    for function in gc.get_objects():
        if type(function) is type(break_hooks) and function.__code__.co_filename.endswith("probe/hooks.py"):
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            if cell := cells.get("watch"):
                cell.cell_contents = breaking(cell, cell.cell_contents, cells["hook"].cell_contents.method)


class Operator:
    """A cue is a request, which of its steps, and a command. What each command says goes to `said.jsonl`."""

    def __init__(self, folder, cli, cues):
        self._folder = Path(folder)
        self._cli = cli
        self._cues = cues
        self._steps = Counter()
        self._snapshot = None
        self._environment = {key: os.environ[key] for key in os.environ.keys() - {"PYTHONPATH", "KVFORENSICS_CAPTURE"}}

    def _begin(self, command, *more):
        [capture] = [each.parent for each in self._folder.glob("*/CONTROL")]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self._cli, command, str(capture), *more], env=self._environment, **pipes)

    def _finish(self, process):
        said = process.communicate()[0]
        with open(self._folder / "said.jsonl", "a") as log:
            print(json.dumps([process.args[len(self._cli)], process.returncode, said]), file=log)
        return said

    def _kill_collector(self):
        os.kill(json.loads(self._begin("status", "--json").communicate()[0])["pid"], signal.SIGKILL)
        while "Recording" not in self._begin("status").communicate()[0]:
            time.sleep(0.1)

    def _act(self, command, *more):
        if command == "snapshot":
            self._snapshot = self._begin(command, "-o", str(self._folder / more[0]), *more[1:])
        elif command == "kill":
            self._kill_collector()
        elif command == "break":
            break_hooks(self._folder / "broken")
        else:
            self._finish(self._begin(command, *more))

    def stepped(self, names, view):
        """After a step for these requests. `view(name)` gives a request's slots, and a row of KV for each."""
        self._steps.update(names)
        for name, step, *command in self._cues:
            if name in names and self._steps[name] == step:
                self._act(*command)
        if self._snapshot:
            for name in names:
                slots, kv = view(name)
                np.savez(self._folder / f"{name}.npz", slots=np.asarray(slots), kv=kv.numpy())
            time.sleep(0.3)  # or the requests would end first
            if self._snapshot.poll() is not None:
                self._finish(self._snapshot)
                self._snapshot = None
