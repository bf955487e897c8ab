"""Tiny models that bring their own drafter, served with random weights, and the traffic for them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.sglang.image_models import QWEN_IDS, save_qwen_processor
from tests.engines.sglang.images import about, picture
from tests.engines.sglang.scenarios import mixed_requests, prompt
from tests.engines.sglang.servers import RIG, Server, environment, generation, serving

_SIZES = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 2048}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "dtype": "float32"}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
_QWEN_TEXT = _SIZES | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GEMMA_TEXT = _SIZES | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 16,
    "global_head_dim": 64,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
_CONFIGS = {
    "qwen": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        **QWEN_IDS,
        "text_config": _QWEN_TEXT,
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []},
    },
    "gemma": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": _GEMMA_TEXT,
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
    },
    "zaya": _SIZES
    | {
        "architectures": ["ZayaForCausalLM"],
        "model_type": "zaya",
        "num_hidden_layers": 2,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window": 16,
        "moe_intermediate_size": 16,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "router_hidden_size": 16,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.5}
            for kind in ("hybrid", "hybrid_sliding")
        },
    },
    "assistant": {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": 64,
        "text_config": _GEMMA_TEXT | {"num_kv_shared_layers": 2},
    },
}
_MTP_LAYER = {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_MODULES = ("qwen3_5", "qwen3_5_mtp", "gemma4_mm", "gemma4_mtp", "zaya")
_COMMON = "--load-format dummy --attention-backend triton --skip-server-warmup --chunked-prefill-size 128"
_QWEN = "--mamba-radix-cache-strategy extra_buffer --max-mamba-cache-size 40 --mamba-track-interval 64"
_QWEN += " --mm-attention-backend sdpa"
_GRAPHS = {"gpu_attention.graphs": {"sizes": [1, 3]}}


def _drafts(algorithm, steps, topk, tokens):
    return (
        f"--speculative-algorithm {algorithm} --speculative-num-steps {steps} --speculative-eagle-topk {topk}"
        f" --speculative-num-draft-tokens {tokens}"
    )


def _model(folder, name):
    config = _CONFIGS.get(name) or json.loads((RIG / "models" / name / "config.json").read_text()) | _MTP_LAYER
    path = Path(folder, name)
    path.mkdir()
    if name == "qwen":
        save_qwen_processor(path)
    (path / "config.json").write_text(json.dumps(config))
    return path


def _server(folder, release, model, flags, plants, pool=512):
    disabled = environment(release)["SGLANG_DISABLED_MODEL_ARCHS"].split(",")
    env = {
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(name for name in disabled if name not in _MODULES),
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "7",
        "SGLANG_SWA_EVICTION_INTERVAL": "4",
    }
    plants = {"drafters.weights": {}, "stand_ins.drafts": {}} | plants
    flags = f"{_COMMON} {flags}".split()
    return Server(folder, "server", release, pool, *flags, model=_model(folder, model), plants=plants, env=env)


def _short(*names, new=3):
    return [generation(name, prompt(name, 70), new) for name in names]


def _traffic(engine, last, **options):
    """Mixed requests; a conversation, whose first turn ends past a checkpoint; then `last`, one at a time."""

    def ask(body):
        return body["rid"], engine.post("/generate", body)

    with serving(engine), ThreadPoolExecutor(4) as clients:
        requests = mixed_requests(4)
        for body in requests:
            body["sampling_params"]["max_new_tokens"] = 16
        replies = dict(clients.map(ask, requests))
        history = prompt("chat", 120)
        for name, new in (("a-turn-1", 12), ("a-turn-2", 3)):
            replies |= [ask(generation(name, history, new, **options))]
            history += replies[name]["output_ids"] + prompt(name, 5)
        return replies | dict(ask(body | options) for body in last)


def _qwen_plants(folder):
    plants = {"drafters.qwen3_5": {}, "stand_ins.recurrence_with_drafts": {}, "gpu_attention.backend": {}}
    plants |= {"media_stand_ins.processor": {"name": "qwen_vl"}}
    return plants | {"stand_ins.late_device": {}, "drafters.rejected_state": {"path": f"{folder}/note"}}


def qwen(folder, release):
    """The flags of SGLang's recipe for Qwen3.6."""
    engine = _server(folder, release, "qwen", f"{_QWEN} {_drafts('EAGLE', 3, 1, 4)}", _qwen_plants(folder) | _GRAPHS)
    images = [about(name, picture("a"), prompt("question", 60)) for name in ("a-image", "a-image-again")]
    return _traffic(engine, images + _short("b-draft", new=16))


def qwen_with_trees_and_the_host_tier(folder, release):
    """Three prompts are pushed off the device by a long one. Two of them are then asked for again."""
    plants = _qwen_plants(folder) | {"stand_ins.host_tier_for_states": {}, "drafters.wrong_state_load": {}}
    flags = f"{_QWEN} {_drafts('EAGLE', 2, 2, 5)} --enable-hierarchical-cache --hicache-ratio 4"
    flags += " --hicache-io-backend direct --hicache-mem-layout page_first_direct"
    last = _short("b-draft", new=16) + _short("a-fault", "b-first", "c-first", new=1)
    last.append(generation("d-long", prompt("d-long", 230), 1))
    last += [generation(name, prompt(f"{name[0]}-first", 70), 3) for name in ("c-again", "b-fault")]
    return _traffic(_server(folder, release, "qwen", flags, plants, pool=256), last)


def zaya(folder, release):
    """Short convolutions beside sliding-window and full attention."""
    plants = {"gpu_attention.backend": {}, "stand_ins.recurrence": {}, "drafters.kept_state": {}}
    plants |= {"stale_window": {"start": 64, "stop": 68}}
    engine = _server(folder, release, "zaya", "--swa-full-tokens-ratio 0.6 --max-mamba-cache-size 40", plants)
    return _traffic(engine, _short("a-fault", "b-fault", "a-state", "b-state", new=2))


def gemma(folder, release):
    """The flags of SGLang's recipe for Gemma 4. Batches of up to three requests run in graphs, and larger ones not."""
    plants = {"drafters.gemma4": {}, "drafters.no_processor": {}}
    plants |= {"gpu_attention.backend": {"stale": ["b-copy", "a-copy"]}, **_GRAPHS}
    plants |= {"drafters.assistant_graphs": _GRAPHS["gpu_attention.graphs"]}
    plants |= {"drafters.frozen_attention": {"reader": "b-fault", "writer": "a-fault", "start": 5, "stop": 9}}
    flags = f"--speculative-draft-model-path {_model(folder, 'assistant')} {_drafts('NEXTN', 5, 1, 6)}"
    flags += " --swa-full-tokens-ratio 0.6 --tp-size 2"
    last = _short("a-copy", "b-copy", "a-fault", "b-fault")
    return _traffic(_server(folder, release, "gemma", flags, plants), last)


def glm(folder, release):
    """The flags of SGLang's recipe for GLM-5.3, on two ranks."""
    plants = {"drafters.glm": {}, "gpu_attention.backend": {"name": "dsa", "stale": ["b-copy", "a-copy"]}}
    flags = f"--page-size 64 --kv-cache-dtype fp8_e4m3 --tp-size 2 --attn-dp-size 2 {_drafts('EAGLE', 1, 1, 2)}"
    engine = _server(folder, release, "sparse", flags, plants, pool=768)
    return _traffic(engine, _short("a-copy", "b-copy"), routed_dp_rank=1)
