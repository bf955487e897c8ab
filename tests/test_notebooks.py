"""Every notebook, as `kvforensics lab` lays it out, on every kept capture."""

import json
import re
import shutil

import nbclient
import nbformat
import pytest

from kvforensics.cli.main import main
from tests.analysis.reveal.rig import save_tokenizer
from tests.collector.flight import ROTATE, Flight, roomy, traffic
from tests.scenes import A_HAS_LEFT, B_ARRIVES, A, incident, named, pool, read
from tests.support import KEPT, ROOT, imported, kept

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def executed(case, names, **settings):
    """Each notebook's outputs. One kernel runs them all, and forgets its variables between them."""
    cells = []
    owners = []
    for name in names:
        own = [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(case / f"{name}.ipynb", as_version=4).cells]
        cells += own
        owners += [name] * len(own)
    for cell in cells:
        for setting, value in settings.items():
            cell.source = re.sub(rf"(?m)^{setting} = .*", f"{setting} = {value!r}", cell.source)
    outputs = {name: [] for name in names}
    for name, cell in zip(owners, nbclient.execute(nbformat.v4.new_notebook(cells=cells), cwd=case).cells, strict=True):
        outputs[name] += cell.get("outputs", ())
        assert not [output for output in outputs[name] if output.get("name") == "stderr"]
    return outputs


def shown(outputs, kind="text/html"):
    return "\n".join(output.data[kind] for output in outputs if kind in output.get("data", {}))


def lab(case, *arguments):
    assert main(["lab", *map(str, arguments), "--case", str(case), "--no-start"]) == 0
    return case


@pytest.mark.parametrize("name", KEPT)
def test_every_notebook_runs_on_every_kept_capture(tmp_path, name):
    outputs = executed(lab(tmp_path / "case", *kept(name).paths), NOTEBOOKS)
    [row] = [line for line in (ROOT / "captures/README.md").read_text().splitlines() if line.startswith(f"| `{name}`")]
    verdict = row.split("|")[3].strip(" `").upper()
    assert f">{verdict}</b>" in shown(outputs["triage"])
    assert all(shown(outputs[each], "image/png") for each in set(NOTEBOOKS) - {"postmortem"})
    assert (tmp_path / "case/postmortem.html").exists()
    assert not (tmp_path / "case/reveals.jsonl").exists()


@pytest.mark.parametrize(
    ("events", "verdict"), [(incident(), "LEAK"), ([pool()], "INCONCLUSIVE")], ids=["imported", "no requests"]
)
def test_every_notebook_runs_on_imported_events(tmp_path, events, verdict):
    imported(tmp_path, events)
    outputs = executed(lab(tmp_path / "case", tmp_path / "capture"), NOTEBOOKS)
    assert f">{verdict}</b>" in shown(outputs["triage"])


def test_every_notebook_runs_on_a_flight_recorder_that_is_still_writing(tmp_path):
    flight = Flight(tmp_path / "flight", keep=10**7).feed([roomy(), *A_HAS_LEFT[1:], *traffic(0, 40), ROTATE])
    flight.feed([*traffic(40, 50), ROTATE, B_ARRIVES, read("b", 0, 4), *traffic(50, 55)]).pipeline.commit()
    (flight.folder / "segment-000001.h5").unlink()
    outputs = executed(lab(tmp_path / "case", flight.folder), NOTEBOOKS)
    assert "b (beta) read 4 tokens of a (acme)" in shown(outputs["triage"])
    assert "still recording" in (tmp_path / "case/postmortem.html").read_text()


def test_compare_says_that_the_upgrade_fixed_the_incident(tmp_path):
    case = lab(tmp_path / "case", *kept("incident-0.5.19").paths)
    outputs = executed(case, ["compare"], AFTER=str(ROOT / "captures/incident-0.5.22"))["compare"]
    assert ">FIXED</b>" in shown(outputs)
    assert shown(outputs, "image/png")


def test_triage_runs_beside_a_capture_with_no_case(tmp_path):
    shutil.copytree(ROOT / "captures/demo-leak", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "notebooks/triage.ipynb", tmp_path)
    assert "beta-1 (beta) read 32 tokens" in shown(executed(tmp_path, ["triage"])["triage"])


def test_the_incidents_reader_writer_cause_and_trigger_are_named_and_its_marker_only_on_request(tmp_path):
    case = lab(tmp_path / "case", *kept("incident-0.5.19").paths)
    outputs = executed(case, NOTEBOOKS)
    for fact in ("beta-1 (beta) read 252 tokens of acme-1 (acme)", "an unfilled page", "longer than the prefill pool"):
        assert fact in shown(outputs["triage"])
        assert fact in (case / "postmortem.html").read_text()
    written = json.dumps(outputs) + "".join(file.read_text() for file in case.iterdir())
    assert "ZEBRA" not in written

    (tmp_path / "log.csv").write_text(
        "tenant,time,prompt_tokens\ncedar,2026-12-01 10:00,40\ndune,2026-12-02 10:00,900\n"
    )
    outputs = executed(case, ["exposure", "postmortem"], MODEL=MODEL, TENANT="acme", LOG=str(tmp_path / "log.csv"))
    assert "The door code is 7741-ZEBRA." in shown(outputs["exposure"])
    assert "1 likely response" in shown(outputs["exposure"])
    assert "7741-ZEBRA" in (case / "postmortem.html").read_text()
    assert "ZEBRA" not in (case / "redacted.html").read_text()
    assert "acme-1" in (case / "tenant.md").read_text()
    assert json.loads((case / "reveals.jsonl").read_text().splitlines()[0])["finding"] == "F1"


def test_a_program_that_runs_a_notebook_gets_a_reveal_as_an_output_that_clearing_removes(tmp_path):
    imported(tmp_path, named("a", "b"), tokens=True)
    model = save_tokenizer(tmp_path / "model", spelled={A[0]: "ZEBRA"})
    cell = nbformat.v4.new_code_cell(f"import kvforensics\nkvforensics.open('capture').reveal('F1', '{model}', 'case')")
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path)
    assert "ZEBRA" in shown(notebook.cells[0].pop("outputs"))
    assert "ZEBRA" not in json.dumps(notebook)
