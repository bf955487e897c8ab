"""One letter for each tenant who must be told, and the first screen of the postmortem that says who."""

import re

import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.report.letter_folder import write_letters
from tests.scenes import arrive, end, on, pool, prefill, read
from tests.support import ROOT, Page, imported, kept

VICTIMS = ["acme", "Acme", "ac/me", "../acme", "株式会社", "x" * 400]


def test_each_tenant_gets_a_file_of_its_own_within_the_folder(tmp_path):
    events = [pool(slots=64, page=1), *prefill("bystander", [7, 8, 9], 60, "cedar")]
    for number, tenant in enumerate(VICTIMS):
        events += prefill(f"victim-{number}", [10 + number, 11, 12], 4 * number, tenant)
        events += [arrive(f"b{number}", [1, 2, 3], "beta"), read(f"b{number}", 4 * number, 4 * number + 3)]
        events += [end(f"b{number}"), on("release", f"victim-{number}", 4 * number, 4 * number + 3)]
        events += [end(f"victim-{number}")]
    letters = kvforensics.export_letters(imported(tmp_path, [*events, end("bystander")]), tmp_path / "letters")
    assert set(letters) == {*VICTIMS, "beta"}
    assert len({path.name.casefold() for path in (tmp_path / "letters").glob("*.md")}) == len(letters)
    for number, tenant in enumerate(VICTIMS):
        assert re.findall("victim-.", letters[tenant].read_text()) == [f"victim-{number}"]


def test_a_reader_is_told_both_facts(tmp_path, capsys):
    (tmp_path / "cedar.md").touch()
    assert main(["tenants", str(ROOT / "captures/demo-leak"), "--letters", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"beta +ruled out, but served wrong KV.*\ncedar +ruled out  ", printed)
    assert "left as they were: cedar.md" in printed
    assert re.search("(?s)Your answers were affected.*Your own data: ..Ruled out", (tmp_path / "beta.md").read_text())


def test_an_edited_letter_is_kept_and_new_facts_go_beside_it(tmp_path):
    acme, beta = kvforensics.export_letters(kept("demo-leak"), tmp_path).values()
    acme.write_text(edited := f"Dear Acme,\n\n{acme.read_text()}")
    again = write_letters(kept("demo-leak"), tmp_path)
    assert (again.written, again.remarks) == (["beta"], ["Kept acme.md as you edited it: its facts are the same."])
    assert kvforensics.export_letters(kept("incident-0.5.19"), tmp_path) == {
        "acme": tmp_path / "acme.new.md",
        "beta": beta,
    }
    assert acme.read_text() == edited
    assert "| 252 |" in (tmp_path / "acme.new.md").read_text()
    assert "| 252 |" in beta.read_text()


@pytest.mark.parametrize("name", ["demo-clean", "demo-guarded"])
def test_nobody_is_told_of_what_reached_nobody(tmp_path, name):
    assert kvforensics.export_letters(kept(name), tmp_path / "letters") == {}


@pytest.mark.slow
def test_the_first_screen_answers_a_manager(tmp_path):
    [path] = kvforensics.postmortem(kvforensics.open(ROOT / "captures/incident-0.5.19"), tmp_path / "report.html")
    first = Page(re.search("(?s)<header>.*</header>", path.read_text())[0]).text
    answers = "1 answer from memory that belonged to another", "Text of acme was exposed", "answers went to beta"
    answers += "First recorded on 2026-12-25 10:09:35 UTC", "Not known", "Decide what to tell acme and beta"
    assert sorted(answers, key=first.index) == list(answers)
    assert not re.search("slot|position|pool", first)
