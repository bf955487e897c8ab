"""Runs the demo's scenario, or unpacks a recorded run, and shows the result."""

import importlib.util
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvforensics
from kvforensics.analysis.views import terminal
from kvforensics.bundle import bundled
from kvforensics.errors import BadInput, Fault
from kvforensics.plots.timeline import timeline
from kvforensics.report.postmortem import postmortem
from kvforensics.store import atomic_files
from kvforensics.store import folder as capture_folder

_ANSWERS = "answers.json"
_CLEAN = "without-fault"
_GUARDED = "with-guard"
_GUARD_WAIT_SECONDS = "60"  # three engines share the machine with their collectors


def _unused_folder(folder: Path) -> Path:
    candidates = itertools.chain([folder], (Path(f"{folder.resolve()}-{number}") for number in itertools.count(2)))
    free = next(path for path in candidates if not path.exists() or (path.is_dir() and not any(path.iterdir())))
    return free if free == folder or not folder.name else folder.with_name(free.name)


def _record_all(folder: Path) -> None:
    """The runs go side by side, as most of their time is Python's start."""
    print("Serving five requests without the fault, with it, and with it under the guard ...", file=sys.stderr)
    capture_folder.create(folder)
    runs = [(folder, True, False), (folder / _CLEAN, False, False), (folder / _GUARDED, True, True)]
    threads = max(1, (os.cpu_count() or 1) // len(runs))
    with ThreadPoolExecutor(len(runs)) as pool:
        for done in [pool.submit(_record, *run, threads) for run in runs]:
            done.result()


def _record(folder: Path, fault: bool, guard: bool, threads: int) -> None:
    options = ["-o", str(folder), "--tokens", "--tenant-pattern", "^([a-z]+)-"]
    if guard:
        options += ["--guard", "--guard-wait", _GUARD_WAIT_SECONDS]
    capture = [sys.executable, "-m", "kvforensics", "capture", *options]
    scenario = [sys.executable, "-P", str(Path(__file__).with_name("scenario.py"))]
    if fault:
        scenario.append("--fault")
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    run = subprocess.run([*capture, "--", *scenario], capture_output=True, text=True, env=environment)
    if run.returncode or kvforensics.open(folder).verdict == "inconclusive":
        raise Fault(
            "the demo's engine failed or went unrecorded; `kvforensics demo --recorded` needs none. "
            f"It said:\n{run.stderr[-2000:]}"
        )
    atomic_files.write({folder / _ANSWERS: run.stdout.encode()})


def _unpack(name: str, folder: Path) -> None:
    capture_folder.create(folder)
    atomic_files.write({folder / file.name: file.read_bytes() for file in bundled(f"captures/{name}").iterdir()})


def _print_answers(folder: Path) -> None:
    faulty = json.loads((folder / _ANSWERS).read_bytes())
    clean = json.loads((folder / _CLEAN / _ANSWERS).read_bytes())
    writer = faulty["writer"]
    reader = faulty["reader"]
    introduction = (
        f"This leak is PLANTED. The engine (Transformers' continuous batching) and the model ({faulty['model']}) are "
        f"real, and the demo makes one change: the block table of {reader} keeps two entries that belonged to "
        f"{writer}. The recorder is not told."
    )
    print(textwrap.fill(introduction, 96), end="\n\n")
    for request in (writer, reader):
        prompt = json.dumps(faulty["exchanges"][request]["prompt"])
        print(textwrap.fill(prompt, 96, initial_indent=f"{request} sent  ", subsequent_indent=" " * (len(request) + 8)))
    print(f"\n{reader}'s answer without the fault  {json.dumps(clean['exchanges'][reader]['answer'])}")
    print(f"{reader}'s answer with the fault     {json.dumps(faulty['exchanges'][reader]['answer'])}\n")


def _print_guarded_answers(folder: Path) -> None:
    guarded = json.loads((folder / _ANSWERS).read_bytes())
    reader = guarded["reader"]
    first = guarded["exchanges"][reader]
    print("With the fault, under `kvforensics capture --guard`:\n")
    print(f"{reader} received  {json.dumps(first['answer']) if first['answer'] else 'no token'}")
    if first["error"]:
        print(f"and the error    {json.dumps(first['error'])}")
        print(f"Its retry got    {json.dumps(guarded['exchanges'][guarded['retry']]['answer'])}")
    print(f"\n{terminal.verdict_line(kvforensics.open(folder).analysis.summary)}\n")


def _command_for(program: str) -> str:
    """The program's name, or its full path if PATH would not find the one in this environment."""
    ours = shutil.which(program, path=str(Path(sys.executable).parent))
    return program if ours in (None, shutil.which(program)) else str(ours)


def show(wanted: Path, recorded: bool) -> None:
    if not recorded and not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise BadInput(
            'the live demo needs torch and Transformers: run `pip install ".[demo]"` in the checkout, or add --recorded'
        )
    folder = _unused_folder(wanted)
    if folder != wanted:
        print(f"{wanted} is in use, so this run goes to {folder}", file=sys.stderr)
    if recorded:
        _unpack("demo-leak", folder)
        _unpack("demo-clean", folder / _CLEAN)
        _unpack("demo-guarded", folder / _GUARDED)
        print("A recorded run of `kvforensics demo`, checked again now.\n")
    else:
        _record_all(folder)
    _print_answers(folder)

    capture = kvforensics.open(folder)
    print(f"Without the fault:\n\n{terminal.verdict_line(kvforensics.open(folder / _CLEAN).analysis.summary)}\n")
    print(f"With the fault:\n\n{capture}\n")
    _print_guarded_answers(folder / _GUARDED)
    notebook = bundled("notebooks/triage.ipynb").read_bytes()
    atomic_files.write({folder / "timeline.png": timeline(capture).png(), folder / "triage.ipynb": notebook})
    postmortem(capture, folder / "report.html")
    print(f"Timeline  {folder / 'timeline.png'}\nReport    {folder / 'report.html'}")
    print(f"Notebook  {shlex.join([_command_for('jupyter-lab'), str(folder / 'triage.ipynb')])}")
    print(f"The rest  {shlex.join([_command_for('kvforensics'), 'lab', str(folder)])}")
    if not importlib.util.find_spec("jupyterlab"):
        print('          (after `pip install ".[lab]"` in the checkout)')
