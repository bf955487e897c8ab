"""All that a redacted copy may hold. A kind of event, a field or a value that is not listed here is left out."""

import re
from collections.abc import Callable

from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.check.causes import CAUSES
from kvforensics.check.results import KINDS
from kvforensics.check.saved_findings import WITNESS_ROLES
from kvforensics.events import guard
from kvforensics.events.gap_reasons import read_gap, redacted_sentence
from kvforensics.events.gpus import NO_ANSWER, bare_uuid
from kvforensics.events.model import Kind, Record
from kvforensics.events.settings import GUARD_POLICIES

# The fields that are copied besides source, step and time. None of these `numbers` are tokens, and no `blob` is copied.
FIELDS: dict[int, list[str]] = {
    kind: fields.split()
    for kinds, fields in {
        (Kind.CAPTURE, Kind.SOURCE, Kind.CLOSE, Kind.DEVICE): "",
        (Kind.POOL,): "pool",
        (Kind.REQUEST,): "request stop ref",
        (Kind.TOKENS,): "request at digests",
        (Kind.END, Kind.REJECT): "request",
        (Kind.HAZARD,): "request pool",
        (Kind.OUTPUT,): "request at stop",
        (Kind.ALLOC, Kind.SHARE, Kind.RELEASE, Kind.FREE, Kind.SCRUB, Kind.TRANSFER_START): "request pool runs",
        (Kind.GROW,): "pool runs numbers",
        (Kind.WRITE,): "request pool at runs",
        (Kind.TABLE,): "request pool at ref runs",
        (Kind.REGAINED,): "request pool at ref runs digests",
        (Kind.SAVED,): "request pool at stop ref digests",
        (Kind.READ,): "request pool at stop ref",
        (Kind.DECODE,): "pool stop ref numbers digests",
        (Kind.COPY, Kind.OVERLAY): "request pool ref runs numbers",
        (Kind.FINGERPRINT,): "pool runs digests",
        (Kind.NAN, Kind.GAP): "pool runs",
        (Kind.SKIPPED,): "pool stop",
        (Kind.SEND,): "request pool at stop ref runs digests",
        (Kind.RECEIVE,): "request pool at stop runs digests",
        (Kind.TRANSFER_END, Kind.BOUNDARY): "ref",
        (Kind.CHECKPOINT,): "",
        (Kind.PAST, Kind.PARCEL): "request at stop ref",
        (Kind.ORIGIN,): "stop ref numbers",
        (Kind.CARRIED, Kind.HOLDING, Kind.ROW): "request pool at stop ref runs numbers",
        (Kind.COLUMN,): "pool stop ref numbers digests",
        (Kind.SENDERS,): "stop numbers digests",
        (Kind.FINDING,): "request pool stop ref numbers",
        (Kind.EXPOSED,): "stop runs numbers digests",
    }.items()
    for kind in kinds
}

_Rule = Callable[[object, Pseudonyms], object]  # gives what may be stored, or None


def _integer(value: object, _: Pseudonyms) -> object:
    return value if type(value) is int else None


def _flag(value: object, _: Pseudonyms) -> object:
    return bool(value)


def _integers(value: object, _: Pseudonyms) -> object:
    return value if isinstance(value, list) and all(type(item) is int for item in value) else None


def _roles(value: object, _: Pseudonyms) -> object:
    return value if isinstance(value, list) and all(role in WITNESS_ROLES for role in value) else None


def _pseudonym(noun: str) -> _Rule:
    return lambda value, pseudonyms: pseudonyms.name(noun, value)


def _matching(pattern: str, otherwise: _Rule = lambda value, pseudonyms: None) -> _Rule:
    whole = re.compile(pattern, re.ASCII).fullmatch
    return lambda value, pseudonyms: value if isinstance(value, str) and whole(value) else otherwise(value, pseudonyms)


_RELEASE = r"\d{1,3}(\.\d{1,3}){1,2}((a|b|rc)\d{1,3})?(\.post\d{1,3})?(\.dev\d{1,8})?"
_BUILD = r"\+(cpu|cu\d{3}|rocm\d\.\d|g[0-9a-f]{7,12})"


def _version(value: object, _: Pseudonyms) -> object:
    """The release, without any local label that is not a well-known build: a private one often names its maker."""
    match = re.match(rf"{_RELEASE}({_BUILD}(?!\w)|(?=\+|$))", str(value), re.ASCII)
    return match[0] if match else None


def _gpu(value: object, pseudonyms: Pseudonyms) -> object:
    return pseudonyms.name("gpu", bare_uuid(value))


_DEVICE = {
    "uuid": _gpu,
    "name": _matching(r"(NVIDIA|Tesla|Quadro|GRID) [\w -]{1,40}( MIG [\dcg.]{2,8}gb)?", _pseudonym("model")),
    "driver": _matching(r"\d{3}(\.\d{1,3}){1,2}", _pseudonym("driver")),
}


def _devices(value: object, pseudonyms: Pseudonyms) -> object:
    listed = value if isinstance(value, list) else []
    return [_apply(_DEVICE, device, pseudonyms) for device in listed if isinstance(device, dict)]


