import io
from itertools import combinations

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import kvforensics
from kvforensics.plots.style import INK
from tests.gpu_scenes import eventful, recorded, sample
from tests.support import kept

MEMORY, EMPTY = "#8794a1", "#eceff2"


def drawn(figure):
    """Whether a colour was really drawn at a moment and a height of the strip."""
    image = imread(io.BytesIO(figure.png()))[::-1, :, :3]

    def has(colour, moment, height):
        x, y = figure.gpus.axes.transData.transform((moment, height)).astype(int)
        return abs(image[y, x] - to_rgb(colour)).max() < 0.03

    return has


def keys(figure):
    return {each.get_label() for each in figure.gpus.shown_entries}


def test_there_is_no_strip_without_samples(tmp_path):
    for capture in (kept("demo-leak"), recorded(tmp_path / "capture", [])):
        assert kvforensics.timeline(capture).gpus is None


@pytest.mark.slow
def test_the_strip_shows_memory_errors_and_strangers_and_follows_the_zoom(tmp_path):
    figure = kvforensics.timeline(eventful(tmp_path / "capture"), whole=True)
    has = drawn(figure)
    assert (has(MEMORY, 10, 0.2), has(EMPTY, 10, 0.3), has(MEMORY, 30, 0.4)) == (True, True, True)
    assert [has(INK, moment, 0.59) for moment in (10, 30, 45)] == [False, True, False]
    assert (has(INK, 60, 0.81), has(MEMORY, 85, 0.05), len(keys(figure))) == (True, False, 5)
    figure.panels[0].axes.set_xlim(45, 55)
    assert drawn(figure)(MEMORY, 46, 0.2)
    assert keys(figure) == {"GPU memory in use", "corrected ECC error"}
    assert figure.gpus.axes.texts[0].get_text() == "pool kv-0\nat most 40.0 of 80.0 GiB"


def test_memory_that_is_not_told_does_not_look_empty(tmp_path):
    samples = [sample(second, mig=True, memory_used=None, memory_total=None) for second in (0, 50, 100)]
    figure = kvforensics.timeline(recorded(tmp_path / "capture", samples))
    assert keys(figure) == {"GPU memory not known"}
    assert figure.gpus.axes.texts[0].get_text().endswith("MIG; memory not known")


@pytest.mark.slow
def test_many_gpus_overlap_nothing_and_those_left_out_are_counted(tmp_path):
    figure = kvforensics.timeline(eventful(tmp_path / "capture", gpus=10), pool="kv-9", whole=True)
    figure.png()
    axes = figure.gpus.axes
    assert axes.texts[-1].get_text().startswith("pool kv-9")
    assert any("8 of 10 GPUs shown" in each.get_text() for each in figure.overview.axes.texts)
    artists = [*axes.texts, *axes.get_yticklabels(), axes.xaxis.label, *figure.legends, figure.panels[0].axes]
    boxes = [each.get_window_extent() for each in artists]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
