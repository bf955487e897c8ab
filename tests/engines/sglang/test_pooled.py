"""Caches that pool tokens: healthy traffic is clean, and a fault in each of their tables is found exactly."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvforensics
from tests.engines.sglang import image_models, images
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import RIG, Server, environment, generation, isolated, serving
from tests.engines.sglang.test_features import total
from tests.engines.sglang.test_serving import HARMLESS
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

RELEASE = "1.0.1"
MODEL_FILES = {"deepseek_v4", "deepseek_v4_nextn", "glm5_next", "glm5_next_nextn"}
MTP = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
MTP += " --speculative-num-draft-tokens 4"
GLM = "--dsa-prefill-backend trtllm --dsa-decode-backend trtllm --kv-cache-dtype fp8_e4m3"
GLM += " --attention-backend triton --max-mamba-cache-size 40"
GRAPHS = {"gpu_attention.graphs": {"sizes": [2, 3]}}
PICTURES = {"a-image": "a", "a-again": "a", "c-image": "c", "b-image": "b"}
OTHER = prompt("other", 258)


def save_glm_with_processor(folder):
    """The rig's model, with its vision tower. An image becomes a token for each 28 by 28 pixels."""
    folder.mkdir()
    tokens = {"image_start": "<|begin_of_image|>", "image": "<|image|>", "image_end": "<|end_of_image|>"}
    tokens |= {"video_start": "<|begin_of_video|>", "video": "<|video|>", "video_end": "<|end_of_video|>"}
    image_models.save_tokenizer(folder, list(tokens.values()))
    config = json.loads((RIG / "models/pooled/config.json").read_text()) | {"language_model_only": False}
    config |= {f"{name}_token_id": number for number, name in enumerate(tokens, 3)}
    processor = {"processor_class": "Glm5NextProcessor"}
    for name, settings in {
        "config": config,
        "preprocessor_config": processor | {"image_processor_type": "Glm5NextImageProcessor"},
        "video_preprocessor_config": processor | {"video_processor_type": "Glm5NextVideoProcessor"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))


def traffic(folder, model, flags, pool, plants, alone):
    """Healthy requests first. Then each of `alone`, which has as many tokens after the first page as it says."""
    disabled = set(environment(RELEASE)["SGLANG_DISABLED_MODEL_ARCHS"].split(",")) - MODEL_FILES
    env = {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(disabled)}
    env |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
    flags += " --load-format dummy --skip-server-warmup --chunked-prefill-size 256 --decode-log-interval 5"
    engine = Server(folder, "server", RELEASE, pool, *flags.split(), model=model, plants=plants, env=env)
    replies = {}

    def ask(name, tokens, new):
        replies[name] = engine.post("/generate", generation(name, tokens, new))
        return tokens + replies[name].get("output_ids", [])  # the guard may have stopped it

    with serving(engine), ThreadPoolExecutor(4) as clients:
        # Decode steps fill the page, and end a group of each size. The rest of the conversation finds it cached.
        # With MTP, a hit on a page takes the token after it too.
        system = ask("a-first", prompt("system", 250), 10)[:257]
        lengths = {f"c-{length}": length for length in (2, 3, 7, 12, 21)}
        list(clients.map(lambda name: ask(name, system + prompt(name, lengths[name] - 1), 20), lengths))
        for name, seed in PICTURES.items() if "media_stand_ins.processor" in plants else ():
            parts = prompt("intro", 9), images.picture(seed, size=(112, 112)), prompt("question", 233)
            replies[name] = engine.post("/generate", images.about(name, *parts, mark=(3, 4, 5)))
        ask("a-other", OTHER, 5)
        for name, length in alone.items():
            ask(name, system + prompt(name, length - 1), 5)
            if replies[name]["status"] != 200 and name != "b-stray":  # the guard has evicted what the next one needs
                ask(f"a-first-after-{name}", system, 1)
                ask("a-other", OTHER, 2)
        ask("a-victim", OTHER, 2)
    return replies


def served(folder, model, flags, pool, plants, alone):
    replies = isolated(traffic, folder, model, flags, pool, plants, alone)
    assert {reply["status"] for reply in replies.values()} == {200}
    assert all(replies[name]["meta_info"]["cached_tokens"] == 256 for name in ("c-2", "a-victim", *alone))
    assert total(replies, "num_retractions")
    assert "graph: True" in (folder / "server.log").read_text()
    if "EAGLE" in flags:
        assert 0 < total(replies, "spec_num_correct_drafts") < total(replies, "spec_num_proposed_drafts")
    return kvforensics.open(folder / "server")


