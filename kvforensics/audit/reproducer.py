"""A reproducer's files. One may come from a stranger, so it is validated when read, and nothing in it is ever run."""

import json
import re
import shlex
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import kvforensics
from kvforensics.analysis.results import EngineRelease, Finding, JsonFields, Party
from kvforensics.analysis.views import terminal, wording
from kvforensics.audit import actions
from kvforensics.audit.api import endpoints, field_values, media
from kvforensics.audit.limits import LONGEST_PROMPT
from kvforensics.audit.requests import (
    ID_PATTERN,
    MAX_CONCURRENT,
    MEDIA,
    TENANTS,
    AuditReply,
    AuditRequest,
    Traffic,
    audit_id_in,
    tenant_of,
)
from kvforensics.errors import BadInput, warn
from kvforensics.events import delays
from kvforensics.report import document as doc
from kvforensics.report import to_markdown
from kvforensics.store import atomic_files
from kvforensics.text import counted, printable

SCHEMA = 2  # 1 had only completions, and none of the keys from "endpoint" on
NAME = "reproducer.json"
RESTARTED = "restarted"
WARM = "warm"
ONCE = "once"
CONFIRMATIONS = {
    RESTARTED: "They brought the fault about on an engine that had just started.",
    WARM: "They brought the fault about again on the engine that was audited, which had served others before.",
    ONCE: "The fault was seen once, and was not brought about again. It may be a race.",
}
_MAX_BYTES = 1 << 28
_MAX_SECONDS = 3600
_MAX_SHOWN = 120


@dataclass(frozen=True)
class EngineSetup(JsonFields):
    """What was audited."""

    engines: list[EngineRelease]
    commands: list[list[str]]
    model: str
    prefill: int  # how many servers
    answering: int

    @property
    def releases(self) -> str:
        return ", ".join(f"{release.engine} {release.version or ''}".rstrip() for release in self.engines)

    def blocks(self) -> list[doc.Block]:
        servers = f"{self.prefill} prefill and {self.answering} decode" if self.prefill else "one address"
        facts = [("Engine", self.releases or "unknown"), ("Model", self.model), ("Servers", servers)]
        commands = "\n".join(map(shlex.join, self.commands))
        flags = doc.CodeBlock(commands) if commands else doc.Paragraph("Its flags are not known.")
        return [doc.DefinitionList(facts), flags]


@dataclass(frozen=True)
class ReproducerSummary(JsonFields):
    path: str
    requests: int
    confirmed: str
    kind: str
    cause: str
    field: str | None  # that the cache key leaves out


class Reproducer(NamedTuple):
    traffic: Traffic
    engine: str | None


def _is_int_between(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _MAX_SECONDS


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_id(value: Any) -> bool:
    return _is_text(value) and bool(re.fullmatch(ID_PATTERN, value, re.ASCII)) and tenant_of(value) in TENANTS


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_name(value: Any) -> bool:
    return _is_text(value) and bool(re.fullmatch(r"[\w-]{1,128}", value, re.ASCII))


def _one_of(names: Collection[str]) -> tuple[Callable[[Any], bool], str]:
    return lambda value: _is_text(value) and value in names, f"one of: {', '.join(names)}"


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= LONGEST_PROMPT and all(map(_is_int_between(0, 2**31), value))
    return _is_text(value)


# The keys of a saved request. Each is a field of AuditRequest, except that "new" is its max_tokens.
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "id": (_is_id, f"like audit-acme-0000001, with one of {', '.join(TENANTS)}"),
    "new": (_is_int_between(-1, 2**40), "a whole number"),
    "salt": (_is_text, "text"),
    "samples": (_is_int_between(1, MAX_CONCURRENT), f"from 1 to {MAX_CONCURRENT}"),
    "adapter": (_is_text, "text"),
    "delay": (_is_seconds, f"from 0 to {_MAX_SECONDS} seconds"),
    "joins_after_chunks": (_is_int_between(1, 2**40), "a whole number above 0"),
    "abort_after_seconds": (_is_seconds, f"from 0 to {_MAX_SECONDS} seconds"),
    "abort_after_chunks": (_is_int_between(1, 2**40), "a whole number above 0"),
    "endpoint": _one_of(endpoints.BY_NAME),
    "fields": (
        lambda value: isinstance(value, dict) and field_values.is_harmless(value),
        "an object of numbers and plain words, with no field for a host, a file, a tool or a template",
    ),
    **dict.fromkeys(("stream", "logprobs", "beams", "abort_when_late"), (_is_flag, "true or false")),
    "prompts": (_is_int_between(1, MAX_CONCURRENT), f"from 1 to {MAX_CONCURRENT}"),
    "media": _one_of(MEDIA),
    "media_form": _one_of(media.FORMS),
    **dict.fromkeys(("media_seed", "media_id", "trial", "tested_field", "purpose"), (_is_text, "text")),
    "conversation": (_is_name, "a name of letters, digits and hyphens"),
    "action": _one_of(actions.NAMES),
    **dict.fromkeys(("adapter_version", "server", "variant"), (_is_int_between(0, 1000), "from 0 to 1000")),
    "after": (_is_id, "the id of an earlier request of its round"),
    "late": _one_of(delays.KINDS),
    "prompt": (_is_prompt, "text or a list of token ids"),
}
_REQUIRED_KEYS = ("id", "new", "prompt")


