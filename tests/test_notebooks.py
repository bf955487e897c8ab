"""Every notebook, as `kvforensics lab` lays it out, on every kept capture."""

import base64
import html
import json
import re
import shutil

import nbclient
import nbformat
import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.analysis.reveal.rig import SECRET, Tiny, captured, leak, look, rows, save_tokenizer
from tests.analysis.reveal.rig import words as token_words
from tests.collector.flight import ROTATE, Flight, roomy, traffic
from tests.gpu_scenes import eventful, uuid
from tests.scenes import A_HAS_LEFT, B_ARRIVES, A, incident, named, pool, read
from tests.support import KEPT, ROOT, imported, kept

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def executed(case, names, **settings):
    """Each notebook's outputs. One kernel runs them all. A setting is a variable, or an argument that is `None`."""
    cells = []
    owners = []
    for name in names:
        own = [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(case / f"{name}.ipynb", as_version=4).cells]
        cells += own
        owners += [name] * len(own)
    for cell in cells:
        for setting, value in settings.items():
            cell.source = re.sub(rf"(?m)^{setting} = .*", f"{setting} = {value!r}", cell.source)
            cell.source = re.sub(rf"\b{setting}=None", f"{setting}={value!r}", cell.source)
    outputs = {name: [] for name in names}
    for name, cell in zip(owners, nbclient.execute(nbformat.v4.new_notebook(cells=cells), cwd=case).cells, strict=True):
        outputs[name] += cell.get("outputs", ())
        assert not [output for output in outputs[name] if output.get("name") == "stderr"]
    return outputs


def shown(outputs, kind="text/html"):
    return "\n".join(output.data[kind] for output in outputs if kind in output.get("data", {}))


def words(outputs):
    """What a reader sees of the HTML."""
    return " ".join(html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", shown(outputs))).split())


def lab(case, *arguments):
    assert main(["lab", *map(str, arguments), "--case", str(case), "--no-start"]) == 0
    return case


@pytest.mark.parametrize("name", KEPT)
def test_every_notebook_runs_on_every_kept_capture(tmp_path, name):
    outputs = executed(lab(tmp_path / "case", *kept(name).paths), NOTEBOOKS)
    [row] = [line for line in (ROOT / "captures/README.md").read_text().splitlines() if line.startswith(f"| `{name}`")]
    verdict = row.split("|")[3].strip(" `").upper()
    assert f">{verdict}</b>" in shown(outputs["triage"])
    assert all(shown(outputs[each], "image/png") for each in {"triage", "request", "timelines", "cache-health"})
    for notebook, own in outputs.items():
        assert re.match(r"<div[^>]*><p[^>]*><b [^>]*>[A-Z -]+</b> ", shown(own[:1])), notebook
        assert not re.search(r"\b(None|NaN|nan|NaT|<NA>|Empty DataFrame)\b", words(own)), notebook
    if verdict == "CLEAN":
        assert re.search("Checked [0-9]+ requests.*with no gaps.*No wrong read was found", words(outputs["triage"]))
        assert "No letter was written" in words(outputs["exposure"])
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
    outputs = executed(case, ["compare"], after=str(ROOT / "captures/incident-0.5.22"))["compare"]
    executed(case, ["postmortem"])
    assert re.search("Is it over</dt><dd><b[^>]*>Fixed", (case / "postmortem.html").read_text())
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
    written = json.dumps(outputs) + "".join(file.read_text() for file in case.rglob("*.*"))
    assert "ZEBRA" not in written
    stretches = [
        "WRONG (F2) decode 0 1 allocated acme-1 (acme) nobody on record",
        "WRONG (F1) decode 1 to 252 2 to 253 allocated, never filled acme-1 (acme) nobody on record",
        "none prefill 0 236 allocated nobody on record nobody on record",
        "none decode 253 to 284 254 to 285 allocated acme-1 (acme) nobody on record",
    ]
    assert f"Held next by {' '.join(stretches)} F1" in words(outputs["request"])
    assert "has 2 requests: 1 clean, 1 leak" in words(outputs["request"])
    assert "Up to 285 tokens of earlier requests' KV lay unscrubbed in pool decode" in words(outputs["cache-health"])
    assert sorted(path.name for path in (case / "letters").glob("*.md")) == ["acme.md", "beta.md"]

    (tmp_path / "log.csv").write_text(
        "id,tenant,time,prompt_tokens\nr1,cedar,2026-12-01 10:00,40\nr2,dune,2026-12-02 10:00,900\n"
    )
    outputs = executed(case, ["exposure", "postmortem"], model=MODEL, log=str(tmp_path / "log.csv"), REVEAL="F1")
    report = (case / "postmortem.html").read_text()
    assert "suggests 1 more answer" in report and "ZEBRA" not in report
    executed(case, ["postmortem"], QUOTE_TEXT=True)
    assert "The door code is 7741-ZEBRA." in shown(outputs["exposure"])
    assert "1 likely response" in shown(outputs["exposure"])
    assert "7741-ZEBRA" in (case / "postmortem.html").read_text()
    assert "ZEBRA" not in (case / "redacted.html").read_text()
    assert "acme-1" in (case / "letters/acme.md").read_text()
    assert json.loads((case / "reveals.jsonl").read_text().splitlines()[0])["finding"] == "F1"


def test_a_program_that_runs_a_notebook_gets_a_reveal_as_an_output_that_clearing_removes(tmp_path):
    imported(tmp_path, named("a", "b"), tokens=True)
    model = save_tokenizer(tmp_path / "model", spelled={A[0]: "ZEBRA"})
    cell = nbformat.v4.new_code_cell(f"import kvforensics\nkvforensics.open('capture').reveal('F1', '{model}', 'case')")
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path)
    assert "ZEBRA" in shown(notebook.cells[0].pop("outputs"))
    assert "ZEBRA" not in json.dumps(notebook)


