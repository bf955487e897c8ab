"""How it was detected, and what was and was not observed."""

from collections import Counter
from collections.abc import Iterator

from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.events.model import Record
from kvforensics.report import figures, notes
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Bullets, Heading, Paragraph, Table
from kvforensics.report.phrases import left_out, listed, sentence, short
from kvforensics.report.sections import follow_up

TITLE, DETECTION = "What was and was not observed", "Detection"
MAX_ROWS = 20
_OUTCOMES = {
    "leak": "read another request's KV",
    "corrupt": "read other wrong KV",
    "inconclusive": "could not be verified in full",
    "clean": "read only right KV",
    "no reads": "never read the cache",
}
_WITHOUT = {
    "bytes": "has no fingerprints, so a write that no hook sees would be missed",
    "claims": "has no record of claims, so a wrong read is seen but its cause is not",
}


def detection(inquiry: ReportData) -> Iterator[Block]:
    yield from follow_up.answer(inquiry, notes.DETECTION)
    yield Paragraph(
        "kvforensics holds each recorded read to one rule: every slot that a request reads must hold KV computed for "
        "exactly that request's context. The check rests neither on the engine's own hashes nor on how an answer looks."
        + _unnoticed(inquiry)
    )


def _unnoticed(inquiry: ReportData) -> str:
    readers = {each["reader_number"] for each in inquiry.findings}
    finished = sum(inquiry.requests[number]["status"] == "finished" for number in readers)
    which = "the affected response" if len(readers) == 1 else f"{finished:,} of the {len(readers):,} affected responses"
    return f" The engine reported {which} as finished, with no error." * bool(finished)


def in_brief(inquiry: ReportData) -> str:
    coverage = inquiry.summary["coverage"]
    text = f"{counted(coverage['reads'], 'read')} on {counted(len(coverage['pools']), 'pool')}"
    if reasons := inquiry.capture._coverage.doubts:
        return f"{text}. Incomplete: {listed(reasons)}."
    blind = any("bytes" not in pool["witnesses"] for pool in coverage["pools"])
    return f"{text}, with no gap and none unverified." + " Some KV had no fingerprints." * blind


def blocks(inquiry: ReportData) -> Iterator[Block]:
    yield Heading("Observed")
    yield from _observed(inquiry)
    yield Heading("Not observed")
    yield Bullets(list(_not_observed(inquiry)))
    if hazards := wording.hazard_lines(inquiry.summary):
        yield Heading("Hazards")
        yield Paragraph("Hazards are conditions that can lead to a wrong read. They do not change the verdict.")
        rows = [[short(kind, 40), f"{times:,}", short(meaning, 400)] for kind, times, meaning in hazards[:MAX_ROWS]]
        yield Table(["Hazard", "Times", "Meaning"], rows, "wnt")
        yield from left_out(hazards, MAX_ROWS, "kinds", "kvforensics analyze --json")
    yield from figures.health(inquiry)


def _observed(inquiry: ReportData) -> Iterator[Block]:
    coverage, verdicts = inquiry.summary["coverage"], Counter(each["verdict"] for each in inquiry.requests.values())
    if not verdicts:
        yield Paragraph("No request was recorded.")
    else:
        outcomes = listed(f"{verdicts[verdict]:,} {words}" for verdict, words in _OUTCOMES.items() if verdicts[verdict])
        crossed = any(each.sender for part in inquiry.capture._parts for each in part.results.requests.values())
        yield Paragraph(
            f"Of {counted(coverage['requests'], 'request')}, {outcomes}."
            + " Here a request that crossed a transfer counts once on each server." * crossed
        )
    if pools := coverage["pools"]:
        heads = ["Pool", "Witnesses", "Fingerprints taken", "Skipped"]
        yield Table(heads, list(map(_pool, pools[:MAX_ROWS])), "ttnn")
        yield from left_out(pools, MAX_ROWS, "pools", "kvforensics analyze --json")
        yield Paragraph(
            "Tables are what the kernel was given, and tell who wrote and who read. Claims come from the allocator, "
            "and tell why. Bytes are fingerprints of the KV, and show writes that no hook sees.",
            "aside",
        )


def _pool(pool: Record) -> list[str]:
    counts = (f"{pool[key]:,}" for key in ("fingerprints", "fingerprints_skipped"))
    return [short(pool["pool"]), ", ".join(pool["witnesses"]), *counts]


def _not_observed(inquiry: ReportData) -> Iterator[str]:
    gaps, pools = wording.unobserved(inquiry.summary), inquiry.summary["coverage"]["pools"]
    yield from (f"In this capture: {short(each, 600)}." for each in gaps[:MAX_ROWS])
    if more := len(gaps[MAX_ROWS:]):
        yield f"In this capture: {counted(more, 'more gap')} or unverified reads."
    for witness, consequence in _WITHOUT.items():
        if names := [pool["pool"] for pool in pools if witness not in pool["witnesses"]]:
            yield f"{'Pool' if len(names) == 1 else 'Each of the pools'} {listed(names)} {consequence}."
    if skipped := sum(pool["fingerprints_skipped"] for pool in pools):
        yield sentence(f"the bytes of slots whose fingerprint was skipped: {skipped:,}")
    if failures := wording.nvml_failures(inquiry.summary):
        yield f"The GPUs' memory, errors and processes while NVML failed ({listed(failures)})."
    if edges := wording.window_sentence(inquiry.summary):
        yield edges
    yield "Any time before or after the recording, and any server that was not captured."
    yield "What the attention kernel did: it is trusted to read what its tables say, and to write right bytes."
