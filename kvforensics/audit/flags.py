"""The servers' command lines: making them fit for a public bug report, and finding their port."""

import re
from pathlib import PurePath

_SECRET = re.compile(
    r"(?<![a-z])(keys?|token|secrets?|password|passwd|credentials?|auth|authorization)$", re.IGNORECASE
)
_SECRET_WITHIN = re.compile(
    r"""((?:key|token|secret|password|credentials?|authorization)["']?\s*[:=]\s*)("[^"]*"|'[^']*'|[^\s,}&]+)""",
    re.IGNORECASE,
)
_PATH = re.compile(r"""(?<![^=\s"'])/(?:[^/\s"']+/)+(?=[^/\s"'])""")
_USER = re.compile(r"(?<=://)[^/@\s]+@")
_DEFAULT_PORTS = {"sglang": 30000, "vllm": 8000, "transformers": 8000}
HIDDEN = "HIDDEN"


def without_secrets(words: list[str]) -> list[str]:
    """Without the values of flags that name a secret, and without the folders in a path."""
    shown = []
    hiding = False
    for word in words:
        name, equals, _ = word.partition("=")
        is_flag = word.startswith("--")
        if is_flag:
            hiding = bool(_SECRET.search(name))
        if is_flag and hiding:
            shown.append(f"{name}={HIDDEN}" if equals else name)
        elif hiding:
            shown.append(HIDDEN)
        else:
            shown.append(_PATH.sub(".../", _USER.sub("", _SECRET_WITHIN.sub(rf"\1{HIDDEN}", word))))
    return shown


def port(command: list[str]) -> int | None:
    """Where a command that starts one server will listen. None if that is not clear."""
    ports = re.findall(r"(?:^| )--port[ =](\d{1,5})(?= |$)", " ".join(command))
    if ports:
        return int(ports[0]) if len(ports) == 1 else None
    programs = {PurePath(word).name.partition(".")[0] for word in command[:3]}
    return next((number for engine, number in _DEFAULT_PORTS.items() if engine in programs), None)
