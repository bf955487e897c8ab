"""The prompts and answers in a log that has them. They are customers' text, so nothing here shows or keeps them."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from kvforensics.gateway.columns import normalize
from kvforensics.gateway.log import GatewayLog

# By a header's last field, the likeliest first.
_SPELLINGS = {
    "prompt": ("inputmessages", "messages", "prompt", "prompttext", "input", "inputtext", "requestbody"),
    "answer": ("outputmessages", "choices", "completion", "answer", "outputtext", "output", "responsebody", "response"),
}
_TEXT_KEYS = ("messages", "choices", "message", "parts", "content", "text", "prompt", "input", "output")
_NO_TEXT = ("{}", "[]", "-")  # LiteLLM writes the first where it does not store prompts


def text_column(log: GatewayLog, name: str) -> pd.Series:
    """Each row's "prompt" or "answer" as the log has it, or NA. Chat and completion calls may use different columns."""
    chosen = log.chosen.get(name)
    found = pd.Series(index=log.rows.index, dtype="string[pyarrow]")
    for header in [chosen] if chosen else _headers(log.rows, name):
        found = found.fillna(log.rows[header].mask(log.rows[header].isin(_NO_TEXT)))
    return found


def text_headers(rows: pd.DataFrame) -> list[str]:
    return [header for header in rows.columns if isinstance(rows[header].dtype, pd.StringDtype)]


def _headers(rows: pd.DataFrame, name: str) -> list[str]:
    spellings = _SPELLINGS[name]
    ranks: dict[str, int] = {}
    for header in text_headers(rows):
        *outer, field = header.split(".")
        # OpenTelemetry has both `gen_ai.input.messages` and `gen_ai.output.messages`.
        word = normalize(outer[-1] + field if outer[-1:] in (["input"], ["output"]) else field)
        if word in spellings and not rows[header].dropna().str.isdecimal().all():  # such as `usage.input`
            ranks[header] = spellings.index(word)
    return sorted(ranks, key=ranks.__getitem__)


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.startswith(("[", "{")) else cell
    except (ValueError, RecursionError):
        return cell


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value if isinstance(value, list) else map(value.get, _TEXT_KEYS):
            yield from _strings(inner)


def plain_text(cell: str) -> str:
    """Without the JSON around it, where that is a request's or a response's."""
    return "\n".join(_strings(_parsed(cell))) or cell


def messages(cell: str) -> list[dict[str, str]]:
    """Each with its `role` and `content`. Empty unless the cell is a chat's."""
    value = _parsed(cell)
    turns = value.get("messages") if isinstance(value, dict) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        return []
    return [{"role": str(turn["role"]), "content": "\n".join(_strings(turn))} for turn in turns]
