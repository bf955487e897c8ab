"""Each engine as an operator would start it, and audits of them. The functions that audit are run by `isolated`."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from kvforensics.audit.http_client import ServerAddress, fetch
from tests.engines.audit import known_bugs, models, modes
from tests.engines.audit.launches import CONTEXT, POOL, PORT, vllm_server
from tests.engines.real_model import MODEL, TOKENIZER
from tests.engines.sglang import servers as sglang
from tests.engines.transformers.plans import RIG as TRANSFORMERS_RIG
from tests.engines.vllm import engine as vllm
from tests.support import CLI, QUIET, wait_for

_ADDRESS = ServerAddress("127.0.0.1", PORT)
_SABOTEUR = Path(__file__).with_name("saboteur.py")


def worded_model(parent):
    """Random weights, tiny, behind a real tokenizer."""
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"vocab_size": 49152, "max_position_embeddings": CONTEXT, "initializer_range": 0.3}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder := Path(parent, "worded"))
    for name in TOKENIZER:
        shutil.copy(hf_hub_download(MODEL, name), folder)
    return folder


def _sglang(model, saboteur):
    flags = ["--page-size", 16, "--chunked-prefill-size", 64]
    plants = {"stand_ins.streams": {}}
    if saboteur:  # only a graph pads a batch, and only a GPU's backend has graphs
        plants = {"gpu_attention.backend": {"name": "fa3"}, "gpu_attention.graphs": {"sizes": [9]}}
        plants["saboteur"] = saboteur
        flags += ["--attention-backend", "triton"]
    else:
        adapters = [f"{name}={sglang.RIG}/models/{name}" for name in ("red", "blue")]
        flags += ["--enable-lora", "--lora-backend", "torch_native", "--lora-paths", *adapters]
    command = sglang.server_command(PORT, "", POOL, flags, model, True, CONTEXT)
    return command, sglang.environment("1.0.1") | {"RIG_PLANTS": json.dumps(plants)}


def _vllm(model, saboteur):
    options = {"max_model_len": CONTEXT, "max_num_batched_tokens": 128}
    if not saboteur:
        options |= {"enable_lora": True, "max_lora_rank": 8, "lora_modules": f"red={vllm.MODELS}/red"}
    command = vllm.server_command(PORT, vllm.NEW, model, POOL // 16 + 1, **options)
    return command, vllm.environment(vllm.NEW, plants={"faults.saboteur": saboteur} if saboteur else None)


def _transformers(model, saboteur):
    program = [TRANSFORMERS_RIG / "serve.py"] if saboteur else [Path(sys.executable).with_name("transformers")]
    command = [sys.executable, *program, "serve", model, "--host", "127.0.0.1", "--port", PORT, "--device", "cpu"]
    command += ["--dtype", "float32", "--continuous-batching", "--cb-block-size", 16]
    command += ["--cb-num-blocks", POOL // 16, "--cb-max-batch-tokens", 64]
    settings = {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "RIG_SABOTEUR": json.dumps(list((saboteur or {}).values())),
    }
    return command, os.environ | QUIET | settings


ENGINES = {"transformers": _transformers, "sglang": _sglang, "vllm": _vllm}


def audit(output, arguments, environment=None):
    """Returns the exit status and the results. What it printed is beside its folder."""
    with open(f"{output}.log", "w") as log:
        command = list(map(str, [*CLI, "audit", "-o", output, *arguments]))
        status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
    assert status in (0, 1, 3), Path(f"{output}.log").read_text()
    return status, json.loads(Path(output, "audit.json").read_text())


def unfaulted(output, engine, model, options):
    command, environment = ENGINES[engine](model, None)
    return audit(output, [*options, "--", *command], environment)


def sabotaged(folder, engine, model, faults):
    """One recorded server, as in staging, and an audit for each fault in turn."""
    armed = Path(folder, "armed")
    victims = Path(folder, "victims")
    capture = Path(folder, "capture")
    audits = {}
    armed.write_text("")
    command, environment = ENGINES[engine](model, {"source": str(_SABOTEUR), "folder": folder})
    with open(f"{folder}/engine.log", "w") as log:
        command = list(map(str, [*CLI, "capture", "-o", capture, "--", *command]))
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    wait_for(lambda: server.poll() is not None or _is_healthy(), 600)
    assert server.poll() is None, Path(folder, "engine.log").read_text()[-6000:]
    for seed, fault in enumerate(faults):
        if engine == "sglang":  # a wrong hit leaves one page in two nodes of its tree
            wait_for(lambda: fetch(_ADDRESS, "/flush_cache")[0] == 200)
        victims.write_text("")
        armed.write_text(fault)
        options = ["--url", _ADDRESS, "--captures", capture, "--seed", seed, "--shrink-seconds", 20]
        status, results = audit(f"{folder}/{fault}", options)
        audits[fault] = status, results, list(map(int, victims.read_text().split()))
    return audits


def _is_healthy():
    time.sleep(0.5)
    return fetch(_ADDRESS, "/health")[0] == 200


def launched(folder, launch, options):
    return audit(Path(folder, "audit"), [*options, *launch.arguments], launch.environment)


def known_bug(folder, name):
    return launched(folder, known_bugs.RELEASES[name].launch(Path(folder)), [])


def on_release(folder, deployment, release, options):
    """`deployment` is a function of `known_bugs`."""
    Path(folder).mkdir()
    return launched(folder, getattr(known_bugs, deployment)(Path(folder), release), options)


def in_mode(folder, mode, options):
    return launched(folder, modes.MODES[mode](Path(folder)), options)


def on_vllm(folder, plants, options):
    return launched(folder, vllm_server(vllm.NEWEST, models.vllm_text(), plants), options)
