"""The notes file: answers that no capture can give, such as who was notified, under Markdown headings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from kvforensics.errors import BadInput
from kvforensics.text import decode

MAX_BYTES = 100_000
_ENCODINGS = ("utf_8", "utf_16", "cp1252")
_PARSER = MarkdownIt("zero", {"html": False}).enable(["fence", "heading", "lheading"])


class Topic(NamedTuple):
    heading: str
    question: str
    aliases: str  # other headings that mean the same, separated by commas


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

_BLANK_TITLE = "Notes for the postmortem"
_INSTRUCTIONS = "Answer below each question. All that you write goes into the report, under headings of your own too."
BLANK = f"# {_BLANK_TITLE}\n\n> {_INSTRUCTIONS}\n" + "".join(
    f"\n## {topic.heading}\n\n> {topic.question}\n" for topic in TOPICS
)

# The blank's own text, however an editor wrapped it. Only these words are removed, so an answer may share their line.
_BLANK_TEXT = re.compile(
    "|".join(
        r"(?:>[^\S\n]*)?" + r"[\s>]+".join(map(re.escape, text.split()))
        for text in (_INSTRUCTIONS, *(topic.question for topic in TOPICS))
    )
)
_UNDERLINE = re.compile(r"\A\s*(={3,}|-{3,})\s*?$", re.MULTILINE)
_NO_ANSWER = re.compile(r"[\W_]*(tbd|tbc|todo|to do|open|pending)?[\W_]*", re.IGNORECASE)


@dataclass
class Notes:
    texts: dict[Topic, str] = field(default_factory=dict)
    others: list[tuple[str, str]] = field(default_factory=list)  # heading and text; "" heads what precedes any heading

    def answers(self, topic: Topic) -> bool:
        return not _NO_ANSWER.fullmatch(self.texts.get(topic, ""))


class _NotesHeading(NamedTuple):
    level: int
    text: str
    is_label: bool = False  # such as "Owners:", which is a heading only in a file that has no real ones
    answer: str = ""  # what follows a label on its line


def _normalized(heading: str) -> str:
    """Only its letters, in lower case and without a plural s."""
    return "".join(re.findall(r"[^\W\d_]", heading.casefold().replace("&", "and"))).removesuffix("s")


_TOPICS_BY_HEADING = {
    _normalized(heading): topic for topic in TOPICS for heading in (topic.heading, *topic.aliases.split(","))
}


def _topic(heading: str) -> Topic | None:
    """Leading numbers and decoration are ignored. A digit after a letter makes it the writer's own heading."""
    if re.search(r"[^\W\d_].*\d", heading):
        return None
    return _TOPICS_BY_HEADING.get(_normalized(heading))


def _informal_heading(line: str) -> _NotesHeading | None:
    """What people write for a heading and Markdown does not accept: "##Contact", "**Contact**" or "Contact:"."""
    if hashes := re.fullmatch(r"\s*(#{1,6})\s*(\S.*)", line):
        heading = _NotesHeading(len(hashes[1]), hashes[2].rstrip("#").strip())
        is_pasted = line.startswith("#\N{NO-BREAK SPACE}")
        return heading if heading.level > 1 or is_pasted or _topic(heading.text) else None
    if re.fullmatch(r"(\*\*.*\*\*:?|\w.*:)\s*", line) and _topic(line):
        return _NotesHeading(2, line, is_label=True)
    label, _, answer = line.partition(": ")
    if (topic := _topic(label)) and label.casefold() == topic.heading.casefold():  # "Name: Ana" is no title
        return _NotesHeading(2, label, is_label=True, answer=answer)
    return None


def _headings(lines: list[str]) -> dict[int, _NotesHeading | None]:
    """For each line's number, the heading on it."""
    headings = {number: _informal_heading(line) for number, line in enumerate(lines)}
    tokens = _PARSER.parse("\n".join(lines))
    for index, token in enumerate(tokens):
        if token.map and token.type == "fence":
            headings.update(dict.fromkeys(range(*token.map)))
        elif token.map and token.type == "heading_open":
            text = tokens[index + 1].content
            # Dashes under other text are more often meant as a rule.
            if text and (token.markup.startswith("#") or ("\n" not in text and _topic(text))):
                headings[token.map[0]] = _NotesHeading(int(token.tag[1]), text)
    return headings


def _is_part_of(section: _NotesHeading, heading: _NotesHeading) -> bool:
    """Whether the heading is the writer's own, within the answer."""
    if heading.is_label:
        return not section.is_label and (section.level > 1 or _topic(section.text) is not None)
    return _topic(section.text) is not None and heading.level > section.level and not _topic(heading.text)


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """Each heading, with the text below it."""
    lines = re.split(r"\r\n?|\n", text)
    current = _NotesHeading(0, "")
    body: list[str] = []
    for line, heading in zip(lines, _headings(lines).values(), strict=True):
        if heading is None or _is_part_of(current, heading):
            body.append(line)
            continue
        yield current.text, "\n".join(body)
        current = heading
        body = [heading.answer]
    yield current.text, "\n".join(body)


def parse(text: str) -> Notes:
    notes = Notes()
    for heading, body in _sections(text):
        answer = _UNDERLINE.sub("", _BLANK_TEXT.sub("", body)).strip()
        own_heading = "" if _normalized(heading) == _normalized(_BLANK_TITLE) else heading
        if topic := _topic(heading):
            notes.texts[topic] = f"{notes.texts.get(topic, '')}\n\n{answer}".strip()
        elif own_heading or answer:
            notes.others.append((own_heading, answer))
    return notes


def read(path: Path) -> Notes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(
            f"cannot read the notes {path}: {error.strerror}; `kvforensics report --blank-notes` prints a blank file"
        ) from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"the notes {path} are larger than {MAX_BYTES:,} bytes; keep logs and the like in other files")
    decoded = decode(data, _ENCODINGS)
    if decoded is None or "\0" in decoded.text or decoded.text.startswith("{\\rtf"):
        raise BadInput(f"the notes {path} are not plain text; save them as Markdown or text, in UTF-8")
    return parse(decoded.text)


def is_notes_file(path: Path, given_notes: Path | None) -> bool:
    """Whether `path` is the file that was given as --notes, or one that was started from --blank-notes."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            first_line = file.readline(100)
        return _BLANK_TITLE.encode() in first_line or (given_notes is not None and path.samefile(given_notes))
    except OSError:
        return False
