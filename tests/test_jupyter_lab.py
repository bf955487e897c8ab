"""`kvforensics lab` in real Chromium."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.analysis.reveal.rig import save_tokenizer
from tests.jupyter_lab import jupyter_lab
from tests.scenes import HOSTILE, A, arrive, crowd, end, named, on, pool, prefill, read
from tests.support import cli, imported, wait_for

pytestmark = pytest.mark.slow

# In fractions of the canvas.
PANEL_X = 0.45
PANEL_Y = 0.47


def test_the_timeline_names_what_is_under_the_pointer_jumps_to_a_finding_and_zooms(tmp_path):
    imported(tmp_path, crowd(90, writers=30, slots=300_000))
    with jupyter_lab(tmp_path, "capture") as lab:
        assert lab.url.startswith("http://127.0.0.1:")
        lab.run("timelines.ipynb")
        page = lab.page
        canvas = page.locator(".jupyter-matplotlib-canvas-div canvas").first
        readout = page.locator(".kvforensics-readout")

        def picture():
            return canvas.evaluate("canvas => canvas.toDataURL()")

        def slot_at(x, y):
            """Waits for the readout to change, as the kernel answers in its own time."""
            canvas.scroll_into_view_if_needed()
            before = readout.inner_text()
            box = canvas.bounding_box()
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            text = wait_for(lambda: (now := readout.inner_text()) != before and "slot " in now and now, 30)
            return int(re.search(r"slot ([\d,]+),", text)[1].replace(",", "")), text

        def redrawn_after(action):
            before = picture()
            action()
            wait_for(lambda: picture() != before, 30)

        wait_for(lambda: len(picture()) > 20_000)
        page.evaluate("window.jupyterapp.shell.expandLeft()")
        cell = page.locator(".jp-OutputArea-output", has=canvas).first
        assert cell.evaluate("cell => cell.clientWidth") >= canvas.bounding_box()["width"]
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        assert slot_at(PANEL_X, PANEL_Y)[0] < 30

        redrawn_after(lambda: page.locator(".widget-dropdown select").select_option(index=17))
        assert "r17 (guest-3) read 1 token of w17 (owner-3)" in readout.inner_text()
        slot, text = slot_at(PANEL_X, PANEL_Y)
        assert 170_000 <= slot < 170_004
        assert "KV of w17 (owner-3), written at" in text

        redrawn_after(page.get_by_role("button", name="Next", exact=True).click)
        assert abs(slot_at(PANEL_X, PANEL_Y)[0] - 180_000) < 5

        redrawn_after(page.get_by_role("button", name="Whole capture").click)
        wide = slot_at(PANEL_X, 0.3)[0] - slot_at(PANEL_X, 0.7)[0]
        redrawn_after(lambda: page.mouse.wheel(0, -120))
        assert 0.5 < (slot_at(PANEL_X, 0.3)[0] - slot_at(PANEL_X, 0.7)[0]) / wide < 0.8


def test_names_stay_text_in_every_cell_and_the_page_asks_no_other_host(tmp_path):
    script, formula, maths, escapes = HOSTILE
    imported(tmp_path, named(script, maths + formula, maths, escapes))
    with jupyter_lab(tmp_path, "capture") as lab:
        dialogs = []
        asked = []
        lab.page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
        lab.page.on("request", lambda request: asked.append(request.url))
        for notebook in ("triage.ipynb", "request.ipynb", "exposure.ipynb"):
            outputs = lab.run(notebook)
            wait_for(outputs.locator("td", has_text=script).count)
            assert outputs.locator("td", has_text=maths).count()
            assert not outputs.locator("mjx-container, script").count()
            assert "Traceback" not in "".join(outputs.all_inner_texts())
        assert "alert" not in dialogs
        assert [url for url in asked if not url.startswith((lab.url, "data:", "blob:"))] == []


def test_every_tenant_of_many_can_be_found_and_a_request_can_be_picked(tmp_path):
    script = HOSTILE[0]
    events = [pool(slots=512, page=1)]
    for number, tenant in enumerate([*(f"tenant-{number:02}" for number in range(70)), script]):
        events += prefill(f"r{number}", [10 + number, 11, 12], 4 * number, tenant)
        events += [arrive(f"thief-{number}", [1, 2, 3], "thief"), read(f"thief-{number}", 4 * number, 4 * number + 3)]
        events += [end(f"thief-{number}"), on("release", f"r{number}", 4 * number, 4 * number + 3), end(f"r{number}")]
    imported(tmp_path, events)
    with jupyter_lab(tmp_path, "capture") as lab:
        asked = []
        lab.page.on("request", lambda request: asked.append(request.url))
        lab.page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
        table = lab.run("exposure.ipynb").locator(".dt-container").first
        expect(table).to_contain_text("of 72 entries", timeout=120_000)
        for typed, tenant in (("tenant-41", "tenant-41"), ("alert", script)):
            table.get_by_role("searchbox").fill(typed)
            expect(table.locator("tbody tr")).to_have_text([re.compile(rf"{re.escape(tenant)}\s*exposed")])
        assert table.evaluate("table => table.scrollWidth <= table.clientWidth")
        assert len(list((tmp_path / "case/letters").glob("*.md"))) == 72
        assert [url for url in asked if not url.startswith((lab.url, "data:", "blob:", "beforeunload"))] == []

        outputs = lab.run("request.ipynb")
        box = lab.page.get_by_placeholder("Type or choose an id")
        for typed, answer in (("thief41", "The nearest ids: thief-41"), ("r41", "r41: its own text was read")):
            box.fill(typed)
            box.press("Enter")
            wait_for(outputs.filter(has_text=answer).count)


def copies_of(text, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


def case_that_shows(folder, expression):
    imported(folder, named("a", "b"), tokens=True)
    model = save_tokenizer(folder / "model", spelled={A[0]: "ZEBRA"})
    assert cli("lab", "capture", "--no-start", cwd=folder).returncode == 0
    source = f"import kvforensics\nrevealed = kvforensics.open_case().capture.reveal('F1', {str(model)!r}, '.')\n"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source + expression)], metadata=kernel)
    nbformat.write(notebook, folder / "case/text.ipynb")


def test_a_jupyter_that_the_user_started_shows_a_reveal_and_keeps_it_in_no_file(tmp_path):
    case_that_shows(tmp_path, "get_ipython().history_manager.db_log_output = True\nrevealed")
    with jupyter_lab(tmp_path, plain=True) as lab:
        wait_for(lab.run("text.ipynb").filter(has_text="ZEBRA").count)
        assert copies_of("4 exposed tokens", tmp_path / "case") == ["text-checkpoint.ipynb", "text.ipynb"]
        assert copies_of("ZEBRA", tmp_path / "case", tmp_path / "home") == []

        saved = tmp_path / "case/text.ipynb"
        lab.command("@jupyter-widgets/jupyterlab-manager:saveWidgetState")
        wait_for(lambda: lab.command("docmanager:save") or "ZEBRA" in saved.read_text())
        lab.command("notebook:clear-all-cell-outputs")
        wait_for(lambda: lab.command("docmanager:save") or "ZEBRA" not in saved.read_text())
    assert copies_of("ZEBRA", tmp_path / "case", tmp_path / "home") == []


def test_printed_text_is_only_in_its_notebook_and_goes_with_its_cell(tmp_path):
    case_that_shows(tmp_path, "print(revealed.text)")
    with jupyter_lab(tmp_path, "capture") as lab:
        wait_for(lab.run("text.ipynb").filter(has_text="ZEBRA").count)
        assert copies_of("ZEBRA", tmp_path / "case", tmp_path / "home") == ["text.ipynb"]
        assert not lab.page.locator(".jp-Dialog").count()
        lab.command("notebook:clear-all-cell-outputs", "docmanager:save")
        assert copies_of("ZEBRA", tmp_path / "case", tmp_path / "home") == []
