"""What data: the exposed text, where it was asked for."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.reveal import Revelation
from kvforensics.analysis.reveal.revelation import CONFIDENT, UNSURE
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.check.results import FOREIGN
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report.data import ReportData, Reveals
from kvforensics.report.document import Block, Callout, Code, CodeBlock, Heading, Paragraph, Strong, with_code
from kvforensics.report.phrases import abridged, listed, sentence, short

TITLE = "What data"
MAX_REVEALS, MAX_CHARACTERS = 10, 10_000
_SOURCES = {"tokens": "stored tokens", "kv": "stored KV"}
_NO_TEXT = "No finding is a read of another request's context, so there is no exposed text to show."


def _foreign(findings: list[Record]) -> list[Record]:
    return [each for each in findings if each["kind"] == FOREIGN]


def reveal(capture: Capture, model: PathLike, case: Path) -> Reveals:
    reveals = Reveals(str(model), str(case), {}, {})
    for finding in _foreign(capture._summary["findings"])[:MAX_REVEALS]:
        try:
            reveals.texts[finding["id"]] = capture.reveal(finding["id"], model, case)
        except BadInput as error:
            reveals.refused[finding["id"]] = str(error)
    return reveals


def in_brief(inquiry: ReportData) -> str:
    if not (foreign := _foreign(inquiry.findings)):
        return "No other request's text was seen to be read."
    tokens = counted(sum(each["token_count"] for each in foreign), "token")
    amount = "Recurrent state" if any(each["recurrent"] for each in foreign) else f"{tokens} of prompts or answers"
    if not inquiry.reveals or not (texts := inquiry.reveals.texts):
        return f"{amount}. The text is not in this report, and whether it surfaced in an answer was not examined."
    fates = defaultdict(list)
    for finding, each in texts.items():
        fates[each.surfaced].append(finding)
    words = {"yes": "It surfaced in the answer", "unknown": "It may have surfaced", "no": "It was not repeated"}
    told = " ".join(f"{text} ({listed(fates[fate])})." for fate, text in words.items() if fates[fate])
    return f"{amount}, quoted below for {len(texts):,} of {counted(len(foreign), 'foreign read')}. {told}"


def blocks(inquiry: ReportData) -> Iterator[Block]:
    yield Heading(TITLE)
    foreign, reveals = _foreign(inquiry.findings), inquiry.reveals
    if not foreign or not reveals:
        yield Paragraph(with_code(_how_to_reveal(inquiry) if foreign else _NO_TEXT))
        return
    for finding in foreign[:MAX_REVEALS]:
        if finding["id"] in reveals.texts:
            yield from _quoted(abridged(finding), reveals.texts[finding["id"]])
    for why in dict.fromkeys(reveals.refused.values()):
        findings = listed((each for each, its in reveals.refused.items() if its == why), MAX_REVEALS)
        yield Callout("Not revealed", f"{findings}: {short(why, 600)}.", "doubt")
    if reveals.texts:
        logged = ("Decoded with ", Code(reveals.model), ". Each reveal is logged in the folder ", Code(reveals.case))
        yield Paragraph((*logged, ". Tokens are compared exactly, so a paraphrase in the answer is missed."), "aside")
    if more := len(foreign[MAX_REVEALS:]):
        text = f"For the text of {counted(more, 'more foreign read')}, use `kvforensics explain ID --reveal`."
        yield Paragraph(with_code(text), "aside")


def _how_to_reveal(inquiry: ReportData) -> str:
    recorded = [each.recorded for folder in inquiry.evidence for each in folder.exhibits]
    if any(each.get("tokens") or each.get("tensors") in ("findings", "all") for each in recorded):
        return "The text is left out of this report. The capture can give it back: add `--reveal --model MODEL`."
    return "The capture holds neither tokens nor raw KV, so it cannot say. Look up the requests above in your own logs."


def _quoted(finding: Record, revelation: Revelation) -> Iterator[Block]:
    tokens = revelation.tokens
    sources = " and ".join(words for source, words in _SOURCES.items() if (tokens["source"] == source).any())
    unsure = int((tokens["confidence"] < CONFIDENT).sum())
    reader, writer = (wording.name_and_tenant(finding[role]) for role in ("reader", "writer"))
    yield Heading(f"Text of {finding['id']}", 4)
    yield Paragraph(
        f"{reader} could read these {counted(len(tokens), 'token')} of {writer}, taken from {sources}."
        + f" {UNSURE} stands for the {unsure:,} that are not known for sure." * bool(unsure)
    )
    yield from _excerpt(revelation.text)
    tone = {"yes": "bad", "unknown": "doubt"}.get(revelation.surfaced, "plain")
    yield Paragraph(("Surfaced in the answer: ", Strong(revelation.surfaced, tone), f". {sentence(revelation.reason)}"))
    yield from _excerpt(revelation.surfaced_text) if revelation.surfaced_text else ()


def _excerpt(text: str) -> Iterator[Block]:
    yield CodeBlock(text[:MAX_CHARACTERS], "exposed")
    if more := len(text[MAX_CHARACTERS:]):
        rest = f"It goes on for {counted(more, 'character')}; `kvforensics explain ID --reveal` shows all."
        yield Paragraph(with_code(rest), "aside")
