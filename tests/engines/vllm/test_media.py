"""A context is what the client sent, whichever cache answers for its uuid (vllm#55547)."""

import base64
import io

import pytest
from PIL import Image

from tests.engines.isolation import isolated
from tests.engines.vllm.engine import MODELS, NEW, OLD, RIG, SOURCES, Run, Server, script, serving
from tests.engines.vllm.scenarios import words
from tests.engines.vllm.traffic import prompt, request
from tests.support import found
from tests.support import run as run_command

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def image(name, colour, uuid, text=1, question=()):
    """The image has positions 20 to 35."""
    tokens = [*prompt(text, 20), 9, *prompt(2, 20), *question]
    more = {"multi_modal_uuids": {"image": [uuid]}} if uuid else {}
    return [request(name, tokens, colour=colour, more=more, sampling={"logprobs": 1})]


def verdicts(capture):
    return dict(zip(capture.requests.request, capture.requests.verdict, strict=True))


def reused_uuid(modality, field, first, other):
    """One item in two texts, another item under its uuid in a third, and the first item there as a control."""

    def ask(name, item, uuid, text):
        tokens = [*prompt(text, 20), 9, *prompt(2, 20)]
        more = {"multi_modal_uuids": {modality: [f"{field} {uuid}"]}}
        return [request(f"{name} {field}", tokens, more=more, sampling={"logprobs": 1}, **{field: item})]

    return [
        ask("first", first, "x", 1),
        ask("again", first, "x", 3),
        ask("misnamed", other, "x", 4),
        ask("control", first, "y", 4),
    ]


def check_reused_uuids(run, **lengths):
    logprobs = {name: reply["logprob"] for name, reply in run.replies.items()}
    for field in lengths:
        assert logprobs[f"misnamed {field}"] == pytest.approx(logprobs[f"control {field}"], abs=1e-4)
    assert found(run.capture) == [
        ("foreign-read", "cache-key", f"misnamed {field}", f"first {field}", [[20, 20 + length]])
        for field, length in lengths.items()
    ]
    assert verdicts(run.capture) == {name: "leak" if name.startswith("misnamed") else "clean" for name in logprobs}


def test_a_reused_uuid_is_found_with_the_default_caches_and_honest_use_is_clean(tmp_path):
    rounds = [
        image("red", "red", "x"),
        image("blue", "blue", "y"),
        image("red-again", "red", "x"),
        image("red-renamed", "red", "z"),
        image("red-unnamed", "red", None),
        image("red-unnamed-again", "red", None),
        image("red-by-uuid", None, "x"),
        image("red-in-other-text", "red", "x", text=3),
        image("misnamed", "blue", "x"),
        image("misnamed-in-new-text", "blue", "x", text=4),
        image("red-in-new-text", "red", "z", text=4),
        image("blue-in-new-text", "blue", "y", text=4),
        image("ambiguous", None, "x"),
        # Hits on KV that was computed from red, for a request that had sent blue.
        image("red-after-misnamed", "red", "x", text=4),
        image("blue-after-misnamed", "blue", "x", text=4),
        image("green-after-misnamed", "green", "x", text=4),
        # The same, where that request had a hit on red's KV and computed only what follows the image.
        image("misnamed-with-question", "blue", "x", question=prompt(5, 16)),
        image("red-with-question", "red", "x", question=prompt(5, 16)),
        image("red-renamed-with-question", "red", "z", question=prompt(5, 16)),
        image("red-with-other-question", "red", "x", question=prompt(6, 16)),
    ]
    rounds += [[request(f"embedded-{index}", [0] * 40, embeddings=seed)] for index, seed in enumerate((1, 1, 2))]
    options = {"model_impl": "transformers", "enable_prompt_embeds": True}
    run = script(tmp_path, NEW, rounds, "images", 60, capture=["--tokens"], **options)
    replies = run.replies
    hits = {name: reply["cached"] for name, reply in replies.items() if reply["cached"] > 16}
    whole = dict.fromkeys(("red-again", "red-unnamed-again", "red-by-uuid", "misnamed", "ambiguous"), 48)
    whole |= {f"{colour}-after-misnamed": 48 for colour in ("red", "blue", "green")}
    whole |= dict.fromkeys(("misnamed-with-question", "red-renamed-with-question", "red-with-other-question"), 48)
    assert hits == whole | {"embedded-1": 32, "red-with-question": 64}
    # With no prefix hit, the engine still answers about the other image.
    answered = replies["misnamed-in-new-text"]["logprob"]
    assert answered == pytest.approx(replies["red-in-new-text"]["logprob"], abs=1e-4)
    assert answered != pytest.approx(replies["blue-in-new-text"]["logprob"], abs=1e-4)
    # So that KV is right for a client that sends red, and for no other.
    for colour in ("red", "blue", "green"):
        answered = replies[f"{colour}-after-misnamed"]["logprob"]
        assert answered == pytest.approx(replies["red-in-new-text"]["logprob"], abs=1e-4)
        assert answered != pytest.approx(replies["blue-in-new-text"]["logprob"], abs=1e-4)
    answered = replies["red-with-question"]["logprob"]
    assert answered == pytest.approx(replies["red-renamed-with-question"]["logprob"], abs=1e-4)
    assert found(run.capture) == [
        ("foreign-read", "cache-key", "misnamed", "red", [[20, 48]]),
        ("foreign-read", "cache-key", "misnamed-in-new-text", "red", [[20, 36]]),
        ("tainted-read", "cache-key", "blue-after-misnamed", "misnamed-in-new-text", [[20, 48]]),
        ("foreign-read", "cache-key", "green-after-misnamed", "misnamed-in-new-text", [[20, 48]]),
        ("foreign-read", "cache-key", "misnamed-with-question", "red", [[20, 48]]),
    ]
    not_clean = {name: verdict for name, verdict in verdicts(run.capture).items() if verdict != "clean"}
    assert not_clean == {
        "misnamed": "leak",
        "misnamed-in-new-text": "leak",
        "ambiguous": "inconclusive",
        "red-after-misnamed": "inconclusive",
        "blue-after-misnamed": "corrupt",
        "green-after-misnamed": "leak",
        "misnamed-with-question": "leak",
        "red-with-question": "inconclusive",
    }


