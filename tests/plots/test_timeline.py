import io
import re

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from matplotlib.patches import FancyArrowPatch
from matplotlib.text import Text

import kvforensics
from kvforensics.plots.palette import PALETTE
from kvforensics.plots.pointer import describe
from kvforensics.plots.style import RED
from kvforensics.plots.texture import PALE
from tests.scenes import crowd, incident, named, pool, prefill
from tests.support import ROOT, imported, kept

ACME, BETA = (np.array(to_rgb(colour)) for colour in PALETTE[:2])


def around(figure):
    """Gives the colours that were really drawn within some pixels of a moment and a slot."""
    image = imread(io.BytesIO(figure.png()))[::-1, :, :3]

    def colours(panel, moment, slot, reach):
        x, y = panel.axes.transData.transform((moment, slot + 0.5)).astype(int)
        return image[y - reach : y + reach + 1, x - reach : x + reach + 1].reshape(-1, 3)

    return colours


def has(colours, wanted):
    return (abs(colours - wanted).max(axis=1) < 0.03).any()


def texts(figure):
    return [each.get_text() for each in figure.findobj(Text)]


@pytest.mark.slow
def test_kv_has_its_writers_colour_and_turns_pale_once_handed_on(tmp_path):
    figure = kvforensics.timeline(imported(tmp_path, incident()))
    receiver, sender = figure.panels
    colours = around(figure)
    assert (sender.pool.name, receiver.pool.name) == ("prefill", "decode")
    assert np.allclose(colours(receiver, 0.4, 20, 2), ACME, atol=0.01)
    assert has(colours(receiver, 1.1, 45, 6), ACME + (1 - ACME) * PALE)
    assert has(colours(receiver, 1.1, 45, 6), BETA)
    assert not has(colours(receiver, 1.1, 45, 6), ACME)


def test_the_bad_read_is_outlined_where_and_when_it_happened(tmp_path):
    receiver, sender = kvforensics.timeline(imported(tmp_path, incident())).panels
    assert receiver.boxes.tolist() == [(0, 1.375, 2.75, 17, 55)]
    assert not len(sender.boxes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arrows", "note"),
    [("incident-0.5.19", 2, "filled 1 of 253 slots"), ("late-write", 2, "landed after its abort")],
)
def test_transfers_lead_from_the_senders_panel_to_the_receivers(name, arrows, note):
    figure = kvforensics.timeline(kept(name))
    drawn = [each for each in figure.artists if isinstance(each, FancyArrowPatch)]
    boxes = [panel.axes.get_position().padded(0.001) for panel in figure.panels]
    assert len(drawn) == arrows
    for tail, head in (each._posA_posB for each in drawn):
        assert any(box.contains(*tail) for box in boxes[1:])
        assert boxes[0].contains(*head)
    assert note in texts(figure)


@pytest.mark.slow
@pytest.mark.parametrize("readers", [1, 150, 3000])
def test_every_finding_of_one_slot_and_one_moment_leaves_red_in_a_large_pool(tmp_path, readers):
    capture = imported(tmp_path, crowd(readers, writers=37, slots=2_000_000))
    figure = kvforensics.timeline(capture, whole=True)
    colours, [panel] = around(figure), figure.panels
    assert len(capture.findings) == readers
    for finding in capture.findings.itertuples():
        moment = finding.first_read.timestamp() - figure.scene.clock.start
        assert has(colours(panel, moment, finding.slots[0][0], 7), to_rgb(RED)), finding.Index


@pytest.mark.slow
def test_it_opens_on_the_incident_and_counts_the_findings_out_of_view(tmp_path):
    capture = imported(tmp_path, crowd(400, writers=37, slots=2_000_000))
    figure = kvforensics.timeline(capture)
    [panel] = figure.panels
    assert np.ptp(panel.axes.get_ylim()) < 100
    assert np.ptp(panel.axes.get_xlim()) < figure.scene.clock.length / 4
    assert "1 of 400 findings in view" in texts(figure)
    assert any(each.startswith("F400 ") for each in texts(kvforensics.timeline(capture, finding="F400")))


def test_of_many_pools_the_one_with_the_finding_is_shown(tmp_path):
    others = [each for n in range(6) for each in (pool(f"p{n}"), *prefill(f"q{n}", [n], 0, pool=f"p{n}"))]
    figure = kvforensics.timeline(imported(tmp_path, [*others, *crowd(1)]))
    assert "kv" in [panel.pool.name for panel in figure.panels]
    assert "1 of 1 finding in view\n4 of 7 pools shown" in texts(figure)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "slot", "words"),
    [
        (0.2, 30, "held by a (acme), nothing written"),
        (0.4, 30, "KV of a (acme), written at 22:13:20.500"),
        (0.7, 30, "left over since 22:13:20.750"),
        (2.0, 30, "handed on to b (beta) at 22:13:21.125, and not written since"),
        (2.0, 30, "b (beta) read 38 tokens of a (acme)"),
        (2.0, 16, "KV of b (beta), copied here"),
        (2.0, 60, "empty"),
    ],
)
def test_what_is_under_the_pointer_is_named(tmp_path, moment, slot, words):
    figure = kvforensics.timeline(imported(tmp_path, incident()), "decode")
    assert words in "\n".join(describe(figure.scene, figure.panels[0], moment, slot + 0.5))


@pytest.mark.slow
def test_a_late_write_has_a_holder_apart_from_its_content_and_a_span_for_its_time():
    capture = kvforensics.open(ROOT / "captures/late-write")
    figure = kvforensics.timeline(capture)
    [decode] = [panel for panel in figure.panels if panel.pool.name == "decode"]
    colours = around(figure)
    assert has(colours(decode, 0.04, 30, 3), ACME)
    assert has(colours(decode, 2, 30, 8), ACME) and has(colours(decode, 2, 30, 8), BETA)
    assert re.search(r"held by beta-1 .* but with the KV of acme-1", describe(figure.scene, decode, 2, 30)[0])
    span = decode.spans[decode.spans["low"].argmin()]
    assert (span["left"], span["right"]) == pytest.approx((0.24, 1.03), abs=0.02)
    roles = capture.witness("F1").role.tolist()
    assert roles.index("landed") < roles.index("read")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_chinese_japanese_and_korean_names_are_drawn_as_they_are_written(tmp_path):
    figure = kvforensics.timeline(imported(tmp_path, named("请求", "요청", "株式会社")))
    figure.png()
    assert "tenant 株式会社" in texts(figure)
    assert any("요청 read 请求" in text for text in texts(figure))
