"""How it was detected, and what was and was not observed."""

from collections import Counter
from collections.abc import Iterator

from kvforensics.analysis.request_index.records import merge_sides
from kvforensics.analysis.results import PoolCoverage
from kvforensics.analysis.views import guard, wording
from kvforensics.report import figures, notes
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Bullets, Heading, Paragraph, Table
from kvforensics.report.phrases import MAX_SENTENCE, listed, sentence, short, truncation_note
from kvforensics.report.sections import follow_up
from kvforensics.text import counted

TITLE = "What was and was not observed"
DETECTION = "Detection"
_MAX_ROWS = 20
_OUTCOMES = {
    "leak": "read another request's KV",
    "corrupt": "read other wrong KV",
    "inconclusive": "could not be verified in full",
    "clean": "read only right KV",
    "no reads": "never read the cache",
}
_IF_WITNESS_MISSING = {
    "bytes": "has no fingerprints, so a write that no hook sees would be missed",
    "claims": "has no record of claims, so a wrong read is seen but its cause is not",
}


def detection(data: ReportData) -> Iterator[Block]:
    yield from follow_up.answer(data, notes.DETECTION)
    yield Paragraph(
        "kvforensics holds each recorded read to one rule: every slot that a request reads must hold KV computed for "
        "exactly that request's context. The check rests neither on the engine's own hashes nor on how an answer looks."
        + _reported_as_finished(data)
    )


def _reported_as_finished(data: ReportData) -> str:
    readers = {finding.reader_number for finding in data.findings}
    stopped = {stop.number for stop in data.summary.guard.stopped} if data.summary.guard else set()
    finished = sum(data.analysis.index.requests[number].status == "finished" for number in readers - stopped)
    which = "the affected response" if len(readers) == 1 else f"{finished:,} of the {len(readers):,} affected responses"
    return f" The engine reported {which} as finished, with no error." if finished else ""


def in_brief(data: ReportData) -> str:
    coverage = data.summary.coverage
    text = f"{counted(coverage.reads, 'read')} on {counted(len(coverage.pools), 'pool')}"
    if doubts := data.analysis.coverage.doubts:
        return f"{text}. Incomplete: {listed(doubts)}."
    text += ", with no gap and none unverified."
    if any("bytes" not in pool.witnesses for pool in coverage.pools):
        text += " Some KV had no fingerprints."
    return text


def blocks(data: ReportData) -> Iterator[Block]:
    yield Heading("Observed")
    yield from _observed(data)
    yield Heading("Not observed")
    yield Bullets(list(_not_observed(data)))
    if lines := guard.lines(data.summary):
        yield Heading(guard.HEADING)
        yield Bullets([sentence(short(line, MAX_SENTENCE)) for line in lines[:_MAX_ROWS]])
    if hazards := wording.hazard_lines(data.summary):
        yield Heading("Hazards")
        yield Paragraph("Hazards are conditions that can lead to a wrong read. They do not change the verdict.")
        rows = [[short(kind, 40), f"{times:,}", short(meaning, 400)] for kind, times, meaning in hazards[:_MAX_ROWS]]
        yield Table(["Hazard", "Times", "Meaning"], rows, "wnt")
        yield from truncation_note(len(hazards), _MAX_ROWS, "kinds")
    yield from figures.health(data)


def _observed(data: ReportData) -> Iterator[Block]:
    coverage = data.summary.coverage
    verdicts = Counter(request.verdict for request in merge_sides(data.analysis.requests))
    if not verdicts:
        yield Paragraph("No request was recorded.")
    else:
        outcomes = listed(f"{verdicts[verdict]:,} {words}" for verdict, words in _OUTCOMES.items() if verdicts[verdict])
        yield Paragraph(f"Of {counted(coverage.requests, 'request')}, {outcomes}.")
    if pools := coverage.pools:
        heads = ["Pool", "Witnesses", "Fingerprints taken", "Skipped"]
        yield Table(heads, list(map(_pool_row, pools[:_MAX_ROWS])), "ttnn")
        yield from truncation_note(len(pools), _MAX_ROWS, "pools")
        yield Paragraph(
            "Tables are what the kernel was given, and tell who wrote and who read. Claims come from the allocator, "
            "and tell why. Bytes are fingerprints of the KV, and show writes that no hook sees.",
            "aside",
        )


def _pool_row(pool: PoolCoverage) -> list[str]:
    return [short(pool.pool), ", ".join(pool.witnesses), f"{pool.fingerprints:,}", f"{pool.fingerprints_skipped:,}"]


def _not_observed(data: ReportData) -> Iterator[str]:
    gaps = wording.unobserved(data.summary)
    pools = data.summary.coverage.pools
    yield from (f"In this capture: {short(gap, MAX_SENTENCE)}." for gap in gaps[:_MAX_ROWS])
    if more := len(gaps[_MAX_ROWS:]):
        yield f"In this capture: {counted(more, 'more gap')} or unverified reads."
    for witness, consequence in _IF_WITNESS_MISSING.items():
        if names := [pool.pool for pool in pools if witness not in pool.witnesses]:
            yield f"{'Pool' if len(names) == 1 else 'Each of the pools'} {listed(names)} {consequence}."
    if skipped := sum(pool.fingerprints_skipped for pool in pools):
        yield sentence(f"the bytes of slots whose fingerprint was skipped: {skipped:,}")
    if failures := wording.nvml_failures(data.summary):
        yield f"The GPUs' memory, errors and processes while NVML failed ({listed(failures)})."
    if window := wording.window_sentence(data.summary):
        yield window
    yield "Any time before or after the recording, and any server that was not captured."
    yield "What the attention kernel did: it is trusted to read what its tables say, and to write right bytes."
