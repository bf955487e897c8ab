"""Why something went unrecorded. A stored gap has the sentence under `why`, and a code under `reason`."""

import enum
import re
from collections.abc import Mapping
from typing import Any, NamedTuple


@enum.unique
class GapReason(enum.Enum):
    """The value is the sentence. The name, in lower case, is stored in captures, so do not change it."""

    # The probe
    HOOK_FAILED = "the hook on {method} failed ({error})"
    ENGINE_RAISED = "the engine raised {error} in {method}"
    LAST_STEP_FAILED = "the last step could not be recorded ({error})"
    STEP_UNREADABLE = "a step could not be recorded ({error})"
    EVENT_REFUSED = "a {event} event was refused: {cause}"
    COLLECTOR_BEHIND = "the collector fell behind, and events were dropped"
    JOINED_LATE = "the engine served unrecorded before it joined a recording"
    RECORDING_PAUSED = "the engine went unrecorded between a stop and a start"
    COLLECTOR_GONE = "the engine went unrecorded while its collector was gone"
    RECORDING_FAILED = "the engine went unrecorded after its recording had failed"
    TABLE_COPY_FULL = "a batch's block tables did not fit the probe's copy of them; raise {variable}"
    STEP_OVERRUN = "a step's block tables were longer, or changed in more places, than there was room to report"
    STEP_IN_GRAPH_CAPTURE = "a step was captured in a CUDA graph, where the probe does nothing"

    # Any adapter
    ADAPTER_NOT_LOADED = "the adapter for {module} could not be loaded ({error})"
    HOOKS_NOT_ATTACHED = "{engine} {version} could not be hooked ({error})"
    RELEASE_UNSUPPORTED = "{engine} {version} is not supported, as {method} has changed; use {tested_versions}"
    SETUP_UNKNOWN = "this set-up of {engine} is unknown ({error})"
    MODE_UNMODELLED = "{engine} runs with {mode}, which is not modelled"

    # Transformers
    TENSOR_PARALLELISM = "tensor parallelism in Transformers is not modelled: each rank is checked by itself"

    # vLLM
    BACKEND_UNKNOWN = "how the attention backend {backend} uses its block table is not known"
    PAGE_LAYOUT_UNKNOWN = "how {owner} lays out a page is not known"
    SCHEDULER_UNRECORDED = "a vLLM worker's scheduler is not recorded: it runs outside `capture`, or has said why not"
    WORKER_UNRECORDED = "a vLLM worker went unrecorded while its scheduler was"
    SCHEDULER_EVENTS_LOST = "some of the scheduler's claims went unrecorded"

    # SGLang
    BEAM_SEARCH = "a step had several sequences for one request, as in a beam search"
    BACKEND_TABLE_UNREAD = "{backend} takes a copy of the block table, which is not read"
    LOCAL_TABLE_UNREAD = "local attention, and a window over a tree of drafts, have block tables that are not read"
    WINDOW_TABLE_UNREAD = "this attention backend's table for the sliding window is not read"
    DEQUANTISED_CACHE_UNREAD = "FlashInfer attends over a dequantised copy of the cache, which is not read"
    DECODE_GRAPH_UNREAD = "a CUDA graph was captured unseen, so its block table is not read"
    PREFILL_GRAPH_UNREAD = "a prefill graph of {backend} has a block table that is not read"
    GRAPH_RUNNER_UNREAD = "a step ran in a graph runner whose inputs and block table are not read"
    METADATA_STALE = "a step kept its block table where it is not read, as a full prefill graph does"

    # The collector
    LAST_EVENTS_DROPPED = "the engine's last events were dropped, as the collector had fallen behind"
    ENGINE_STOPPED = "the engine stopped with {requests} in flight, cut short"
    RECORDING_STOPPED = "recording was stopped with {requests} in flight, cut short"
    OUTLIVED_COMMAND = "an engine was still running when the command ended"
    OUTLIVED_COLLECTOR = "an engine was still running when its collector ended"
    SNAPSHOT = "this is a snapshot of one step, with no record of who wrote the KV"
    IMPORT_CUT_OFF = "the file ends in the middle of line {line}"
    SUMMARIES_DROPPED = (
        "summaries of findings were dropped to stay within --keep: {dropped:,} in all, "
        "{across_tenants:,} of them across tenants. Such a finding shows only while its segment is here"
    )

    # The checker
    CHECKPOINT_TOO_SMALL = "--keep is too small to carry the pools' stamps from one segment to the next"
    NOT_WRITTEN = "what came just before could not be written, as the disk was full or failed"
    UNSEEN_RECEIVER = "a transfer sent less than its receiver had reserved, and that receiver is not in this capture"

    # The stored files
    NOT_CLOSED = "the capture was not closed: its collector was killed, ran out of disk, or is still recording"
    STILL_RECORDING = "the capture was not closed: it is still recording"
    SEGMENTS_MISSING = "segments from the middle of the recording are not here: they were rotated away, or left out"
    LAST_SEGMENTS_MISSING = "the last segments are in the manifest, but not here"
    NOTHING_WRITTEN = "a later run of the recorder wrote no segment: the disk was full, or its collector was killed"
    NOT_RECORDING = "the recording had stopped, and the engine went on"
    NO_ENGINE = (
        "no supported engine ran in the command. Supported: vLLM, SGLang, Transformers' continuous batching "
        "(`generate_batch`, `transformers serve --continuous-batching`) and `kvforensics.Recorder`, in a Python "
        "started without -I, -E or -S"
    )

    # A redacted copy
    REDACTED_EXTRACT = "this is a redacted extract: other requests and events were left out, and it clears nobody"
    ORIGINAL_DAMAGED = "some of the original was missing, damaged or altered"

    def message(self, **details: object) -> "GapMessage":
        return GapMessage(self.value.format(**details), self)


