import sys

import numpy as np
import pytest
from matplotlib.text import Text

import kvforensics
from kvforensics import BadInput
from tests.analysis.reveal.rig import captured, leak, look
from tests.scenes import arrive, crowd, incident, named, on, pool, read, write
from tests.support import imported

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


def texts(figure):
    assert figure.png().startswith(b"\x89PNG")
    return [each.get_text() for each in figure.findobj(Text)]


def drawn(figure, name):
    return figure.findobj(lambda artist: artist.get_gid() == name)


def every_picture(capture):
    yield from (draw(capture) for draw in (kvforensics.timeline, kvforensics.plot_tenants, kvforensics.plot_health))
    yield kvforensics.plot_slot(capture, 0)
    yield kvforensics.plot_kv(capture)
    yield from (kvforensics.plot_context(capture, int(number)) for number in capture.requests.index[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "events",
    [
        [pool()],
        [pool(), on("scrub", None, 0, 1)],
        [pool(), arrive("a", [1])],
        [pool(slots=1, page=1), arrive("a", [1]), write("a", 0, 1), read("a", 0, 1)],
        [pool(), arrive("a", [1]), read("a", 0, 1)],
        named("字" * 500, "_b", None),
        crowd(60, writers=16, tenants=20),
    ],
    ids=["empty", "no request", "no slot", "no claims", "blank read", "odd names", "many tenants"],
)
def test_odd_captures_draw(tmp_path, events):
    assert all(texts(figure) for figure in every_picture(imported(tmp_path, events)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shown"), [("<script>", "<script>"), ("$x^$", "$x^$"), ("a|\x1b[2J", r"a|\x1b[2J")])
def test_names_stay_text(tmp_path, name, shown):
    capture = imported(tmp_path, named(name, "b", name, name))
    naming = [any(shown in text for text in texts(figure)) for figure in every_picture(capture)]
    assert naming == [True, True, True, True, False, True]


def test_a_context_has_a_lane_for_each_writer_with_the_wrong_positions_marked(tmp_path):
    figure = kvforensics.plot_context(imported(tmp_path, incident()), "b")
    assert {"itself", "a (acme)", "38 tokens wrong\nF1"} <= set(texts(figure))
    [bars] = drawn(figure, "wrong")
    assert [each.get_extents().intervalx.tolist() for each in bars.get_paths()] == [[1, 39]]


@pytest.mark.slow
def test_a_slots_life_shows_both_holders_and_only_the_first_ones_write(tmp_path):
    figure = kvforensics.plot_slot(imported(tmp_path, incident()), 30, "decode")
    assert {"a (acme)", "b (beta)", "F1  unfilled-page"} <= set(texts(figure))
    held = [path.get_extents().intervalx.tolist() for bars in drawn(figure, "held") for path in bars.get_paths()]
    assert held == [[0.125, 0.5], [0.875, 2.875]]
    assert [set(line.get_xdata()) for line in drawn(figure, "written")] == [{0.25}]


def test_the_grid_of_tenants_counts_tokens_in_the_writers_row_and_the_readers_column(tmp_path):
    [axes] = kvforensics.plot_tenants(imported(tmp_path, crowd(7, writers=2, tenants=2))).axes
    columns, rows = ([each.get_text() for each in side] for side in (axes.get_xticklabels(), axes.get_yticklabels()))
    cells = [(each.get_position(), each.get_text()) for each in axes.texts if "read" in each.get_text()]
    assert {(rows[y], columns[x]): text for (x, y), text in cells} == {
        ("owner-0", "guest-0"): "4 read",
        ("owner-1", "guest-1"): "3 read",
    }


@pytest.mark.slow
def test_health_gives_the_figures_of_its_table(tmp_path):
    figure = kvforensics.plot_health(imported(tmp_path, incident()), "decode")
    assert {"Pool decode: peak occupancy 60.9%", "Hit ratio: 0.0%", "Median to reuse: 375 ms"} <= set(texts(figure))
    assert drawn(figure, "unscrubbed")[0].get_paths()[0].get_extents().y1 == 39


@pytest.mark.slow
def test_the_heat_map_shows_the_findings_slots_and_loses_no_outlier(tmp_path):
    kv = np.ones((12, 2, 2, 8, 128), np.float32)
    kv[3, 1, 0, 5, 77], kv[9, 0, 1, 2, 3] = -500, np.nan
    figure = kvforensics.plot_kv(captured(tmp_path / "capture", leak(look(0, kv))))
    cells = figure.axes[1].images[0].get_array()
    assert (len(cells), cells[3].max(), cells[4].max()) == (12, 500, 1)
    assert np.flatnonzero(cells.mask.any(axis=1)).tolist() == [9]
    assert {"NaN or infinite", "tenant acme", "bad read"} <= set(texts(figure))


@pytest.mark.slow
def test_without_ipympl_exploring_gives_the_plain_timeline_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvforensics.plots.explorer", None)
    assert any("pip install ipympl" in each for each in texts(kvforensics.explore(imported(tmp_path, incident()))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        ("timeline", {"pool": "nowhere"}, "give one of these"),
        ("timeline", {"slots": (9, 3)}, "start < stop"),
        ("timeline", {"slots": (900, 903)}, "more than 64 slots"),
        ("timeline", {"times": "now"}, "times must be"),
        ("timeline", {"finding": "F9"}, "no finding"),
        ("plot_context", {"request": "c"}, "no request"),
        ("plot_slot", {"slot": 64, "pool": "decode"}, "slots 0 to 63"),
        ("plot_slot", {"slot": "1"}, "whole number"),
        ("plot_kv", {"slots": range(10**9)}, "4,096 slots"),
    ],
)
def test_bad_arguments_are_named(tmp_path, draw, options, message):
    with pytest.raises(BadInput, match=message):
        getattr(kvforensics, draw)(imported(tmp_path, incident()), **options)
