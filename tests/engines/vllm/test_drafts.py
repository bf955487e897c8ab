"""Drafts that need more than slots for their KV: recurrent states for each, or the target's own KV to read."""

import pytest

from tests.engines.vllm import configs
from tests.engines.vllm.configs import IMAGE, VISION_END, VISION_START
from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.test_connectors import connector
from tests.engines.vllm.test_features import stand_ins
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

DRAFTS = {"acceptance", "rejection", "ahead"}
DRAFT_STATES = DRAFTS | {"drafts reach a block's end", "prefill beside drafts", "local hit"}


def check_clean_but_for(served, *harmed):
    capture = served.capture
    assert capture.gaps.empty, capture
    assert {each.request for each in capture.requests.itertuples() if each.verdict != "clean"} == set(harmed), capture
    assert sorted(capture.requests.request) == sorted(served.replies)
    return capture


def test_qwen_3_5_with_mtp_and_images(tmp_path):
    """The second turn hits a state that was saved while drafts were accepted."""
    with_image = [*prompt(1, 10), VISION_START, IMAGE, VISION_END, *prompt(2, 12)]
    rounds = [
        [request("turn-1", prompt(3, 27), 24), request("red", with_image, 10, colour="red", joins_after=2)],
        [request("turn-2", prompt(4, 5), 6, continues="turn-1"), request("aborted", prompt(5, 9), 30, aborted_after=4)],
        [request("red-again", with_image, 3, colour="red"), request("blue", with_image, 3, colour="blue")],
        [request("forgetful", prompt(6, 3), 9)],
    ]
    plants = {"draft_states.qwen": {}, "draft_states.forgotten_acceptance": {"reader": "forgetful"}}
    options = configs.qwen_with_images(tmp_path) | {"speculative_config": configs.drafts("mtp", 1)}
    options |= {"env": configs.with_torchvision(NEW), "max_model_len": 96}
    served = script(tmp_path, NEW, rounds, blocks=26, plants=plants | stand_ins("late_device"), **options)
    assert served.noted() >= DRAFT_STATES | {"checkpoint"}
    assert [served.replies[name]["cached"] for name in ("turn-2", "red-again", "blue")] == [48, 32, 0]

    [forgotten] = served.noted("forgotten")
    position = forgotten["position"]
    assert served.noted("wrong state")[0] == {"what": "wrong state", "start": position + 1, "tokens": position}
    capture = check_clean_but_for(served, "forgetful")
    assert capture.hazards.empty, capture
    assert found(capture) == [("misplaced-read", "unknown", "forgetful", "forgetful", [[position, position + 1]])]
    assert list(capture.findings.pool) == ["kv-state"]


def test_states_for_three_drafts_beside_a_window_and_host_memory(tmp_path):
    """The fillers push the first turn off the device, so the second loads its prompt's state from the host."""
    rounds = [
        [request("turn-1", prompt(1, 37), 22), request("beside", prompt(2, 19), 12, joins_after=2)],
        [request(f"filler-{number}", prompt(number, 70), 2) for number in (3, 4, 5)],
        [request("turn-2", prompt(6, 5), 8, continues="turn-1")],
        [request("forgetful", prompt(7, 2), 9)],
    ]
    plants = {"draft_states.qwen": {}, "draft_states.forgotten_acceptance": {"reader": "forgetful"}}
    plants |= {"draft_states.window": {"size": 24}} | stand_ins("offloading", "late_device")
    options = configs.qwen_with_images(tmp_path) | {
        "speculative_config": configs.drafts("mtp", 3),
        "kv_transfer_config": connector("OffloadingConnector", cpu_bytes_to_use=4 << 20),
        "env": configs.with_torchvision(NEW),
        "max_model_len": 96,
    }
    served = script(tmp_path, NEW, rounds, blocks=26, plants=plants, **options)
    assert served.noted() >= DRAFT_STATES - {"local hit"}
    assert [(each["request"], each["tokens"]) for each in served.noted("external hit")] == [("turn-2", 32)]

    position = served.noted("forgotten")[0]["position"]
    capture = check_clean_but_for(served, "forgetful")
    assert capture.hazards.empty, capture
    assert sorted(capture.coverage.index) == ["kv-state", "kv-state-host", "kv-window", "kv-window-host"]
    assert found(capture) == [("misplaced-read", "unknown", "forgetful", "forgetful", [[position, position + 1]])]


def test_gemma_4_with_an_assistant_that_reads_its_kv(tmp_path):
    """The assistant's reads only steer drafts, which the target verifies. Its writes would harm the target's KV."""
    rounds = [
        [request("first", prompt(1, 40), 14), request("beside", prompt(2, 9), 10, joins_after=2)],
        [request("hit", prompt(1, 40), 6), request("other", prompt(3, 60), 4)],
        [request("writer", prompt(4, 36), 1)],
        [request("reader", prompt(4, 36), 1)],
    ]
    assistant = configs.dummy_model(tmp_path, configs.GEMMA_4_ASSISTANT, "assistant")["model"]
    options = configs.dummy_model(tmp_path, configs.GEMMA_4)
    options |= {"speculative_config": configs.drafts("mtp", 3, model=str(assistant)), "max_model_len": 96}
    plants = {"gemma_4.assistant_writes": {"writer": "writer"}}
    served = script(tmp_path, NEW, rounds, blocks=20, plants=plants, **options)
    assert served.noted() >= DRAFTS
    assert [(each["tokens"], each["into"]) for each in served.noted("assistant wrote")] == [
        (36, "model.layers.1.self_attn.attn")
    ]
    hits = [served.replies[name]["cached"] for name in ("hit", "reader")]
    assert hits == [32, 32]
    capture = check_clean_but_for(served, "reader")
    assert found(capture) == [("corrupt-read", "unknown", "reader", None, [[0, 32]])]


def test_mamba_2_with_ngram_drafts(tmp_path):
    """Its metadata has drafts' blocks in other fields than a gated delta net's."""
    rounds = [
        [request("turn-1", prompt(1, 5) * 5, 26), request("beside", prompt(2, 19), 6, joins_after=2)],
        [request("turn-2", prompt(3, 5), 4, continues="turn-1")],
        [request("forgetful", prompt(4, 2) * 2, 9)],
    ]
    plants = {"draft_states.mamba_2": {}, "draft_states.forgotten_acceptance": {"reader": "forgetful"}}
    options = configs.dummy_model(tmp_path, configs.NEMOTRON_H) | {"max_model_len": 96}
    options["speculative_config"] = configs.drafts("ngram", 2, prompt_lookup_min=1, prompt_lookup_max=2)
    served = script(tmp_path, NEW, rounds, blocks=24, plants=plants, **options)
    assert served.noted() >= DRAFT_STATES | {"checkpoint"}
    position = served.noted("forgotten")[0]["position"]
    capture = check_clean_but_for(served, "forgetful")
    assert capture.hazards.empty, capture
    assert found(capture) == [("misplaced-read", "unknown", "forgetful", "forgetful", [[position, position + 1]])]