_POOL_WORD = (
    "(kv|prefill|decode|full|attention|sliding|window|latent|state|host|gpu|cpu|media|token|ring|chunked|compressor)"
)
_STATUS = _matching("finished|aborted|rejected|open|cut short", lambda value, pseudonyms: "unknown")
_TRANSFER = {"transfer": _pseudonym("transfer")}
_INFO: dict[int, dict[str, _Rule]] = {
    Kind.CAPTURE: {
        "kvforensics": _version,
        "origin": _matching("capture|import|Recorder"),
        "tensors": _matching("none", lambda value, pseudonyms: "fingerprints"),
        "devices": _devices,
        "findings_only": _flag,
    },
    Kind.DEVICE: {
        **_DEVICE,
        "parent": _gpu,
        "sampler": _pseudonym("sampler"),
        "mig": _flag,
        "ecc_counter": _matching("volatile|aggregate"),
        "error": _matching(f"{NO_ANSWER}|GPU is lost|GPU requires restart", lambda value, pseudonyms: "withheld"),
        **dict.fromkeys(("memory_used", "memory_total", "ecc_corrected", "ecc_uncorrected"), _integer),
        **dict.fromkeys(("processes", "other_processes"), _integer),
    },
    Kind.SOURCE: {
        "engine": _matching("vllm|sglang|transformers|import|Recorder", _pseudonym("engine")),
        "version": _version,
        "torch": _version,
        "server": _pseudonym("server"),
        "guard": _matching("|".join(GUARD_POLICIES)),
        **dict.fromkeys(("rank", "ranks"), _integer),
    },
    Kind.POOL: {
        "name": _matching(rf"{_POOL_WORD}(-({_POOL_WORD}\d{{0,3}}|(dp|pp|tp)?\d{{1,3}})){{0,7}}", _pseudonym("pool")),
        "dtype": _matching(r"b?float(16|32|64)|float8_e(4m3fn|5m2)(uz|fnuz)?|u?int(8|16|32)"),
        "shape": _integers,
        "position_shard": _integers,
        "store": _matching(r"[0-9 /-]*", _pseudonym("pool")),
        "gpu": _gpu,
        **dict.fromkeys(("slots", "page", "usable_slots", "context_length"), _integer),
        **dict.fromkeys(("ring", "recurrent", "first_token", "warm"), _flag),
    },
    Kind.REQUEST: {
        "client_id": _pseudonym("request"),
        "tenant": _pseudonym("tenant"),
        "salt": _pseudonym("salt"),
        "response": _pseudonym("response"),
        "run": _pseudonym("run"),
        **dict.fromkeys(("opaque", "after_gap", "remote"), _flag),
    },
    Kind.FINDING: {
        "kind": _matching("|".join(KINDS)),
        "cause": _matching("|".join(CAUSES)),
        "roles": _roles,
        "moments": _integers,
        **dict.fromkeys(("row", "segment"), _integer),
    },
    Kind.COPY: {"replicated": _flag},
    Kind.TRANSFER_START: {**_TRANSFER, "abandoned": _flag, "external": _flag},
    Kind.TRANSFER_END: _TRANSFER,
    Kind.SEND: {**_TRANSFER, "position": _integer, "offered": _flag},
    Kind.RECEIVE: {
        **_TRANSFER,
        **dict.fromkeys(("position", "receivers", "vouched", "parts"), _integer),
        **dict.fromkeys(("sliced", "stored", "external", "unmatched", "part", "unchanged"), _flag),
    },
    Kind.SAVED: {**_TRANSFER, "repeated": _flag},
    Kind.PARCEL: {**_TRANSFER, "position": _integer, "receipts": _integer},
    Kind.CHECKPOINT: {"lost": _flag},
    Kind.CARRIED: {
        "status": _STATUS,
        **dict.fromkeys(("in_gap", "kept", "was_read", "sent_taint", "unwatched"), _flag),
    },
    Kind.OUTPUT: {
        "outcome": _matching(f"{guard.STOPPED}|{guard.UNCHECKED}", lambda value, pseudonyms: "unknown"),
        "reason": _matching("|".join((*guard.REASONS, guard.UNGUARDED)), lambda value, pseudonyms: "unknown"),
        "contained": _flag,
    },
    Kind.HOLDING: {**dict.fromkeys(("first", "stop", "row", "dirty_from", "origin"), _integer), "discarded": _flag},
    Kind.HAZARD: {"kind": _matching("|".join(HAZARDS), _pseudonym("hazard"))},
    Kind.END: {"status": _STATUS},
    Kind.GAP: {"lasting": _flag},
    Kind.CLOSE: {"left_running": _flag},
}


def _apply(rules: dict[str, _Rule], real: Record, pseudonyms: Pseudonyms) -> Record:
    values = {key: rule(real[key], pseudonyms) for key, rule in rules.items() if real.get(key) is not None}
    return {key: value for key, value in values.items() if value is not None}


def info(kind: int, real: Record, pseudonyms: Pseudonyms) -> Record:
    allowed = _apply(_INFO.get(kind, {}), real, pseudonyms)
    if kind == Kind.REQUEST:
        allowed["name"] = pseudonyms.name("sequence" if "client_id" in allowed else "request", real["name"])
    elif kind == Kind.CAPTURE:
        allowed |= {"tokens": False, "redacted": True}
    elif kind == Kind.SENDERS:
        allowed["senders"] = [_sender(sender, pseudonyms) for sender in real["senders"]]
    elif kind in (Kind.GAP, Kind.CLOSE) and real.get("why") is not None:
        allowed = {"why": redacted_sentence(read_gap(real)), **allowed}
    return allowed


def _sender(real: Record, pseudonyms: Pseudonyms) -> Record:
    """A tenant, or the ids of a request that has none."""
    return info(Kind.REQUEST, real, pseudonyms) if "name" in real else _apply(_INFO[Kind.REQUEST], real, pseudonyms)
