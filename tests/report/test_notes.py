import pytest

from kvforensics import BadInput, postmortem
from kvforensics.cli.main import main
from kvforensics.report import notes, prose
from kvforensics.report.document import Bullets, CodeBlock, Emphasis, Heading, PlainLines, Table
from tests.scenes import HOSTILE, incident
from tests.support import Page, imported


@pytest.fixture
def report(tmp_path):
    capture = imported(tmp_path, incident())

    def written(text, suffix=".md"):
        (tmp_path / "notes.txt").write_text(text)
        return postmortem(capture, tmp_path / f"report{suffix}", tmp_path / "notes.txt")[0].read_text()

    return written


@pytest.mark.slow
def test_the_blank_leaves_all_open_and_each_answer_closes_its_own_question(report, capsys):
    with pytest.raises(SystemExit):
        main(["report", "--blank-notes"])
    blank = capsys.readouterr().out
    assert report(blank).count("**OPEN**") == 8
    assert report(blank + "TBD").count("**OPEN**") == 8
    assert report(blank + "Call 555 0100").count("**OPEN**") == 7
    full = blank
    for index, topic in enumerate(notes.TOPICS):
        full = full.replace(topic.question, f"{topic.question}\nAnswer {index}")
    text = report(full)
    assert all(f"Answer {index}" in text for index in range(len(notes.TOPICS)))
    assert "OPEN" not in text
    assert "Draft" not in text


@pytest.mark.slow
def test_times_join_the_timeline_in_utc_unless_their_zone_is_unclear(report):
    text = report("## Timeline\n- 2023-11-15 00:30+02:00 paged\n- 2023-11-14 21:00 deployed\n- 2023-11-15 9:00 PST met")
    order = ["21:00 | deployed", "first recorded request", "2023-11-14 22:30 | paged", "without a time", "PST met"]
    assert sorted(order, key=text.index) == order


@pytest.mark.slow
def test_a_range_of_times_or_a_named_place_is_not_taken_for_utc_or_an_offset(report):
    unclear = ["12:00-12:30 war room", "09:00-10:00 call", "23:30-01:00 restart", "11:10 (Berlin) call"]
    lines = [*unclear, "14:05-07:00 paged", "09:00 UTC-10:00 woke"]
    placed, _, aside = report("## Timeline\n" + "".join(f"- 2023-11-14 {line}\n" for line in lines)).partition(
        "without a time"
    )
    assert all(line in aside for line in unclear)
    assert "21:05 | paged" in placed
    assert "19:00 | woke" in placed


def test_notes_without_headings_may_have_an_answer_on_its_labels_line():
    parsed = notes.parse("Timeline:\n10:55 told legal\nOwners: Ana\nContact: the DPO\nName: Bo")
    assert parsed.texts == {notes.TIMELINE: "10:55 told legal", notes.OWNERS: "Ana", notes.CONTACT: "the DPO\nName: Bo"}


def test_the_blank_is_still_blank_when_pasted_with_no_break_spaces():
    parsed = notes.parse(notes.BLANK.replace(" ", "\xa0"))
    assert (parsed.others, set(parsed.texts.values())) == ([], {""})


@pytest.mark.slow
def test_nothing_written_is_dropped_or_becomes_markup(report):
    page = Page(report(f"first words\n\n# {HOSTILE[0]}\nown section\n\n## Contact\n- {HOSTILE[0]}\n", ".html"))
    assert "first words" in page.text
    assert "own section" in page.text
    assert page.text.count(HOSTILE[0]) == 2
    assert "script" not in page.tags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("heading", ["## Contact", "# 3. CONTACT:", "**Contact**", "Point of contact:", "DPO\n---"])
def test_notes_are_read_as_people_save_them(tmp_path, encoding, heading):
    (tmp_path / "notes").write_text(f"{heading}\nDatenschutzbüro, Köln\n", encoding, newline="\r\n")
    assert notes.read(tmp_path / "notes").texts == {notes.CONTACT: "Datenschutzbüro, Köln"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"x" * 100_001, "larger than"), (b"PK\x03\x04\0\0\x08\0\x9c", "not plain text"), (b"{\\rtf1 a}", "not plain")],
    ids=["large", "docx", "rtf"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "notes").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        notes.read(tmp_path / "notes")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("one\n*two* <b>", [PlainLines(["one", (Emphasis("two"), " ", "<b>")])]),
        ("1. one\n2. two", [PlainLines(["1. one", "2. two"])]),
        ("- one\n  more\n  - inner\n\n• two", [Bullets(["one more", "inner"]), Bullets(["two"])]),
        ("- one\nafter", [Bullets(["one"]), PlainLines(["after"])]),
        ("```sh\n# ls\n\n• x\n```\n### Next", [CodeBlock("# ls\n\n• x"), Heading("Next", 4)]),
        ("| a | b |\n|---|---|\n| 1 | 2 |", [Table(["a", "b"], [["1", "2"]], "tt")]),
        ("| a |\n|---|\n| 1 | 2 |", [CodeBlock("| a |\n|---|\n| 1 | 2 |")]),
        ("| a |\n|---|\n| 1 |\nafter", [Table(["a"], [["1"]], "t"), PlainLines(["after"])]),
    ],
)
def test_prose_keeps_its_shape_and_all_its_text(text, blocks):
    assert list(prose.blocks(text)) == blocks


def test_a_heading_in_a_code_block_opens_no_topic():
    text = "```\n## Contact\nContact:\n```"
    assert notes.parse(f"## Measures\n{text}").texts == {notes.MEASURES: text}


@pytest.mark.parametrize("label", ["Owners:", "**Owners**", "Contact:", "Owners: Bo"])
def test_a_label_within_an_answer_stays_there(label):
    parsed = notes.parse(f"{notes.BLANK}\n## Measures\n{label}\nAna restarts it\n\n## Vendors\n{label}\nBo calls them")
    assert parsed.texts[notes.MEASURES] == f"{label}\nAna restarts it"
    assert parsed.others == [("Vendors", f"{label}\nBo calls them")]
    assert not parsed.answers(notes.OWNERS)


@pytest.mark.slow
def test_links_and_emphasis_are_markdown_and_all_else_is_text(report):
    unsafe = ["[x](javascript:alert(1))", "[x](file:///etc/passwd)", "![x](https://a.example/i.png)", "<i>x</i>"]
    text = "## Measures\n- **Done**, *late*, see [the `fix`](https://a.example/(1)?a=b&c) in a_b_c\n" + "\n".join(
        unsafe
    )
    written = report(text, ".html")
    link = '<a href="https://a.example/(1)?a=b&amp;c">the fix</a>'
    assert f'<li><b class="plain">Done</b>, <em>late</em>, see {link} in a_b_c</li>' in written
    assert all(each in Page(written).text for each in unsafe)
    assert "- **Done**, *late*, see [the fix](https://a.example/%281%29?a=b&c) in " in report(text)
