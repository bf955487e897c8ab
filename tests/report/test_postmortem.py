import hashlib
import json
import re
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt

import kvforensics
from kvforensics import postmortem
from kvforensics.check.causes import CAUSES
from kvforensics.cli.main import main
from tests.analysis.reveal.rig import SECRET, leak, save_tokenizer
from tests.browser import chromium_page
from tests.check.histories import History, spelled_out
from tests.scenes import A_HAS_LEFT, HOSTILE, crowd, incident, named, pool
from tests.support import KEPT, ROOT, Page, imported, kept

MARKUP = ["![a](//b.example) | *c* `d` $e$ www.f.example", "{{ 7 * 7 }} &amp;", "# - [x]: <b>"]
both_formats = pytest.mark.parametrize("suffix", [".html", ".md"])


def page(capture, path, **options):
    postmortem(capture, path, **options)
    text = path.read_text()
    return Page(text if path.suffix == ".html" else MarkdownIt().enable("table").render(text))


@pytest.mark.slow
@both_formats
def test_the_incidents_report_answers_each_question(tmp_path, suffix):
    capture = kept("incident-0.5.19")
    text = page(capture, tmp_path / f"report{suffix}").text
    for fact in (
        "beta-1 (beta) read 252 tokens of acme-1 (acme) at positions 1 to 252",
        "Exposed: acme.",
        "the transfer for beta-1 filled only slot 1, and reported success",
        "Prompt longer than the prefill pool",
        "2026-12-25 10:09:35.618",
        "SGLang 0.5.19 on torch",
        "fixed in SGLang 0.5.21",
        "Who answers questions, such as the data protection officer",
        *(hashlib.sha256(file.read_bytes()).hexdigest() for file in capture.analysis.files),
    ):
        assert fact in text
    assert "ZEBRA" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "remedy", "unfit"),
    [
        ("demo-leak", "Clear a row of the block table", "prefix caching off"),
        ("late-write", "Hold a request's pages until the sender confirms", "Clear a row"),
        ("vllm-cache-keys", "--no-enable-prefix-caching", "Hold a request's pages"),
    ],
)
def test_remedies_fit_the_cause(tmp_path, name, remedy, unfit):
    text = page(kept(name), tmp_path / "report.html").text
    assert remedy in text
    assert unfit not in text


@pytest.mark.slow
def test_every_cause_is_explained(tmp_path):
    capture = imported(tmp_path, spelled_out(History(3, mischief=0.6, length=400).events))
    text = page(capture, tmp_path / "report.html").text
    assert capture.findings.cause.nunique() > 5
    assert all(CAUSES[cause].title in text for cause in set(capture.findings.cause) - {"unfilled-page", "late-write"})


@pytest.mark.slow
@both_formats
@pytest.mark.parametrize("names", [HOSTILE, [*MARKUP, "1. ```"]], ids=["hostile", "markup"])
def test_names_and_revealed_text_stay_text(tmp_path, suffix, names):
    def shown(folder, writer, reader, tenant, pool_name):
        capture = imported(tmp_path / folder, named(writer, reader, tenant, pool_name), tokens=True)
        model = save_tokenizer(tmp_path / folder / "model", spelled={11: f"{writer}\n```\n{pool_name}"})
        return page(capture, tmp_path / folder / f"report{suffix}", model=model, case=tmp_path / folder / "case")

    odd = shown("odd", *names)
    assert odd.tags == shown("plain", "a", "b", "c", "d").tags
    assert all(name.replace("\x1b", r"\x1b").replace("\x07", r"\x07") in odd.text for name in names)
    assert "\x1b" not in (tmp_path / f"odd/report{suffix}").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "title"),
    [(A_HAS_LEFT, "No KV-cache leak in this capture"), ([pool()], "neither found nor ruled out")],
    ids=["clean", "inconclusive"],
)
@pytest.mark.parametrize("redact", [False, True])
def test_captures_without_findings(tmp_path, events, title, redact):
    text = page(imported(tmp_path, events), tmp_path / "report.html", redact=redact).text
    assert title in text
    assert "Root cause" not in text


@pytest.mark.slow
def test_revealed_text_is_marked_and_logged(tmp_path):
    capture = imported(tmp_path, leak(answer=SECRET), tokens=True)
    text = page(capture, tmp_path / "report.md", model=save_tokenizer(tmp_path / "model"), case=tmp_path / "case").text
    for fact in ("RESTRICTED", "w100 w101 w102", "Surfaced in the answer: yes"):
        assert fact in text
    assert json.loads((tmp_path / "case/reveals.jsonl").read_text())["finding"] == "F1"