def test_the_first_hours_notebook_needs_no_capture(tmp_path):
    (tmp_path / "log.csv").write_text("request_id,tenant,prompt_tokens\nr1,acme,1\nr2,beta,90\n")
    case = lab(tmp_path / "case")
    assert "nothing could be examined" in words(executed(case, ["first-hour"])["first-hour"])
    said = words(executed(case, ["first-hour"], gateway_log=str(tmp_path / "log.csv"), vllm="0.29.0")["first-hour"])
    assert re.search("3 published leaks may apply.*clears nobody.*1 response met its trigger.* r1 acme 1 ", said)
    assert said.endswith("kvforensics capture -o flight --keep 10GB -- vllm serve ...")


def pictures(outputs):
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_gpus_are_in_the_table_and_under_the_timeline(tmp_path):
    height = kvforensics.timeline(eventful(tmp_path / "capture", gpus=2)).png()[20:24]
    outputs = executed(lab(tmp_path / "case", tmp_path / "capture"), ["cache-health", "triage"])
    said = words(outputs["cache-health"])
    assert "The last sample of 2 GPUs" in said
    assert re.search(rf"{uuid(1)} \S+ \S+ 61.0 80.0 0 5 2", said)
    assert base64.b64decode(shown(outputs["triage"], "image/png"))[20:24] == height


def test_stored_kv_is_drawn_and_its_text_revealed_only_on_request(tmp_path):
    model = Tiny()
    captured(tmp_path / "capture", leak(look(0, rows(model.values(SECRET)))))
    case = lab(tmp_path / "case", tmp_path / "capture", "--model", model.save(tmp_path / "model"))
    plain = executed(case, ["timelines", "exposure"])
    asked = executed(case, ["timelines", "exposure"], SHOW_KV=True, REVEAL="F1")
    assert "the raw KV of 12 slots" in words(plain["timelines"])
    assert pictures(asked["timelines"]) == pictures(plain["timelines"]) + 1
    assert token_words(SECRET) not in json.dumps(plain)
    assert f"from stored KV {token_words(SECRET)}" in words(asked["exposure"])
