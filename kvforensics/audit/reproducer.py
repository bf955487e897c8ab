"""A reproducer's files. One may come from a stranger, so it is checked as it is read, and nothing in it is ever run."""

import json
import math
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import kvforensics
from kvforensics.analysis.views import terminal, wording
from kvforensics.analysis.views.wording import counted
from kvforensics.audit.limits import LONGEST_PROMPT
from kvforensics.audit.requests import (
    MAX_AT_ONCE,
    TENANT_PATTERN,
    TENANTS,
    AuditReply,
    AuditRequest,
    Play,
    id_in,
    tenant_of,
)
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report import document as doc
from kvforensics.report import to_markdown
from kvforensics.store import atomic_files

SCHEMA = 1
NAME = "reproducer.json"
RESTARTED, WARM, ONCE = "restarted", "warm", "once"
CONFIRMATIONS = {
    RESTARTED: "They brought the fault about on an engine that had just started.",
    WARM: "They brought the fault about again on the engine that was audited, which had served others before.",
    ONCE: "The fault was seen once, and did not come again. It may be a race.",
}
_MAX_BYTES = 1 << 28
_MAX_SECONDS = 3600


class EngineSetup(NamedTuple):
    """What was audited."""

    engines: list[Record]
    commands: list[list[str]]
    model: str
    prefill: int  # servers
    answering: int


class Saved(NamedTuple):
    play: Play
    engine: str | None


def _whole(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and 0 <= value <= _MAX_SECONDS


def _is_id(value: Any) -> bool:
    return (
        isinstance(value, str) and bool(re.fullmatch(TENANT_PATTERN, value, re.ASCII)) and tenant_of(value) in TENANTS
    )


def _is_prompt(value: Any) -> bool:
    ids = isinstance(value, list) and len(value) <= LONGEST_PROMPT and all(map(_whole(0, 2**31), value))
    return ids or isinstance(value, str)


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "id": (_is_id, f"like audit-acme-0000001, with one of {', '.join(TENANTS)}"),
    "new": (_whole(-1, 2**40), "a whole number"),
    "salt": (lambda value: isinstance(value, str), "text"),
    "samples": (_whole(1, MAX_AT_ONCE), f"from 1 to {MAX_AT_ONCE}"),
    "adapter": (lambda value: isinstance(value, str), "text"),
    "delay": (_is_seconds, f"from 0 to {_MAX_SECONDS} seconds"),
    "joins_after_chunks": (_whole(1, 2**40), "a whole number above 0"),
    "abort_after_seconds": (_is_seconds, f"from 0 to {_MAX_SECONDS} seconds"),
    "abort_after_chunks": (_whole(1, 2**40), "a whole number above 0"),
    "prompt": (_is_prompt, "text or a list of token ids"),
}
_NEEDED = ("id", "new", "prompt")


def _ask(fields: Any, where: str) -> AuditRequest:
    if not isinstance(fields, dict):
        raise BadInput(f"{where} is not an object")
    given = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}
    for name, (is_right, wanted) in _FIELDS.items():
        if not is_right(given[name]) if name in given else name in _NEEDED:
            raise BadInput(f'{where}: "{name}" must be {wanted}')
    return AuditRequest(**given)


