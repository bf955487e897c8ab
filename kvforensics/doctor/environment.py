"""Asks the Python behind a command which engine it has, and whether that can be hooked. No server is started."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

import kvforensics
from kvforensics.errors import BadInput

_EXAMINE = Path(kvforensics.__file__).parent / "engines" / "examine.py"
_TIMEOUT_SECONDS = 600
_ENGINES = ("sglang", "vllm", "transformers")
_PYTHON_LINE = re.compile(r"#! *(\S*/env +python[\d.]*|\S*/python[\d.]*)\s")
# pip and uv start a script through the shell where the path is long, has a space, or is relative to the script.
_SHELL_LINES = re.compile(r"""#!/bin/sh\n'''exec' ("\$\(dirname .*\)"/)?['"]?(.+?)['"]? "\$0" "\$@"\n""")


@dataclass(frozen=True)
class InstalledEngine:
    engine: str | None  # None if the Python has no supported engine
    version: str | None = None
    refusal: str | None = None  # why it cannot be hooked


def named_engine(words: list[str]) -> str | None:
    """The engine that a command names before its first flag, as a script or after -m."""
    for word in words:
        if word.startswith("--"):
            break
        if (name := Path(word).name.removeprefix("dynamo.").partition(".")[0]) in _ENGINES:
            return name
    return None


def _interpreter(program: str) -> list[str]:
    """A console script's interpreter. Anything else is taken for a Python, or a wrapper around one."""
    path = Path(shutil.which(program) or program)
    if path.name.startswith("python"):
        return [program]
    with path.open("rb") as script:
        head = os.fsdecode(script.read(4096))
    if line := _PYTHON_LINE.match(head):
        return line[1].split()
    if lines := _SHELL_LINES.match(head):
        return [str(path.resolve().parent / lines[2]) if lines[1] else lines[2]]
    if path.name in _ENGINES:  # running it might start a server
        raise BadInput(f"{program} names no Python in its #! line; give the engine's Python instead")
    return [program]


def installed_version(program: str, engine: str, variables: dict[str, str]) -> str | None:
    """Unlike `find_engine`, this is quick, as it does not import the engine. It runs nothing but a Python."""
    script = f"import importlib.metadata; print(importlib.metadata.version({engine!r}))"
    with contextlib.suppress(OSError, BadInput, subprocess.SubprocessError, InvalidVersion):
        python = _interpreter(program)
        if Path(python[-1]).name.startswith("python"):
            answer = subprocess.run(
                [*python, "-c", script],
                capture_output=True,
                env=os.environ | variables,
                timeout=_TIMEOUT_SECONDS,
                stdin=subprocess.DEVNULL,
            )
            return str(Version(os.fsdecode(answer.stdout)))
    return None


def find_engine(program: str, preferred: str | None, variables: dict[str, str]) -> InstalledEngine:
    # Run as a script, its folder would be on sys.path, and our adapters would shadow the engines of the same names.
    arguments = ["-c", "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", str(_EXAMINE)]
    try:
        process = subprocess.run(
            [*_interpreter(program), *arguments, preferred or ""],
            capture_output=True,
            env=os.environ | variables,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            stdin=subprocess.DEVNULL,
        )
    except OSError as error:
        raise BadInput(f"cannot run {error.filename or program}: {error.strerror}; give the engine's Python") from None
    except subprocess.TimeoutExpired:
        raise BadInput(
            f"{program} did not import its engine within {_TIMEOUT_SECONDS} s; try --sglang VERSION or --vllm VERSION"
        ) from None
    for line in process.stdout.splitlines():
        if line.startswith("kvforensics {"):
            return InstalledEngine(**json.loads(line.removeprefix("kvforensics ")))
    raise BadInput(f"{program} did not answer as Python 3.10 or later would; give the engine's Python")