def _parse_request(saved: Any, where: str) -> AuditRequest:
    if not isinstance(saved, dict):
        raise BadInput(f"{where} is not an object")
    if unknown := sorted(saved.keys() - _KEYS.keys()):
        warn(printable(f"{where}: ignoring {', '.join(unknown)}; a request's keys are {', '.join(_KEYS)}"))
    fields = {key: saved[key] for key in _KEYS if saved.get(key) is not None}
    for key, (is_valid, expected) in _KEYS.items():
        if (key in fields or key in _REQUIRED_KEYS) and not is_valid(fields.get(key)):
            raise BadInput(f'{where}: "{key}" must be {expected}')
    if fields.get("action") in actions.ADAPTER_LOADS and not _is_name(fields.get("adapter")):  # it names a folder
        raise BadInput(f'{where}: "adapter" must be a name of letters, digits and hyphens')
    fields["max_tokens"] = fields.pop("new")
    return AuditRequest(**fields)


def _saved_request(reply: AuditReply) -> dict[str, Any]:
    fields = vars(reply.request)
    defaults = vars(AuditRequest("", 0))
    optional = {key: fields[key] for key in _KEYS if key not in _REQUIRED_KEYS and fields[key] != defaults[key]}
    return {"id": reply.request.id, "new": reply.request.max_tokens, **optional, "prompt": reply.prompt}


def load(path: Path) -> Reproducer:
    path = next((file for file in (path / NAME, path / "reproducer" / NAME) if file.is_file()), path)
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
    rounds = saved.get("rounds") if isinstance(saved, dict) else None
    if not isinstance(rounds, list) or not rounds:
        raise BadInput(f'{path} has no "rounds" of requests; {advice}')
    if saved.get("schema") not in (1, SCHEMA):
        raise BadInput(f'{path} does not have "schema": {SCHEMA} or below; if a later kvforensics wrote it, upgrade')
    traffic = []
    for number, requests in enumerate(rounds, 1):
        where = f"{path}, round {number}"
        if not isinstance(requests, list) or not 0 < len(requests) <= MAX_CONCURRENT:
            raise BadInput(f"{where}, is not a list of 1 to {MAX_CONCURRENT} requests")
        traffic.append([_parse_request(request, f"{where}, request {n}") for n, request in enumerate(requests, 1)])
    match saved.get("engines"):
        case [{"engine": str(engine)}, *_]:
            return Reproducer(traffic, engine)
    return Reproducer(traffic, None)


def save(
    folder: Path,
    rounds: list[list[AuditReply]],
    finding: Finding,
    confirmed: str,
    setup: EngineSetup,
    field: str | None = None,
) -> ReproducerSummary:
    saved = {
        "schema": SCHEMA,
        "kvforensics": kvforensics.__version__,
        **setup.to_dict(),
        "fault": {"kind": finding.kind, "cause": finding.cause},
        "confirmed": confirmed,
        "rounds": [list(map(_saved_request, replies)) for replies in rounds],
    }
    text = json.dumps(saved, indent=1) + "\n"
    readme = to_markdown.render(_readme(rounds, _without_outsiders(finding), confirmed, setup), {})
    atomic_files.write({folder / NAME: text.encode(), folder / "README.md": readme.encode()})
    return ReproducerSummary(str(folder), sum(map(len, rounds)), confirmed, finding.kind, finding.cause, field)