def check(capture, *findings, hazards=frozenset()):
    """b-stray also writes its first entry over a-other's second, and so reads whatever its own slot held before."""
    stray = [finding for finding in found(capture) if finding[2] == "b-stray"]
    assert stray[0][:2] == ("foreign-read", "unfilled-page"), "its page was to have been used before"
    assert all(positions == [[259, 260]] for *_, positions in stray)
    expected = [*findings, *stray, ("foreign-read", "stray-write", "a-victim", "b-stray", [[7, 8]])]
    assert found(capture) == expected, capture
    assert capture.gaps.empty, capture
    assert all(count or "media" in pool for pool, count in capture.coverage.fingerprints.items())
    assert set(capture.requests.query("verdict != 'clean'").request) == {finding[2] for finding in expected}
    assert set(capture.hazards.kind) <= HARMLESS | hazards, capture


def stale(reader, writer, start, stop):
    return "foreign-read", "stale-pointer", reader, writer, [[start, stop]]


def unfilled_ring(folder, start, stop):
    return "foreign-read", "unfilled-page", "b-tail", json.loads((folder / "note").read_text()), [[start, stop]]


def test_deepseek_v4_with_mtp_on_two_ranks(tmp_path):
    plants = {"deepseek_v4_kernels.install": {}, "stand_ins.drafts": {}, "stand_ins.late_device": {}}
    plants |= GRAPHS | {"pooled_plants.compressed": {"path": f"{tmp_path}/note"}}
    alone = {"b-keys": 5, "b-entry": 5, "b-window": 5, "b-overlap": 5, "b-tail": 126, "b-stray": 5}
    capture = served(tmp_path, "compressed", f"--tp-size 2 --swa-full-tokens-ratio 0.1 {MTP}", 25600, plants, alone)
    check(
        capture,
        stale("b-keys", "a-other", 0, 256),
        stale("b-entry", "a-other", 128, 256),
        stale("b-window", "a-other", 250, 251),
        stale("b-overlap", "a-other", 252, 256),
        unfilled_ring(tmp_path, 257, 260),
    )
    pools = ["kv", "kv", "kv-window", "kv-compressor4", "kv-compressor128", "kv", "kv"]
    assert [re.sub(r"-tp\d", "", name) for name in capture.findings.pool] == pools
    assert {len(ranks) for ranks in capture.findings.pools} == {2}


def check_glm(folder, model, flags, plants, *findings):
    plants = {"kpool_kernels.install": {}, "gpu_attention.backend": {"name": "dsa"}} | plants | GRAPHS
    plants |= {"stand_ins.late_device": {}, "pooled_plants.pooled": {"path": f"{folder}/note"}}
    flags += f" {GLM}"
    capture = served(folder, model, flags, 4096, plants, {"b-keys": 5, "b-entry": 5, "b-tail": 6, "b-stray": 5})
    check(
        capture,
        *findings,
        stale("b-keys", "a-other", 0, 256),
        stale("b-entry", "a-other", 0, 256),
        unfilled_ring(folder, 260, 262),
        hazards={"unseen-write"},  # b-stray's latent goes to the right slot, and only its key does not
    )


def test_glm_flash_with_images_and_prefill_graphs_on_two_ranks(tmp_path):
    """b's image gets the hash of a's, and so b hits a's first page, and the recurrent state at its end."""
    save_glm_with_processor(tmp_path / "model")
    plants = {"gpu_attention.prefill_graphs": {"sizes": [8, 32]}, "media_stand_ins.processor": {"name": "glm4v"}}
    plants |= {"media_plants.colliding_hashes": {"pairs": [["b-image", "a-image"]]}}
    hits = [
        ("foreign-read", "cache-key", "b-image", "a-image", [[10, 256]]),
        ("foreign-read", "bad-transfer", "b-image", "a-image", [[255, 256]]),  # a hit on a state copies it
    ]
    check_glm(tmp_path, tmp_path / "model", "--tp-size 2 --mm-attention-backend sdpa", plants, *hits)


def test_glm_flash_with_mtp(tmp_path):
    """On a CPU, drafts run without overlap, which the model's default strategy for checkpoints needs."""
    check_glm(tmp_path, "pooled", f"{MTP} --mamba-radix-cache-strategy extra_buffer", {"kpool_kernels.drafts": {}})
