"""The notes file: what only a person knows, under Markdown headings."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from kvforensics.errors import BadInput

MAX_BYTES = 100_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class Topic(NamedTuple):
    heading: str
    question: str
    aliases: str


TITLE = Topic("Title", "What is the incident called? One line.", "name, incident title")
SUMMARY = Topic("Summary", "What happened, in your own words?", "overview, executive summary")
DETECTION = Topic(
    "Detection",
    "Who noticed it, how, and when did you become aware of it?",
    "discovery, detected, how it was detected, how it was found",
)
TIMELINE = Topic(
    "Timeline",
    "What did people do, and when? Start each line with a time, as in 2026-08-27 14:05. It is UTC unless you add an "
    "offset such as +02:00.",
    "timeline utc, time line, chronology",
)
AFFECTED = Topic(
    "People and data",
    "Which categories of people and of personal data are concerned, and about how many of each?",
    "people and data affected, people affected, data affected, affected data, data subjects, personal data",
)
CONSEQUENCES = Topic(
    "Consequences", "What are the likely consequences for the people concerned?", "likely consequences"
)
MEASURES = Topic(
    "Measures",
    "What has been done or is proposed, to end it and to limit the harm?",
    "measures taken, mitigation, remediation, actions taken",
)
OWNERS = Topic("Owners", "Who owns each follow-up, and by when?", "action items, follow-ups, actions and owners")
NOTIFICATIONS = Topic(
    "Notifications",
    "Which authorities and customers were told, and when? If late or not at all, why?",
    "notified, who was told",
)
CONTACT = Topic(
    "Contact",
    "Who answers questions, such as the data protection officer, and how are they reached?",
    "contact point, point of contact, contact details, dpo, data protection officer",
)
TOPICS = (TITLE, SUMMARY, DETECTION, TIMELINE, AFFECTED, CONSEQUENCES, MEASURES, OWNERS, NOTIFICATIONS, CONTACT)

_NAME = "Notes for the postmortem"
_HOW = "Answer below each question. All that you write goes into the report, under headings of your own too."
BLANK = f"# {_NAME}\n\n> {_HOW}\n" + "".join(f"\n## {topic.heading}\n\n> {topic.question}\n" for topic in TOPICS)

# Only our own words are taken out, so an answer may follow its question on the same line. Editors wrap lines anew.
_QUESTIONS = re.compile(
    "|".join(
        r"(?:>[^\S\n]*)?" + r"[\s>]+".join(map(re.escape, text.split()))
        for text in (_HOW, *(topic.question for topic in TOPICS))
    )
)
_NO_ANSWER = re.compile(r"[\W_]*(tbd|tbc|todo|to do|open|pending)?[\W_]*", re.IGNORECASE)
FENCE = re.compile(r"\s*(```|~~~)[^`]*$")


@dataclass
class Notes:
    texts: dict[Topic, str] = field(default_factory=dict)
    others: list[tuple[str, str]] = field(default_factory=list)  # by heading, which is "" for what precedes any

    def answers(self, topic: Topic) -> bool:
        return not _NO_ANSWER.fullmatch(self.texts.get(topic, ""))


def _key(heading: str) -> str:
    return "".join(re.findall(r"[^\W\d_]", heading.casefold().replace("&", "and"))).removesuffix("s")


_TOPICS = {_key(name): topic for topic in TOPICS for name in (topic.heading, *topic.aliases.split(","))}


def _topic(heading: str) -> Topic | None:
    """Numbering and decoration are ignored. Any other digit is something that the writer means to say."""
    return None if re.search(r"[^\W\d_].*\d", heading) else _TOPICS.get(_key(heading))


def _heading(line: str, before: str, after: str) -> tuple[int, str] | None:
    """Its level and text. Without a proper mark, a line is a heading only if it names a topic."""
    if marked := re.fullmatch(r"\s*(#{1,6})(\s*)(\S.*)", line):
        text = marked[3].rstrip("#").strip()
        return (len(marked[1]), text) if marked[2] or len(marked[1]) > 1 or _topic(text) else None
    if line.strip() and not before.strip() and (rule := re.fullmatch(r"\s*(={3,}|-{3,})\s*", after)) and _topic(line):
        return 1 + rule[1].startswith("-"), line
    return (2, line) if re.fullmatch(r"(\*\*.*\*\*:?|\w.*:)\s*", line) and _topic(line) else None


def _sections(text: str) -> Iterator[tuple[str, str]]:
    lines, fenced = text.split("\n"), False
    level, heading, body = 0, "", list[str]()
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        fenced ^= bool(FENCE.match(line))
        found = None if fenced else _heading(line, before, after)
        # A heading of one's own that lies deeper than a topic's is part of its answer.
        if found is None or (_topic(heading) and not _topic(found[1]) and found[0] > level):
            body.append(line)
            continue
        yield heading, "\n".join(body)
        (level, heading), body = found, []
    yield heading, "\n".join(body)


def parse(text: str) -> Notes:
    notes = Notes()
    for heading, body in _sections(re.sub(r"\r\n?", "\n", text)):
        written = re.sub(r"\A\s*(={3,}|-{3,})\s*?$", "", _QUESTIONS.sub("", body), flags=re.MULTILINE).strip()
        own = "" if _key(heading) == _key(_NAME) else heading
        if topic := _topic(heading):
            notes.texts[topic] = f"{notes.texts.get(topic, '')}\n\n{written}".strip()
        elif own or written:
            notes.others.append((own, written))
    return notes


def read(path: str | os.PathLike[str]) -> Notes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(
            f"cannot read the notes {path}: {error.strerror}; `kvforensics report --blank-notes` prints a blank file"
        ) from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"the notes {path} are larger than {MAX_BYTES:,} bytes; keep logs and the like in other files")
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None or "\0" in (text := str(match)) or text.startswith("{\\rtf"):
        raise BadInput(f"the notes {path} are not plain text; save them as Markdown or text, in UTF-8")
    return parse(text.removeprefix("\ufeff"))


def are_at(path: Path, given: Path | None) -> bool:
    """Whether a file is the notes that were given, or began as a blank."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _NAME.encode() in file.readline(100) or (given is not None and path.samefile(given))
    except OSError:
        return False
