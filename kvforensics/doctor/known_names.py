"""The flags and architectures of the tested releases that have been checked. Any other cannot be judged."""

import functools
from pathlib import Path


def _words(file: str) -> list[str]:
    return (Path(__file__).with_name("known") / file).read_text(encoding="utf-8").split()


def architectures(engine: str) -> list[str]:
    """Those whose use of the cache follows from the fields of their config."""
    return _words(f"{engine}-architectures.txt")


@functools.cache
def _settings(engine: str) -> dict[str, str]:
    """By each spelling of a flag. The file has `name`, or `alias=name`."""
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in _words(f"{engine}-flags.txt")}


def setting_of(engine: str, flag: str) -> str | None:
    """Like argparse, this accepts any prefix of a long flag that leaves no doubt."""
    settings = _settings(engine)
    spelling = flag[2:].replace("-", "_") if flag.startswith("--") else flag
    if spelling in settings:
        return settings[spelling]
    completions = {name for known, name in settings.items() if known.startswith(spelling)}
    return completions.pop() if len(completions) == 1 else None
