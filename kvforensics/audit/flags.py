"""The servers' command lines, as they may stand in a public bug report."""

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


def public(words: list[str]) -> list[str]:
    """Without the values of flags that name a secret, and without the folders in a path."""
    shown, hiding = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        if word.startswith("--") and (hiding := bool(_SECRET.search(name))):
            shown.append(f"{name}={HIDDEN}" if equals else name)
        elif hiding:
            shown.append(HIDDEN)
        else:
            shown.append(_PATH.sub(".../", _USER.sub("", _SECRET_WITHIN.sub(rf"\1{HIDDEN}", word))))
    return shown


def port(command: list[str]) -> int | None:
    """Where a command that is one server will listen."""
    joined = " ".join(command)
    if len(given := re.findall(r"(?:^| )--port[ =](\d{1,5})(?= |$)", joined)) == 1:
        return int(given[0])
    names = {PurePath(word).name.partition(".")[0] for word in command[:3]}
    return None if given else next((number for name, number in _DEFAULT_PORTS.items() if name in names), None)
