"""An engine's settings, by the names that it logs them under, and the start-up log that they may come from."""

import math
from pathlib import Path

import charset_normalizer

from kvforensics.errors import BadInput

EngineSettings = dict[str, str]

_MAX_LOG_BYTES = 1 << 24  # the start-up lines come first
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]


def read_log(path: Path) -> str:
    try:
        with path.open("rb") as log:
            data = log.read(_MAX_LOG_BYTES)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; give the server's start-up log") from None
    # Any bytes are valid Latin-1, so a log with stray ones is still read.
    text = str(charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best())
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as in a log copied from a web page


def is_on(settings: EngineSettings, name: str) -> bool:
    return settings.get(name, "None").lower() not in ("none", "null", "false")


def value_of(settings: EngineSettings, name: str) -> str | None:
    return settings[name] if is_on(settings, name) else None


def scale(number: str, unit: str, base: int) -> int:
    """The value of a size such as 32k. `unit` is empty, or one of k, m, g and t in either case."""
    exponent = ("", "k", "m", "g", "t").index(unit.lower())
    return int(float(number) * base**exponent)
