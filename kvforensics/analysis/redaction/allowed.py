"""All that a redacted copy may hold. A kind of event, a field or a value that is not listed here is left out."""

import re
from collections.abc import Callable

from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.analysis.views.wording import HAZARDS
from kvforensics.check.checkpoint import WITHOUT_STAMPS
from kvforensics.check.results import CAUSES, KINDS
from kvforensics.check.saved_findings import WITNESS_ROLES
from kvforensics.events.gpus import NO_ANSWER, bare_uuid
from kvforensics.events.model import Kind, Record
from kvforensics.store.reader import NOT_CLOSED

CUT_DOWN = "this is a redacted extract: other requests and events were left out, and it clears nobody"
UNREAD = "some of the original was missing, damaged or altered"

# Beside its source, step and time. `numbers` never stands for tokens here, and no kind has a `blob`.
FIELDS: dict[int, list[str]] = {
    kind: fields.split()
    for kinds, fields in {
        (Kind.CAPTURE, Kind.SOURCE, Kind.CLOSE, Kind.DEVICE): "",
        (Kind.POOL,): "pool",
        (Kind.REQUEST,): "request stop ref",
        (Kind.TOKENS,): "request at digests",
        (Kind.END, Kind.REJECT): "request",
        (Kind.HAZARD,): "request pool",
        (Kind.ALLOC, Kind.SHARE, Kind.RELEASE, Kind.FREE, Kind.SCRUB, Kind.TRANSFER_START): "request pool runs",
        (Kind.GROW,): "pool runs numbers",
        (Kind.WRITE,): "request pool at runs",
        (Kind.TABLE,): "request pool at ref runs",
        (Kind.READ,): "request pool at stop ref",
        (Kind.DECODE,): "pool stop ref numbers digests",
        (Kind.COPY, Kind.OVERLAY): "request pool ref runs numbers",
        (Kind.FINGERPRINT,): "pool runs digests",
        (Kind.NAN, Kind.GAP): "pool runs",
        (Kind.SKIPPED,): "pool stop",
        (Kind.SEND,): "request pool at stop ref runs",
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


def _count(value: object, _: Pseudonyms) -> object:
    return value if type(value) is int else None


def _flag(value: object, _: Pseudonyms) -> object:
    return bool(value)


def _shape(value: object, _: Pseudonyms) -> object:
    return value if isinstance(value, list) and all(type(each) is int for each in value) else None


def _roles(value: object, _: Pseudonyms) -> object:
    return value if isinstance(value, list) and all(each in WITNESS_ROLES for each in value) else None


def _pseudonym(noun: str) -> _Rule:
    return lambda value, pseudonyms: pseudonyms.name(noun, value)


def _matching(pattern: str, otherwise: _Rule = lambda value, pseudonyms: None) -> _Rule:
    whole = re.compile(pattern, re.ASCII).fullmatch
    return lambda value, pseudonyms: value if isinstance(value, str) and whole(value) else otherwise(value, pseudonyms)


_RELEASE = r"\d{1,3}(\.\d{1,3}){1,2}((a|b|rc)\d{1,3})?(\.post\d{1,3})?(\.dev\d{1,8})?"
_BUILD = r"\+(cpu|cu\d{3}|rocm\d\.\d|g[0-9a-f]{7,12})"


def _version(value: object, _: Pseudonyms) -> object:
    """A private build's label often names its maker."""
    match = re.match(rf"{_RELEASE}({_BUILD}(?!\w)|(?=\+|$))", str(value), re.ASCII)
    return match[0] if match else None


# A reason may quote anything, so it is replaced by the first of our own whose pattern it has.
_REASONS = {
    CUT_DOWN: "redacted extract",
    UNREAD: "of the original was missing",
    NOT_CLOSED: "capture was not closed",
    WITHOUT_STAMPS: "--keep is too small",
    "summaries of findings were dropped to stay within --keep": "summaries of findings were dropped",
    "the collector fell behind, and events were dropped": "collector (fell|had fallen) behind",
    "the engine stopped with requests in flight": "engine stopped with",
    "an engine was still running when the command ended": "still running when",
    "the engine raised an exception": "engine raised",
    "a hook of the recorder failed": "hook .*failed|could not be (recorded|loaded)",
    "the engine's release or mode is not supported": "not (modelled|supported|known|read)|is unknown|beam search",
}
_WITHHELD = "something went unrecorded; the reason is withheld"


def _reason(value: object, _: Pseudonyms) -> object:
    return next((ours for ours, pattern in _REASONS.items() if re.search(pattern, str(value))), _WITHHELD)


def _gpu(value: object, pseudonyms: Pseudonyms) -> object:
    return pseudonyms.name("gpu", bare_uuid(value))


_DEVICE = {
    "uuid": _gpu,
    "name": _matching(r"(NVIDIA|Tesla|Quadro|GRID) [\w -]{1,40}( MIG [\dcg.]{2,8}gb)?", _pseudonym("model")),
    "driver": _matching(r"\d{3}(\.\d{1,3}){1,2}", _pseudonym("driver")),
}


def _devices(value: object, pseudonyms: Pseudonyms) -> object:
    listed = value if isinstance(value, list) else []
    return [_apply(_DEVICE, each, pseudonyms) for each in listed if isinstance(each, dict)]


_POOL_WORD = "(kv|prefill|decode|full|attention|sliding|window|latent|state|host|gpu|cpu)"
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
        **dict.fromkeys(("memory_used", "memory_total", "ecc_corrected", "ecc_uncorrected"), _count),
        **dict.fromkeys(("processes", "other_processes"), _count),
    },
    Kind.SOURCE: {
        "engine": _matching("vllm|sglang|transformers|import|Recorder", _pseudonym("engine")),
        "version": _version,
        "torch": _version,
        "server": _pseudonym("server"),
        **dict.fromkeys(("rank", "ranks"), _count),
    },
    Kind.POOL: {
        "name": _matching(rf"{_POOL_WORD}(-({_POOL_WORD}\d?|(dp|pp|tp)?\d{{1,3}})){{0,7}}", _pseudonym("pool")),
        "dtype": _matching(r"b?float(16|32|64)|float8_e(4m3fn|5m2)(uz|fnuz)?|u?int(8|16|32)"),
        "shape": _shape,
        "gpu": _gpu,
        **dict.fromkeys(("slots", "page", "usable_slots", "context_length"), _count),
        **dict.fromkeys(("ring", "recurrent", "warm"), _flag),
    },
    Kind.REQUEST: {
        "client_id": _pseudonym("request"),
        "tenant": _pseudonym("tenant"),
        "salt": _pseudonym("salt"),
        "response": _pseudonym("response"),
        **dict.fromkeys(("opaque", "after_gap", "remote"), _flag),
    },
    Kind.FINDING: {
        "kind": _matching("|".join(KINDS)),
        "cause": _matching("|".join(CAUSES)),
        "roles": _roles,
        "moments": _shape,
        **dict.fromkeys(("row", "segment"), _count),
    },
    Kind.COPY: {"replicated": _flag},
    Kind.TRANSFER_START: {**_TRANSFER, "abandoned": _flag},
    Kind.TRANSFER_END: _TRANSFER,
    Kind.SEND: {**_TRANSFER, "position": _count},
    Kind.RECEIVE: {
        **_TRANSFER,
        **dict.fromkeys(("position", "receivers", "vouched"), _count),
        **dict.fromkeys(("sliced", "stored"), _flag),
    },
    Kind.PARCEL: {**_TRANSFER, "position": _count, "receipts": _count},
    Kind.CHECKPOINT: {"lost": _flag},
    Kind.CARRIED: {"status": _STATUS, "in_gap": _flag, "kept": _flag, "was_read": _flag},
    Kind.HOLDING: {**dict.fromkeys(("first", "stop", "row", "dirty_from", "origin"), _count), "discarded": _flag},
    Kind.HAZARD: {"kind": _matching("|".join(HAZARDS), _pseudonym("hazard"))},
    Kind.END: {"status": _STATUS},
    Kind.GAP: {"why": _reason, "lasting": _flag},
    Kind.CLOSE: {"why": _reason, "left_running": _flag},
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
        allowed["senders"] = [_sender(each, pseudonyms) for each in real["senders"]]
    return allowed


def _sender(real: Record, pseudonyms: Pseudonyms) -> Record:
    """A tenant, or the ids of a request that has none."""
    return info(Kind.REQUEST, real, pseudonyms) if "name" in real else _apply(_INFO[Kind.REQUEST], real, pseudonyms)
