"""What data: the exposed text, where it was asked for."""

from collections.abc import Iterator

from kvforensics.analysis.results import Finding
from kvforensics.analysis.reveal.revelation import UNSURE
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.revelation import Revelation
from kvforensics.report.data import MAX_REVEALS, ReportData
from kvforensics.report.document import Block, Callout, Code, CodeBlock, Heading, Paragraph, Strong, with_code
from kvforensics.report.phrases import MAX_SENTENCE, listed, sentence, short, with_short_names
from kvforensics.text import counted

TITLE = "What data"
_MAX_CHARACTERS = 10_000
_SURFACED = {"yes": "It surfaced in the answer", "unknown": "It may have surfaced", "no": "It was not repeated"}
_NO_TEXT = "No finding is a read of another request's context, so there is no exposed text to show."


def in_brief(data: ReportData) -> str:
    foreign = data.foreign_reads
    texts = data.reveals.texts
    if not foreign:
        return "No other request's text was seen to be read."
    amount = f"{counted(sum(finding.token_count for finding in foreign), 'token')} of prompts or answers"
    if any(finding.recurrent for finding in foreign):
        amount = "Recurrent state"
    if not texts and all(finding.contained for finding in foreign):
        return f"{amount}. The text is not in this report, and the guard kept it out of every answer."
    if not texts:
        return f"{amount}. The text is not in this report, and whether it surfaced in an answer was not examined."
    sentences = [f"{amount}, quoted below for {len(texts):,} of {counted(len(foreign), 'foreign read')}."]
    for surfaced, words in _SURFACED.items():
        if ids := [finding_id for finding_id, revelation in texts.items() if revelation.surfaced == surfaced]:
            sentences.append(f"{words} ({listed(ids)}).")
    return " ".join(sentences)


def blocks(data: ReportData) -> Iterator[Block]:
    yield Heading(TITLE)
    foreign = data.foreign_reads
    reveals = data.reveals
    if not foreign or data.options.model is None:
        yield Paragraph(with_code(_how_to_reveal(data) if foreign else _NO_TEXT))
        return
    for finding in foreign[:MAX_REVEALS]:
        if finding.id in reveals.texts:
            yield from _quoted(with_short_names(finding), reveals.texts[finding.id])
    for why in dict.fromkeys(reveals.refused.values()):
        ids = [finding_id for finding_id, reason in reveals.refused.items() if reason == why]
        yield Callout("Not revealed", f"{listed(ids, MAX_REVEALS)}: {short(why, MAX_SENTENCE)}.", "doubt")
    if reveals.texts:
        decoded = "Decoded with ", Code(str(data.options.model))
        logged = ". Each reveal is logged in the folder ", Code(str(data.options.case))
        caveat = ". Tokens are compared exactly, so a paraphrase in the answer is missed."
        yield Paragraph((*decoded, *logged, caveat), "aside")
    if more := len(foreign[MAX_REVEALS:]):
        text = f"For the text of {counted(more, 'more foreign read')}, use `kvforensics explain ID --reveal`."
        yield Paragraph(with_code(text), "aside")


def _how_to_reveal(data: ReportData) -> str:
    headers = [file.recorded for folder in data.evidence for file in folder.files]
    if any(header.get("tokens") or header.get("tensors") in ("findings", "all") for header in headers):
        return "The text is left out of this report. The capture can give it back: add `--reveal --model MODEL`."
    return (
        "The capture holds neither tokens nor raw KV. If the gateway's log has the prompts, `--reveal --model MODEL` "
        "takes the text from there. Otherwise, look up the requests above in your own logs."
    )


def _quoted(finding: Finding, revelation: Revelation) -> Iterator[Block]:
    tokens = counted(len(revelation.rows), "token")
    reader = wording.name_and_tenant(finding.reader)
    writer = wording.name_and_tenant(finding.writer)
    text = f"{reader} could read these {tokens} of {writer}, taken from {revelation.sources}."
    if revelation.checked:
        text += f" {revelation.checked}"
    if unsure := revelation.unsure_count:
        text += f" {UNSURE} stands for the {unsure:,} that are not known for sure."
    yield Heading(f"Text of {finding.id}", 4)
    yield Paragraph(text)
    yield from _excerpt(revelation.text)
    tone = {"yes": "bad", "unknown": "doubt"}.get(revelation.surfaced, "plain")
    yield Paragraph(("Surfaced in the answer: ", Strong(revelation.surfaced, tone), f". {sentence(revelation.reason)}"))
    if revelation.surfaced_text:
        yield from _excerpt(revelation.surfaced_text)


def _excerpt(text: str) -> Iterator[Block]:
    yield CodeBlock(text[:_MAX_CHARACTERS], "exposed")
    if more := len(text[_MAX_CHARACTERS:]):
        rest = f"It goes on for {counted(more, 'character')}; `kvforensics explain ID --reveal` shows all."
        yield Paragraph(with_code(rest), "aside")
