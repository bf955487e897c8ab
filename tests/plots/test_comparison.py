import pytest
from matplotlib.colors import to_hex

from kvforensics import compare, plot_comparison
from kvforensics.plots.style import RED
from tests.fix_scenes import both, hit_across_tenants, reproducer, timed
from tests.plots.test_pictures import drawn, texts
from tests.scenes import named, pool

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


@pytest.mark.slow
def test_each_side_has_its_bar_and_only_wrong_reads_are_red(tmp_path):
    after = timed([*reproducer(False), *hit_across_tenants()])
    figure = plot_comparison(compare(*both(tmp_path, reproducer(True), after)))
    assert {"cross-tenant-hit", "kv: hit ratio", "25.0%", "not on record"} <= set(texts(figure))
    assert figure.get_suptitle().startswith("Fixed: ")
    assert [bar.get_width() for side in ("BEFORE", "AFTER") for bar in drawn(figure, f"{side} in all")] == [2, 4]
    bars = [bar for axes in figure.axes for bar in axes.patches]
    assert [bar.get_gid() for bar in bars if to_hex(bar.get_edgecolor()) == RED] == ["BEFORE that read wrong KV"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "shown"),
    [
        ([pool()], "none on record"),
        (named("a", "b", pool_name="$x^$\x1b"), r"kv / $x^$\x1b: slots"),
        ([pool(f"{index}" + "字" * 200) for index in range(30)], "Recycling, in slots (3 of 31 pools)"),
    ],
    ids=["empty", "odd name", "many pools"],
)
def test_odd_captures_draw(tmp_path, after, shown):
    assert shown in texts(plot_comparison(compare(*both(tmp_path, [pool()], after))))
