"""What the engines' command lines share: variables before the program, flags, and a YAML file of more flags."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kvforensics.doctor.settings import EngineSettings
from kvforensics.errors import BadInput

_FLAG = re.compile(r"--?[A-Za-z]")
_ENGINE_PROGRAM = re.compile(r"([^=]*/)?(vllm|sglang|python[\d.]*)")
_QUOTED_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#[^\n]*""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass
class CommandLine:
    settings: EngineSettings = field(default_factory=dict)
    config_overrides: dict[str, Any] = field(default_factory=dict)  # to the model's config
    unknown_flags: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # what else may set something


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def split_flags(flags: str) -> list[str]:
    """A command copied from a script keeps its comments and line continuations."""
    flags = _QUOTED_OR_COMMENT.sub(r"\1", flags)  # shlex would also take a # within a word for a comment
    try:
        return shlex.split(flags.replace("\\\r\n", "").replace("\\\n", ""))
    except ValueError:
        raise BadInput("--flags has a quote that is not closed") from None


def names_program(words: list[str]) -> bool:
    return bool(words) and _ENGINE_PROGRAM.fullmatch(words[0]) is not None


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that `[env] NAME=VALUE... COMMAND` sets, and the command."""
    if words and Path(words[0]).name == "env":
        words = words[1:]
    assignments = list(itertools.takewhile(_ASSIGNMENT.match, words))
    return dict(word.split("=", 1) for word in assignments), words[len(assignments) :]


def split_script(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The same for a piece of a script, which may export variables and run other commands before the engine."""
    before_flags = itertools.takewhile(lambda word: not word.startswith("--"), words)
    programs = (index for index, word in enumerate(before_flags) if _ENGINE_PROGRAM.fullmatch(word))
    start = next(programs, None)
    if start is None:
        return split_variables(words)
    assignments = (word.removesuffix(";") for word in words[:start] if _ASSIGNMENT.match(word))
    variables = dict(word.split("=", 1) for word in assignments)
    return variables, words[start:]


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        # Not quoted, as a connector's settings may hold a password.
        raise BadInput(f"the value of {flag} is not a JSON object; quote it whole, as in {flag} '{{\"name\": 1}}'")
    return value


def _typed_flags(words: list[str]) -> Iterator[tuple[str, str | None]]:
    for word, following in zip(words, [*words[1:], None], strict=False):
        if is_flag(word) and word != "-m":
            flag, equals, value = word.partition("=")
            next_value = None if is_flag(following or "") else following
            yield flag, value if equals else next_value


def _file_flags(path: str) -> Iterator[tuple[str, str | None]]:
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError):
        values = []
    if not isinstance(values, dict | None):
        raise BadInput(f"{path} is not a YAML mapping of flags to values; give the file that the server gets")
    for name, value in (values or {}).items():
        if isinstance(value, dict | list):
            yield f"--{name}", json.dumps(value, default=str, skipkeys=True) if value else "None"
        else:
            yield f"--{name}", str(value)


def read_flags(words: list[str], into: CommandLine) -> list[tuple[str, str | None]]:
    """Each flag and its value. Those of a `--config` file are first, as the command line overrides them."""
    typed = list(_typed_flags(words))
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == "-m" and following.partition(".")[0] not in ("vllm", "sglang"):
            into.unread.append(f"the settings that {following} adds")
    if any(word.endswith(".py") for word in itertools.takewhile(lambda word: not is_flag(word), words)):
        into.unread.append("the settings that the script adds")
    if any("$" in word or "`" in word for word in words):
        into.unread.append("the values of the shell's variables")
    path = dict(typed).get("--config")
    if path is None:
        return typed
    try:
        return [*_file_flags(path), *(flag for flag in typed if flag[0] != "--config")]
    except OSError as error:
        into.unread.append(f"the settings in the file of --config ({error.strerror})")
        return typed
