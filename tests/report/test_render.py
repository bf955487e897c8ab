import base64
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from kvforensics.report.render import postmortem
from tests.scenes import A_HAS_LEFT, incident, named, pool
from tests.support import imported

NASTY = ['<script>alert("x")</script>', "![a](//b.example) | *c* `d` $e$ www.f.example", "{{ 7 * 7 }} &amp;"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def page(folder, events, suffix):
    path = folder / f"report{suffix}"
    postmortem(imported(folder, events), path)
    return Page(path.read_text() if suffix == ".html" else MarkdownIt().enable("table").render(path.read_text()))


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_it_answers_which_responses_whose_data_and_why(tmp_path, suffix):
    text = page(tmp_path, incident(), suffix).text
    assert "1 response read another tenant's KV" in text
    assert "b (beta) read 38 tokens of a (acme) at positions 1 to 38" in text
    assert "caused by an unfilled page" in text
    assert "the last copy for b filled only slot 16" in text


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_users_text_stays_text(tmp_path, suffix):
    nasty = page(tmp_path / "nasty", named(NASTY[0], NASTY[1], NASTY[2], NASTY[1]), suffix)
    assert nasty.tags == page(tmp_path / "plain", named("a", "b"), suffix).tags
    assert all(name in nasty.text for name in NASTY)


@pytest.mark.parametrize(("events", "verdict"), [(A_HAS_LEFT, "clean"), ([pool()], "inconclusive")])
def test_captures_without_findings(tmp_path, events, verdict):
    assert verdict in page(tmp_path, events, ".html").text.lower()


def test_html_is_one_private_file_that_fetches_nothing(tmp_path):
    [path] = postmortem(imported(tmp_path, incident()), tmp_path / "report.html")
    [picture] = re.findall(r'src="data:image/png;base64,([^"]*)"', path.read_text())
    assert base64.b64decode(picture).startswith(b"\x89PNG")
    assert not re.search(r"https?:|<script|<link", path.read_text())
    assert path.stat().st_mode & 0o777 == 0o600
