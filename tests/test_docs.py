import glob
import re
import shlex

import pytest

import kvforensics
from kvforensics.analysis.views.wording import HAZARDS
from kvforensics.check.results import CAUSES, KINDS
from kvforensics.cli.main import build_parser, main
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "captures/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def in_a_folder_with_the_captures(tmp_path, monkeypatch):
    (tmp_path / "captures").symlink_to(ROOT / "captures")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(page, capsys):
    for example in blocks(page, "python"):
        exec(example, {})
    printed = capsys.readouterr().out + str(kvforensics.open("captures/demo-leak"))
    assert {line for shown in blocks(page, "text") for line in shown.split("\n")} <= set(printed.split("\n"))


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("[options]", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("kvforensics ")]


def test_every_command_shown_has_flags_that_exist():
    shown = [words for page in PAGES for words in commands(page) if not {"&&", ">"} & set(words)]
    assert len(shown) > 50
    for words in shown:
        assert build_parser().parse_args(words).run


def on_kept_captures(page):
    """But for those that start a server, or need a model or a file of the reader's."""
    needy = {"lab", "scope", "--reveal", "--notes"}
    return [each for each in commands(page) if " captures/" in " ".join(each) and not needy & set(each)]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(on_kept_captures, PAGES)), ids=lambda page: page.name)
def test_commands_on_the_kept_captures_run(page, capsys):
    for words in on_kept_captures(page):
        assert main([path for word in words for path in sorted(glob.glob(word)) or [word]]) in (0, 1)
        assert capsys.readouterr().out


def test_every_flag_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    [subcommands] = build_parser()._subparsers._group_actions
    options = [action.option_strings for each in subcommands.choices.values() for action in each._actions]
    assert [flags for flags in options if flags and not any(f"{flag}" in manual for flag in flags)] == []


def test_the_example_file_of_events_is_clean(tmp_path):
    (tmp_path / "events.jsonl").write_text(*blocks(ROOT / "docs/other-runtimes.md", "jsonl"))
    assert main(["import", "events.jsonl", "-o", "my-capture"]) == main(["analyze", "my-capture"]) == 0


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_kind_cause_and_hazard_is_described():
    members = [name for name in vars(kvforensics.Capture) if not name.startswith("_")]
    for page, names in {"reference": [*kvforensics.__all__, *members], "verdicts": [*KINDS, *CAUSES, *HAZARDS]}.items():
        described = set(re.findall(r"`(?:kvforensics\.)?([\w-]+)", (ROOT / f"docs/{page}.md").read_text()))
        assert set(names) <= described