class GapMessage(str):
    """A gap's sentence that carries its reason, so that it can be passed on and shown like any other string."""

    reason: GapReason | None

    def __new__(cls, sentence: str, reason: GapReason | None = None) -> "GapMessage":
        message = super().__new__(cls, sentence)
        message.reason = reason
        return message

    def __add__(self, remark: str) -> "GapMessage":
        return GapMessage(f"{self}{remark}", self.reason)


def reason_of(why: str | None) -> GapReason | None:
    """None for a gap from before format 6, from a redacted copy, or in a runtime's own words."""
    return why.reason if isinstance(why, GapMessage) else None


def gap_info(why: str, **more: object) -> dict[str, Any]:
    """The `info` of a GAP or CLOSE event."""
    info = {"why": str(why), **more}
    if reason := reason_of(why):
        info["reason"] = reason.name.lower()
    return info


def read_gap(info: Mapping[str, Any]) -> GapMessage:
    """The inverse of `gap_info`. A code from a later release reads as none."""
    return GapMessage(info["why"], GapReason.__members__.get(str(info.get("reason")).upper()))


class _Redaction(NamedTuple):
    sentence: str
    pattern: str  # recognises these reasons in a gap that has no code
    reasons: tuple[GapReason, ...]


_REDACTIONS = (
    _Redaction(GapReason.REDACTED_EXTRACT.value, "redacted extract", (GapReason.REDACTED_EXTRACT,)),
    _Redaction(GapReason.ORIGINAL_DAMAGED.value, "of the original was missing", (GapReason.ORIGINAL_DAMAGED,)),
    _Redaction(GapReason.NOT_CLOSED.value, "capture was not closed", (GapReason.NOT_CLOSED, GapReason.STILL_RECORDING)),
    _Redaction(GapReason.CHECKPOINT_TOO_SMALL.value, "--keep is too small", (GapReason.CHECKPOINT_TOO_SMALL,)),
    _Redaction(
        "summaries of findings were dropped to stay within --keep",
        "summaries of findings were dropped",
        (GapReason.SUMMARIES_DROPPED,),
    ),
    _Redaction(
        GapReason.COLLECTOR_BEHIND.value,
        "collector (fell|had fallen) behind",
        (GapReason.COLLECTOR_BEHIND, GapReason.LAST_EVENTS_DROPPED),
    ),
    _Redaction("the engine stopped with requests in flight", "engine stopped with", (GapReason.ENGINE_STOPPED,)),
    _Redaction(
        GapReason.OUTLIVED_COMMAND.value,
        "still running when",
        (GapReason.OUTLIVED_COMMAND, GapReason.OUTLIVED_COLLECTOR),
    ),
    _Redaction("the engine raised an exception", "engine raised", (GapReason.ENGINE_RAISED,)),
    _Redaction(
        "a hook of the recorder failed",
        "hook .*failed|could not be (recorded|loaded)",
        (GapReason.HOOK_FAILED, GapReason.LAST_STEP_FAILED, GapReason.STEP_UNREADABLE, GapReason.ADAPTER_NOT_LOADED),
    ),
    _Redaction(
        "the engine's release or mode is not supported",
        "not (modelled|supported|known|read)|is unknown|beam search",
        (
            GapReason.RELEASE_UNSUPPORTED,
            GapReason.SETUP_UNKNOWN,
            GapReason.MODE_UNMODELLED,
            GapReason.TENSOR_PARALLELISM,
            GapReason.BACKEND_UNKNOWN,
            GapReason.PAGE_LAYOUT_UNKNOWN,
            GapReason.BEAM_SEARCH,
            GapReason.BACKEND_TABLE_UNREAD,
            GapReason.LOCAL_TABLE_UNREAD,
            GapReason.WINDOW_TABLE_UNREAD,
            GapReason.DEQUANTISED_CACHE_UNREAD,
            GapReason.DECODE_GRAPH_UNREAD,
            GapReason.PREFILL_GRAPH_UNREAD,
            GapReason.GRAPH_RUNNER_UNREAD,
            GapReason.METADATA_STALE,
        ),
    ),
)
WITHHELD = "something went unrecorded; the reason is withheld"


def redacted_sentence(why: str) -> str:
    """A gap's sentence may quote anything, so a redacted copy gets a fixed one in its place."""
    reason = reason_of(why)
    for redaction in _REDACTIONS:
        if reason in redaction.reasons or (reason is None and re.search(redaction.pattern, why)):
            return redaction.sentence
    return WITHHELD