def _without_outsiders(value: Any) -> Any:
    """On a staging server, a finding may name another client's request."""
    if isinstance(value, Party):
        return value if audit_id_in(value.request) else Party("a request from outside the audit", None)
    if isinstance(value, list):
        return list(map(_without_outsiders, value))
    if isinstance(value, JsonFields):
        return replace(value, **{name: _without_outsiders(field) for name, field in vars(value).items()})  # type: ignore[type-var]
    return value


def _how_it_is_sent(request: AuditRequest) -> str:
    joins_after = counted(request.joins_after_chunks or 0, "chunk")
    remarks = {
        f"{request.action} {request.adapter or ''}".rstrip(): request.action,
        f"version {request.adapter_version}": request.action in actions.ADAPTER_LOADS,
        f"to {endpoints.BY_NAME[request.endpoint].path if request.endpoint else ''}": request.endpoint,
        f"with {textwrap.shorten(json.dumps(request.fields), _MAX_SHOWN)}": request.fields,
        f"{request.media} made from {request.media_seed}": request.media,
        f"in {request.media_form}": request.media_form,
        f"uuid {request.media_id}": request.media_id,
        f"in conversation {request.conversation}": request.conversation,
        f"{request.prompts} prompts": request.prompts > 1,
        "beam search": request.beams,
        f"once {request.after} has ended or is late": request.after,
        f"its {request.late} is held back": request.late,
        "hang up meanwhile": request.abort_when_late,
        f"{request.delay:g} s into its round": request.delay,
        f"once the round's first has streamed {joins_after}": request.joins_after_chunks,
        f"salt {request.salt}": request.salt,
        f"{request.samples} samples": request.samples > 1,
        f"adapter {request.adapter}": request.adapter and not request.action,
        f"hang up after {request.abort_after_seconds} s": request.abort_after_seconds is not None,
        f"stream, and hang up after {counted(request.abort_after_chunks or 0, 'chunk')}": request.abort_after_chunks,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def _readme(rounds: list[list[AuditReply]], finding: Finding, confirmed: str, setup: EngineSetup) -> doc.Document:
    rows: list[list[doc.Line]] = [
        [
            str(number),
            doc.Code(reply.request.id),
            f"{reply.prompt_tokens or reply.request.length:,}",
            f"{reply.request.max_tokens:,}",
            _how_it_is_sent(reply.request),
            f"{reply.outcome} (HTTP {reply.status})" if reply.status else reply.outcome,
        ]
        for number, replies in enumerate(rounds, 1)
        for reply in replies
    ]
    addresses = " --prefill URL --decode URL" if setup.prefill else ""
    commands = f"kvforensics audit --replay {NAME}{addresses} -o replay -- COMMAND..."
    if confirmed == RESTARTED and finding.witness:  # else only an audit can find it
        commands += "\nkvforensics compare capture replay/capture"
    requests: list[doc.Block] = [
        doc.Paragraph(
            f"A round is sent at once, after the one before it has ended, by default to /v1/completions. The prompts "
            f"are made up, and stand in {NAME}. {CONFIRMATIONS[confirmed]}"
        ),
        doc.Table(["Round", "Request", "Prompt tokens", "max_tokens", "Manner", "Result"], rows, "nwnntt"),
    ]
    sections = [
        doc.DocumentSection("What happened", [doc.CodeBlock("\n".join(terminal.finding_lines([finding])).rstrip())]),
        doc.DocumentSection("Set-up", setup.blocks()),
        doc.DocumentSection("Requests", requests),
        doc.DocumentSection("Replay", [doc.CodeBlock(commands)]),
    ]
    title = f"{wording.finding_title(finding)}, in {counted(len(rows), 'request')}"
    return doc.Document("Reproducer", title, [], sections, f"Written by kvforensics {kvforensics.__version__}.")