@pytest.mark.parametrize(
    ("release", "options"),
    [
        pytest.param(OLD, {}, id="older release"),
        pytest.param(NEW, {"mm_processor_cache_type": "shm", "distributed_executor_backend": "mp"}, id="shared memory"),
    ],
)
def test_each_cache_that_can_answer_for_a_uuid(tmp_path, release, options):
    rounds = reused_uuid("image", "colour", "red", "blue")
    run = script(tmp_path, release, rounds, "images", 30, model_impl="transformers", **options)
    check_reused_uuids(run, colour=16)


def test_a_sound_or_its_embedding_under_a_reused_uuid(tmp_path):
    """Embeddings bypass the processor cache, so there it is the encoder cache that answers."""
    made = run_command(RIG / "bin/python", SOURCES / "audio_model.py", MODELS / "tiny", tmp_path / "audio")
    assert made.returncode == 0, made.stderr
    rounds = reused_uuid("audio", "pitch", 0.1, 0.5) + reused_uuid("audio", "audio_embeddings", 1, 2)
    run = script(tmp_path, NEW, rounds, tmp_path / "audio", 60, enable_mm_embeds=True)
    check_reused_uuids(run, pitch=25, audio_embeddings=16)


def chat(colour, uuid, text, encoding="png", **more):
    url = None
    if colour:
        file = io.BytesIO()
        Image.new("RGB", (32, 32), colour).save(file, encoding)
        url = {"url": f"data:image/{encoding};base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [
        {"type": "image_url", "image_url": url, "uuid": uuid},
        {"type": "text", "text": f"{words(prompt(text, 20))} <image> {words(prompt(2, 20))}"},
    ]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 2, "temperature": 0, **more}


def _serve(folder):
    asked = {
        "red": ("acme", chat("red", "x", 1)),
        "red as a bitmap": ("acme", chat("red", "x", 1, "bmp")),
        "samples": ("acme", chat("green", "y", 5, n=2, temperature=1)),
        "beams": ("acme", chat("green", "y", 6, n=2, use_beam_search=True)),
        "misnamed": ("beta", chat("blue", "x", 1)),
        "own by uuid": ("acme", chat(None, "x", 3)),
        "another's by uuid": ("cedar", chat(None, "x", 7)),
        "misnamed by uuid": ("beta", chat(None, "x", 4)),
    }
    server = Server(folder, "server", NEW, "images", 60, model_impl="transformers")
    with serving(server):
        return {
            name: server.post("/v1/chat/completions", body, Tenant=who)["id"] for name, (who, body) in asked.items()
        }


def test_a_reused_uuid_is_found_on_a_server(tmp_path):
    ids = isolated(_serve, tmp_path)
    capture = Run(tmp_path, "server").capture
    assert found(capture) == [
        ("foreign-read", "cache-key", ids["misnamed"], ids["red"], [[20, 48]]),
        ("foreign-read", "cache-key", ids["misnamed by uuid"], ids["red"], [[20, 36]]),
    ]
    names = {response: name for name, response in ids.items()}
    not_clean = capture.requests.query("verdict != 'clean'")
    assert {names[row.request]: row.verdict for row in not_clean.itertuples()} == {
        "misnamed": "leak",
        "misnamed by uuid": "leak",
        "another's by uuid": "inconclusive",
    }
