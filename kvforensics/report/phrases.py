"""Names and lists at a length that a page can hold."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from kvforensics.report.document import Block, Paragraph, with_code

_MAX_NAME = 120
_ENGINES = {
    "sglang": "SGLang",
    "vllm": "vLLM",
    "transformers": "Transformers",
    "import": "a runtime's imported events",
    "Recorder": "a runtime with kvforensics.Recorder",
}

_T = TypeVar("_T")


def short(text: object, limit: int = _MAX_NAME) -> str:
    """Ids differ most at their ends, so the middle goes."""
    whole = str(text)
    return whole if len(whole) <= limit else f"{whole[: limit - 21]}…{whole[-20:]}"


def abridged(value: _T) -> _T:
    """A copy of plain data in which every string is short."""
    copy: Any = value
    if isinstance(value, dict):
        copy = {key: abridged(each) for key, each in value.items()}
    elif isinstance(value, list):
        copy = [abridged(each) for each in value]
    elif isinstance(value, str):
        copy = short(value)
    return copy  # type: ignore[no-any-return]


def engine_name(engine: str, version: str = "") -> str:
    return f"{_ENGINES.get(engine, short(engine))} {short(version)}".strip()


def tenant_name(tenant: object) -> str:
    return "not known" if tenant is None else short(tenant)


def listed(names: Iterable[str], most: int = 5) -> str:
    every = list(dict.fromkeys(names))
    shown = [*map(short, every[:most]), *[f"{len(every) - most:,} more"] * (len(every) > most)]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def sentence(text: str) -> str:
    """Of our own words: a user's name keeps its case."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def left_out(every: Sequence[object], shown: int, noun: str, command: str) -> list[Block]:
    text = f"These are the first {shown:,} of {len(every):,} {noun}; `{command}` lists them all."
    return [Paragraph(with_code(text), "aside")] * (len(every) > shown)
