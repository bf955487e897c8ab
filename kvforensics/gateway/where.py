"""Conditions over a log's columns. Python's parser reads them; nothing is ever executed."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kvforensics.errors import BadInput
from kvforensics.gateway import values
from kvforensics.gateway.columns import NAMES, find_header, quote_all
from kvforensics.gateway.log import GatewayLog

MAX_LENGTH = 20_000
_EXAMPLE = "write it like: prompt_tokens > 681280 and model in ('a', 'b') and time >= '2026-08-27'"
_TOKENS = re.compile(
    r"""(?P<text>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<word>[^\W\d][\w.]*)|[<>!=]?=|\#"""
)
_KEYWORDS = {"and": "and", "or": "or", "not": "not", "in": "in", "true": "True", "false": "False"}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_IDS = ("gateway_id", "request", "tenant")


class _Value(NamedTuple):
    """`kind` is number, time (in seconds), text (a column) or quoted (a constant)."""

    kind: str
    cells: Any


def select(log: GatewayLog, condition: str, notes: list[str], time_zone: str | None = None) -> pd.Series:
    """For each row true, false, or NA if a cell that the condition needs is empty or not a number."""
    if len(condition) > MAX_LENGTH:
        raise BadInput(f"the condition is longer than the limit of {MAX_LENGTH:,} characters; shorten it")
    evaluator = _Evaluator(log, notes, time_zone)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_TOKENS.sub(evaluator.translate, condition).replace("\n", " ").strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadInput(f"cannot read the condition {condition[:200]!r}; {_EXAMPLE}") from None
    try:
        return evaluator.evaluate(tree.body)
    except (SyntaxError, RecursionError, OverflowError):
        raise BadInput(f"cannot read the condition {condition[:200]!r}; {_EXAMPLE}") from None


class _Evaluator:
    def __init__(self, log: GatewayLog, notes: list[str], time_zone: str | None) -> None:
        self._log = log
        self._rows = log.rows
        self._notes = notes
        self._time_zone = time_zone
        self._names: dict[str, str] = {}  # placeholder -> column name

    def translate(self, match: re.Match[str]) -> str:
        """Names become placeholders, so that a column may be called `class`, `usage.cached` or `Model name`."""
        word = (match["word"] or "").lower()
        if word in _KEYWORDS:
            return _KEYWORDS[word]
        name = match["word"] or match["quoted"]
        if name is None:
            # Python would drop all after a `#`.
            return {"=": "==", "#": "?"}.get(match[0], match[0])
        placeholder = f"_{len(self._names)}"
        self._names[placeholder] = name
        return f" {placeholder} "

    def evaluate(self, node: ast.expr) -> pd.Series:
        match node:
            case ast.Constant(bool(constant)):
                return pd.Series(constant, self._rows.index, "boolean")
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.evaluate(operand)
            case ast.BoolOp(op, parts):
                return reduce(operator.and_ if isinstance(op, ast.And) else operator.or_, map(self.evaluate, parts))
            case ast.Compare(left, ops, rights):
                return reduce(operator.and_, map(self._compare, [left, *rights], ops, rights))
        raise SyntaxError

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> pd.Series:
        if isinstance(op, ast.In | ast.NotIn):
            members = right.elts if isinstance(right, ast.Tuple | ast.List) and right.elts else [right]
            found: pd.Series = reduce(operator.or_, (self._compare(left, ast.Eq(), member) for member in members))
            return found if isinstance(op, ast.In) else ~found
        if type(op) not in _OPERATORS:
            raise SyntaxError
        sides = self._value(left), self._value(right)
        kinds = {side.kind for side in sides}
        if kinds == {"time", "number"}:  # 2026-10-27 is a subtraction
            raise BadInput("a time is compared with a number; put the time in quotes, as in time >= '2026-08-27'")
        if kinds <= {"text", "quoted"} and isinstance(op, ast.Eq | ast.NotEq):
            cells = self._text_operands(*sides)
        else:
            cells = [self._number(side, "time" in kinds) for side in sides]
        return pd.Series(_OPERATORS[type(op)](*cells), self._rows.index, "boolean")

    def _text_operands(self, *sides: _Value) -> list[Any]:
        quoted, column = sorted(sides, key=lambda side: side.kind)
        if (quoted.kind, column.kind) == ("quoted", "text"):
            if quoted.cells.lower() in ("true", "false"):  # spreadsheets, JSON and Python each have their own case
                return [quoted.cells.lower(), column.cells.str.lower()]
            if not (column.cells == quoted.cells).any():
                self._notes.append(f"no row has {quoted.cells!r} in column {column.cells.name!r}; check its spelling")
        return [quoted.cells, column.cells]

    def _number(self, value: _Value, as_time: bool = False) -> Any:
        if value.kind == "quoted":
            if not as_time:
                raise BadInput(f"{value.cells!r} is text, where the condition needs a number; leave out the quotes")
            return values.moment(value.cells, self._time_zone)
        if value.kind != "text":
            return value.cells
        if value.cells.name in _IDS:
            raise BadInput(f"{value.cells.name} is text, and is compared by ==, != or in; put the value in quotes")
        text = values.non_empty(value.cells)
        numbers = values.parse_numbers(text)
        if not_numbers := int(numbers.isna().sum()):
            self._notes.append(
                f"cells of column {text.name!r} that are no plain number, and decide nothing: {not_numbers:,}"
            )
        return numbers.astype("Float64").reindex(self._rows.index)

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(bool() | str() as constant):
                return _Value("quoted", str(constant).encode(errors="backslashreplace").decode())
            case ast.Constant(int() | float() as number):
                return _Value("number", np.float64(number))
            case ast.Name(placeholder) if placeholder in self._names:
                return self._column(self._names[placeholder])
            case ast.UnaryOp(ast.USub(), operand):
                return _Value("number", -self._number(self._value(operand)))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                sides = self._value(left), self._value(right)
                with np.errstate(all="ignore"):
                    result = _OPERATORS[type(op)](*map(self._number, sides))
                return _Value("time" if [side.kind for side in sides].count("time") == 1 else "number", result)
        raise SyntaxError

    def _column(self, word: str) -> _Value:
        ours = {header: name for name, header in self._log.sources.items()}
        known = list(dict.fromkeys([*self._rows.columns, *ours]))
        if word in NAMES:
            self._log.require(word)
        header = find_header(word, list(self._rows.columns)) or find_header(word, list(ours))
        if header is None:
            raise BadInput(f"the log has no column {word!r}; put text in quotes, or name one of {quote_all(known)}")
        name = header if header in self._rows else ours[header]
        if name in ("time", "ended"):
            return _Value("time", values.seconds(self._rows[name]).astype("Float64"))
        if name in ("prompt_tokens", "output_tokens"):
            return _Value("number", self._rows[name].astype("Float64"))
        return _Value("text", self._rows[name])
