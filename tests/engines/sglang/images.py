"""Traffic with images. Each scenario is run by `servers.isolated`, and returns what clients got."""

import base64
import hashlib
import io
import random
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import RIG, Server, generation, serving
from tests.engines.sglang.set_ups import set_up_server

_QWEN_MARK = 3, 5, 4  # the tokens that stand for an image in a prompt


def picture(seed, compression=6, size=(128, 96)):
    """The bytes of a PNG of noise. Qwen3-VL makes 12 tokens of it."""
    file = io.BytesIO()
    pixels = random.Random(seed).randbytes(size[0] * size[1] * 3)
    Image.frombytes("RGB", size, pixels).save(file, "PNG", compress_level=compression)
    return file.getvalue()


def about(name, *parts, mark=_QWEN_MARK, new=4, **more):
    """A request whose prompt is made of pictures and of lists of token ids."""
    tokens = [token for part in parts for token in (mark if isinstance(part, bytes) else part)]
    urls = [f"data:image/png;base64,{base64.b64encode(part).decode()}" for part in parts if isinstance(part, bytes)]
    return generation(name, tokens, new, image_data=urls or None, return_logprob=True, **more)


def _healthy(engine):
    """Returns the replies to prompts that share text, images or both. Together they overflow the pool."""
    intro = prompt("intro", 20)
    question = prompt("question", 9)
    in_turn = [
        about("a-first", intro, picture("a"), question),
        about("a-again", intro, picture("a"), question),
        about("a-recoded", intro, picture("a", compression=0), question),
        about("a-other", intro, picture("other"), question),
        about("a-text", intro, question),
        about("a-moved", prompt("moved", 57), picture("a"), question, picture("other")),  # a chunk ends in the image
    ]
    at_once = [about(f"c-{index}", prompt(index, 60), picture(index % 3), question, new=12) for index in range(6)]
    replies = {body["rid"]: engine.post("/generate", body) for body in in_turn}
    with ThreadPoolExecutor(6) as clients:
        replies |= clients.map(lambda body: (body["rid"], engine.post("/generate", body)), at_once)
    samples = about("d-samples", intro, picture("samples"), question)
    samples["sampling_params"]["n"] = 2
    return replies | {"d-samples": engine.post("/generate", samples)}


def all_models_but(module):
    """The environment under which 1.0.1 imports only this one, which saves seconds."""
    models = (RIG / "releases/1.0.1/sglang/srt/models").glob("*")
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(each.stem for each in models if each.stem != module)}


def _server(folder, release, set_up, faults, capture=()):
    set_up = f"tiny {set_up} --model-path {folder}/model --mm-attention-backend sdpa --model-impl sglang"
    faults = {"media_stand_ins.processor": {"name": "qwen_vl"}} | (faults or {})
    return set_up_server(folder, "server", release, set_up, faults, env=all_models_but("qwen3_vl_moe"), capture=capture)


def _ask_in_turn(engine, *bodies):
    return {body["rid"]: engine.post("/generate", body) for body in bodies}


def colliding(folder, release, set_up):
    """Healthy traffic. Then two images get the hash of a's: one behind the same text, and one behind other text."""
    fault = {"media_plants.colliding_hashes": {"pairs": [["b-hit", "a-private"], ["b-embedding", "a-private"]]}}
    engine = _server(folder, release, set_up, fault)
    with serving(engine):
        return _healthy(engine) | _ask_in_turn(
            engine,
            about("a-private", prompt("same", 10), picture("private"), prompt("end", 5)),
            about("b-hit", prompt("same", 10), picture("b"), prompt("end", 5)),
            about("b-embedding", prompt("own", 15), picture("b"), prompt("end", 5)),
        )


def colliding_for_good(folder, *capture):
    """b's image has the hash of a's, in each retry too. Each `-healthy` request has a salt, and its own hash."""
    same, own, end = prompt("same", 10), prompt("own", 15), prompt("end", 5)
    readers = "b-embedding", "b-embedding-retry", "b-hit", "b-hit-retry"
    fault = {"media_plants.colliding_hashes": {"pairs": [[reader, "a-private"] for reader in readers]}}
    engine = _server(folder, "1.0.1", "", fault, capture)
    with serving(engine):
        return _ask_in_turn(
            engine,
            about("b-embedding-healthy", own, picture("b"), end, cache_salt="healthy"),
            about("b-hit-healthy", same, picture("b"), end, cache_salt="healthy"),
            about("a-private", same, picture("private"), end),
            about("b-embedding", own, picture("b"), end),
            about("b-embedding-retry", own, picture("b"), end),
            about("b-hit", same, picture("b"), end),
            about("b-hit-retry", same, picture("b"), end),
            about("a-again", same, picture("private"), end),
            about("a-again-retry", same, picture("private"), end),
        )


def bidirectional(folder):
    """Gemma 4. In the last request, the image gets the hash of a's."""
    plants = {"drafters.weights": {}, "drafters.gemma4": {}, "gpu_attention.backend": {}}
    plants |= {"media_stand_ins.processor": {"name": "gemma4"}}
    plants |= {"media_plants.colliding_hashes": {"pairs": [["b-embedding", "a-first"]]}}
    flags = "--load-format dummy --attention-backend triton --mm-attention-backend sdpa --skip-server-warmup"
    options = {"model": f"{folder}/model", "plants": plants, "env": all_models_but("gemma4_mm")}
    engine = Server(folder, "server", "1.0.1", 400, *flags.split(), "--chunked-prefill-size", 128, **options)
    prompts = {
        "a-first": ("intro", 10, "a"),
        "a-again": ("intro", 10, "a"),
        "a-other": ("intro", 10, "other"),
        "a-chunked": ("long", 100, "a"),
        "c-evicting": ("c", 200, "c"),
        "b-embedding": ("own", 15, "b"),
    }
    bodies = [
        about(name, prompt(text, length), picture(image), prompt("end", 5), mark=[5])
        for name, (text, length, image) in prompts.items()
    ]
    with serving(engine):
        return _ask_in_turn(engine, *bodies)


def trusted_hashes(folder, release):
    """On the unmodified engine, b sends the SHA-256 of a's image with another image. c sends a's image, with none."""
    flags = "--trust-mm-content-hashes --mm-preprocess-cache-size-mb 16"
    engine = _server(folder, release, flags, None)
    claim = {"mm_content_hashes": [f"sha256:{hashlib.sha256(picture('a')).hexdigest()}"]}
    with serving(engine):
        return _ask_in_turn(
            engine,
            about("a-first", prompt("a", 10), picture("a"), **claim),
            about("c-cached", prompt("b", 10), picture("a")),
            about("b-claimed", prompt("b", 10), picture("b"), **claim),
        )