@pytest.mark.slow
def test_estimates_stand_apart_and_the_printed_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my log.csv").write_text(
        "request_id,who,time,prompt_tokens\nr1,cedar,2026-12-01 10:00,40\nr2,dune,2026-12-02 10:00,900\n"
    )
    capture = kvforensics.open(*kept("incident-0.5.19").paths, tenants="my log.csv", columns={"tenant": "who"})
    text = postmortem(capture, "report.md")[0].read_text()
    proved, estimated = text.split("## Impact")[1].split("## Timeline")[0].split("## Beyond the capture")
    assert "| r2 | dune | 900 |" in estimated
    assert "r2" not in proved
    assert "1 more likely response in the gateway's log, the first on 2026-12-02" in text
    commands = [shlex.split(line)[1:] for line in re.findall(r"(?m)^kvforensics (?!holds).*", text)]
    statuses = {command[0]: main(command) for command in commands}
    assert statuses == {"verify": 0, "analyze": 1, "explain": 1, "tenants": 0, "scope": 0, "report": 0}
    assert (tmp_path / "report.md").read_text() == text


@pytest.mark.slow
def test_altered_evidence_is_said_at_the_top(tmp_path):
    shutil.copytree(ROOT / "captures/demo-leak", tmp_path / "copy")
    shutil.copy(ROOT / "captures/demo-clean/segment-000001.h5", tmp_path / "copy")
    text = page(kvforensics.open(tmp_path / "copy"), tmp_path / "report.md").text
    assert "does not match its manifest" in text.partition("Summary")[0]
    assert "segment-000001.h5 was changed" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in KEPT if each != "demo-clean"])
def test_a_redacted_report_names_nobody(tmp_path, name):
    capture = kept(name)
    (tmp_path / "notes.md").write_text("## Contact\nprivacy@acme.example")
    text = page(capture, tmp_path / "report.md", notes=tmp_path / "notes.md", redact=True).text
    for private in (*capture.requests.request, "acme", "beta", "cedar", "2026-12", str(ROOT), ".h5"):
        assert private not in text
    assert all(f"{each.token_count} token" in text and each.cause in text for each in capture.findings.itertuples())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o r.html --redact --reveal --model m", "never quotes text"),
        ("-o r.html --notes nowhere.md", "--blank-notes"),
        ("-o notes.md --notes notes.md", "would overwrite"),
        ("-o events.jsonl/r.html", "cannot write"),
    ],
)
def test_bad_options_are_named_and_nothing_is_lost(tmp_path, monkeypatch, capsys, arguments, message):
    imported(tmp_path, incident())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    assert main(["report", "capture", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "notes.md").read_text() == "mine"


@pytest.mark.slow
def test_100_000_findings_are_grouped_in_under_5_mb(tmp_path):
    [path] = postmortem(imported(tmp_path, crowd(100_000, writers=200, tenants=500)), tmp_path / "report.html")
    assert path.stat().st_size < 5_000_000
    text = Page(path.read_text()).text
    assert "This accounts for 100,000 findings in 100,000 responses" in text
    assert "the first 50 of 100,000 findings" in text


@pytest.mark.slow
def test_in_chromium_it_is_one_private_file_that_works_offline_fits_a_phone_and_prints(tmp_path):
    [path] = postmortem(imported(tmp_path, named(HOSTILE[0], "x" * 300, *HOSTILE[2:])), tmp_path / "report.html")
    assert path.stat().st_mode & 0o777 == 0o600
    with chromium_page() as browser:
        noise = []
        for event in ("request", "dialog", "console", "pageerror"):
            browser.on(event, lambda what: noise.append(getattr(what, "url", what)))
        browser.context.set_offline(True)
        browser.goto(path.as_uri())
        assert HOSTILE[0] in browser.inner_text("#summary")
        assert browser.evaluate("[...document.images].map(each => each.naturalWidth > 1000)") == [True] * 3
        anchors = "[...document.querySelectorAll('a[href^=\"#\"]')]"
        assert set(browser.evaluate(f"{anchors}.map(a => !!document.getElementById(a.hash.slice(1)))")) == {True}
        browser.click("nav >> text=Root cause")
        assert abs(browser.locator("#root-cause").bounding_box()["y"]) < 50

        # 673 pixels are what the margins leave of A4.
        for medium, width in (("screen", 1400), ("screen", 390), ("print", 673)):
            browser.emulate_media(media=medium)
            browser.set_viewport_size({"width": width, "height": 900})
            assert browser.evaluate("document.documentElement.scrollWidth") <= width
        assert not browser.is_visible("nav")
        assert 3 <= len(re.findall(rb"/Type\s*/Page\b", browser.pdf(format="A4"))) <= 10
    assert [each for each in noise if not str(each).startswith("data:")] == [path.as_uri()]
