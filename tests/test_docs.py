"""The manual's examples run, and its links, flags and names are the product's.

Two conventions make that checkable. A command that does not exit with 0 says so, in a comment that starts with
`# exits N`. A `text` block that directly follows a `python` or `sh` block is its output; `...` stands for any lines.
"""

import contextlib
import glob
import io
import re
import shlex
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

import kvforensics
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.check.causes import CAUSES
from kvforensics.check.results import KINDS
from kvforensics.cli.main import build_parser, main
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "captures/README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These start a server, or need a model or a file of the reader's.
NEEDS_MORE = {"lab", "scope", "--reveal", "--notes"}


class Block(NamedTuple):
    source: str
    output: str | None


class Command(NamedTuple):
    words: list[str]
    status: int


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page, language):
    tokens = parse(page)
    return [
        Block(token.content, following.content if following and following.info == "text" else None)
        for token, following in zip(tokens, [*tokens[1:], None], strict=True)
        if token.type == "fence" and token.info == language
    ]


def commands(block):
    for line in block.source.replace("[options]", "").splitlines():
        if line.startswith("kvforensics "):
            status = re.search(r"# exits (\d)", line)
            yield Command(shlex.split(line, comments=True)[1:], int(status[1]) if status else 0)


def runs_as_it_is(command):
    return " captures/" in " ".join(command.words) and not NEEDS_MORE.intersection(command.words)


def shows(shown, printed):
    """Whether the printed lines are the shown ones, in that order."""
    lines = ["(?:.*\n)*?" if line.strip() == "..." else re.escape(line) + "\n" for line in shown.splitlines()]
    return re.fullmatch("".join(lines), printed) is not None


@pytest.fixture(autouse=True)
def in_a_folder_with_the_captures(tmp_path, monkeypatch):
    (tmp_path / "captures").symlink_to(ROOT / "captures")
    monkeypatch.chdir(tmp_path)


def test_shown_output_must_be_whole_and_in_order():
    assert shows("a\n...\nc\n", "a\nb\nb\nc\n")
    assert not shows("a\nc\n", "a\nb\nc\n")
    assert not shows("c\n...\na\n", "a\nb\nc\n")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_print_what_the_page_shows(page):
    for block in blocks(page, "python"):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block.source, {})
        assert block.output is None or shows(block.output, printed.getvalue()), printed.getvalue()


def runnable_blocks(page):
    return [block for block in blocks(page, "sh") if block.output or any(map(runs_as_it_is, commands(block)))]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_commands_on_the_kept_captures_exit_and_print_as_the_page_shows(page, capsys):
    for block in runnable_blocks(page):
        for command in filter(runs_as_it_is, commands(block)):
            arguments = [path for word in command.words for path in sorted(glob.glob(word)) or [word]]
            assert main(arguments) == command.status, command.words
        printed = capsys.readouterr().out
        assert printed
        assert block.output is None or shows(block.output, printed), printed


@pytest.mark.slow
def test_every_command_shown_has_flags_that_exist():
    shown = [command.words for page in PAGES for block in blocks(page, "sh") for command in commands(block)]
    assert len(shown) > 50
    for words in shown:
        if not {"&&", ">"}.intersection(words):
            assert build_parser().parse_args(words).run


def test_every_flag_is_described():
    described = {word for page in PAGES for word in re.findall(r"(?<![\w-])--?[a-z][\w-]*", page.read_text())}
    [subcommands] = build_parser()._subparsers._group_actions
    options = [action.option_strings for command in subcommands.choices.values() for action in command._actions]
    assert [flags for flags in options if flags and "--help" not in flags and described.isdisjoint(flags)] == []


def test_the_example_file_of_events_is_clean(tmp_path):
    [block] = blocks(ROOT / "docs/other-runtimes.md", "jsonl")
    (tmp_path / "events.jsonl").write_text(block.source)
    assert main(["import", "events.jsonl", "-o", "my-capture"]) == 0
    assert main(["analyze", "my-capture"]) == 0


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = parse(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_pages_that_the_code_names_exist():
    files = [file for folder in ("kvforensics", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    files += [*ROOT.glob("deploy/**/*.y*ml"), *ROOT.glob("notebooks/*.ipynb")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_source_files_that_the_developers_page_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/development.md").read_text())
    paths = [path for path in named if "/" in path and not re.search("[A-Z]", path)]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "kvforensics" / path).exists()] == []


def test_every_public_name_kind_cause_and_hazard_is_described():
    members = [name for name in vars(kvforensics.Capture) if not name.startswith("_")]
    for page, names in {"reference": [*kvforensics.__all__, *members], "verdicts": [*KINDS, *CAUSES, *HAZARDS]}.items():
        described = set(re.findall(r"`(?:kvforensics\.)?([\w-]+)", (ROOT / f"docs/{page}.md").read_text()))
        assert set(names) <= described


def test_every_command_is_in_the_reference():
    [subcommands] = build_parser()._subparsers._group_actions
    table = (ROOT / "docs/reference.md").read_text().split("## Commands")[1].split("\n## ")[0]
    assert set(subcommands.choices) <= set(re.findall(r"`([\w-]+)[ `]", table))
