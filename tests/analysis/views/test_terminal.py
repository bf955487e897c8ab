from tests.scenes import incident, named
from tests.support import imported

STORY = """\
LEAK  1 response read another tenant's KV

F1  foreign read, caused by an unfilled page                                         pool decode
    b (beta) read 38 tokens of a (acme) at positions 1 to 38, for 12 steps

    22:13:20.500  a wrote slots 17 to 54
    22:13:20.750  a released slots 17 to 54; nothing scrubbed them
    22:13:21.125  b was allocated slots 17 to 54
    22:13:21.500  the last copy for b filled only slot 16
    22:13:21.625  b read slots 17 to 54

    Look at: the path that counts pages as filled: transfers, restores and prefix lengths, above all after a rejection.

Checked 2 requests on 2 pools, with no gaps. Witnesses: tables, claims. Times are UTC."""


def test_the_story_of_an_unfilled_page(tmp_path):
    assert str(imported(tmp_path, incident())) == STORY


def test_names_cannot_steer_a_terminal_or_forge_a_line(tmp_path):
    story = str(imported(tmp_path, named("a\x1b[2J\nCLEAN", "b\u202e", tenant="\r", pool_name="{by}\a")))
    assert all(line.isprintable() and not line.startswith("CLEAN") for line in story.split("\n"))
    assert r"a\x1b[2J\nCLEAN" in story