def load(path: Path) -> Saved:
    path = next((each for each in (path / NAME, path / "reproducer" / NAME) if each.is_file()), path)
    advice = f"give the {NAME} that an audit wrote"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise BadInput(f"{path} is over {_MAX_BYTES >> 20} MiB; {advice}")
        saved = json.loads(data)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; {advice}") from None
    except (ValueError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadInput(f"{path} is not JSON{place}; {advice}") from None
    if not isinstance(saved, dict) or not isinstance(rounds := saved.get("rounds"), list) or not rounds:
        raise BadInput(f'{path} has no "rounds" of requests; {advice}')
    if saved.get("schema") != SCHEMA:
        raise BadInput(f'{path} does not have "schema": {SCHEMA}; if a later kvforensics wrote it, upgrade')
    play = []
    for number, asks in enumerate(rounds, 1):
        if not isinstance(asks, list) or not 0 < len(asks) <= MAX_AT_ONCE:
            raise BadInput(f"{path}, round {number}, is not a list of 1 to {MAX_AT_ONCE} requests")
        play.append([_ask(each, f"{path}, round {number}, request {index}") for index, each in enumerate(asks, 1)])
    match saved.get("engines"):
        case [{"engine": str(engine)}, *_]:
            return Saved(play, engine)
    return Saved(play, None)


def _fields(reply: AuditReply) -> Record:
    plain = AuditRequest("", 0)
    given = {name: getattr(reply.ask, name) for name in _FIELDS if getattr(reply.ask, name) != getattr(plain, name)}
    return {"id": reply.ask.id, "new": reply.ask.new, **given, "prompt": reply.prompt}


def _public(value: Any) -> Any:
    """In staging, the writer may be another client's request."""
    if isinstance(value, list):
        return list(map(_public, value))
    if not isinstance(value, dict):
        return value
    if "request" in value and not id_in(value["request"]):
        return {"request": "a request from outside the audit", "tenant": None}
    return {name: _public(each) for name, each in value.items()}


def save(folder: Path, rounds: list[list[AuditReply]], finding: Record, confirmed: str, setting: EngineSetup) -> Record:
    """Returns what the audit's own results say of it."""
    fault = {"kind": finding["kind"], "cause": finding["cause"]}
    saved = {
        "schema": SCHEMA,
        "kvforensics": kvforensics.__version__,
        **setting._asdict(),
        "fault": fault,
        "confirmed": confirmed,
        "rounds": [list(map(_fields, each)) for each in rounds],
    }
    readme = to_markdown.render(_report(rounds, _public(finding), confirmed, setting), {})
    atomic_files.write(
        {folder / NAME: json.dumps(saved, indent=1).encode() + b"\n", folder / "README.md": readme.encode()}
    )
    return {"path": str(folder), "requests": sum(map(len, rounds)), "confirmed": confirmed, **fault}


def _manner(ask: AuditRequest) -> str:
    remarks = {
        f"{ask.delay:g} s into its round": ask.delay,
        f"once the round's first has streamed {counted(ask.joins_after_chunks or 0, 'chunk')}": ask.joins_after_chunks,
        f"salt {ask.salt}": ask.salt,
        f"{ask.samples} samples": ask.samples > 1,
        f"adapter {ask.adapter}": ask.adapter,
        f"hang up after {ask.abort_after_seconds} s": ask.abort_after_seconds is not None,
        f"stream, and hang up after {counted(ask.abort_after_chunks or 0, 'chunk')}": ask.abort_after_chunks,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def releases(setting: EngineSetup) -> str:
    return ", ".join(" ".join(filter(None, (each["engine"], each["version"]))) for each in setting.engines)


def set_up(setting: EngineSetup) -> list[doc.Block]:
    servers = f"{setting.prefill} prefill and {setting.answering} decode" if setting.prefill else "one address"
    answers = [("Engine", releases(setting) or "unknown"), ("Model", setting.model), ("Servers", servers)]
    commands = "\n".join(map(shlex.join, setting.commands))
    return [
        doc.DefinitionList(answers),
        doc.CodeBlock(commands) if commands else doc.Paragraph("Its flags are not known."),
    ]


def _report(rounds: list[list[AuditReply]], finding: Record, confirmed: str, setting: EngineSetup) -> doc.Document:
    rows: list[list[doc.Line]] = [
        [
            str(number),
            doc.Code(reply.ask.id),
            f"{reply.prompt_tokens or reply.ask.length:,}",
            f"{reply.ask.new:,}",
            _manner(reply.ask),
            reply.outcome + f" (HTTP {reply.status})" * bool(reply.status),
        ]
        for number, each in enumerate(rounds, 1)
        for reply in each
    ]
    addresses = " --prefill URL --decode URL" * bool(setting.prefill)
    commands = [f"kvforensics audit --replay {NAME}{addresses} -o replay -- COMMAND..."]
    commands += ["kvforensics compare capture replay/capture"] * (confirmed == RESTARTED)
    requests: list[doc.Block] = [
        doc.Paragraph(
            f"A round is sent at once to /v1/completions, after the one before it has ended. The prompts are made up, "
            f"and stand in {NAME}. {CONFIRMATIONS[confirmed]}"
        ),
        doc.Table(["Round", "Request", "Prompt tokens", "max_tokens", "Manner", "Result"], rows, "nwnntt"),
    ]
    sections = [
        doc.DocumentSection("What happened", [doc.CodeBlock("\n".join(terminal.finding_lines([finding])).rstrip())]),
        doc.DocumentSection("Set-up", set_up(setting)),
        doc.DocumentSection("Requests", requests),
        doc.DocumentSection("Replay", [doc.CodeBlock("\n".join(commands))]),
    ]
    size = counted(len(rows), "request")
    colophon = f"Written by kvforensics {kvforensics.__version__}."
    return doc.Document("Reproducer", f"{wording.finding_title(finding)}, in {size}", [], sections, colophon)
