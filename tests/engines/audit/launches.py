"""How to start a deployment of a real engine under `kvforensics audit`."""

import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from kvforensics.audit.http_client import KEY_VARIABLE
from tests.engines.sglang import servers as sglang
from tests.engines.vllm import engine as vllm
from tests.engines.vllm.shared_store import mooncake_environment

PORT = 31000
POOL = 768
CONTEXT = 512
PAGE = 16
VLLM_ADAPTERS = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2, "lora_modules": f"red={vllm.MODELS}/red"}
SGLANG_ADAPTERS = "--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"red={sglang.RIG}/models/red"
# With these, vLLM offers cache resets, sleep, the loading of adapters, and stored conversations.
_VLLM_ENDPOINTS = dict.fromkeys(
    ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"), "1"
)
_ADMIN_KEY = "--admin-api-key", "admin"  # without one, SGLang 1.0.1 refuses to load adapters or weights


class Launch(NamedTuple):
    arguments: list  # of `kvforensics audit`: the addresses, and then -- and the command
    environment: dict


def port(index):
    """Each server also uses the few ports after its own."""
    return PORT + 10 * index


def script(folder, *commands):
    """The command that starts all of these."""
    path = Path(folder, "serve.sh")
    path.write_text("".join(f"{shlex.join(map(str, each))} &\n" for each in commands) + "wait\n")
    return ["sh", path]


def beside(folder, server, *commands):
    """One server's launch, with the other processes that it needs."""
    _, *command = server.arguments
    return Launch([f"--url=127.0.0.1:{PORT}", "--", *script(folder, *commands, command)], server.environment)


def _sides(prefills):
    return [
        *(f"--prefill=127.0.0.1:{port(index)}" for index in range(prefills)),
        f"--decode=127.0.0.1:{port(prefills)}",
    ]


def _vllm_command(index, release, model, pool, options):
    options = {"max_model_len": CONTEXT, "max_num_batched_tokens": 128} | options
    return vllm.server_command(port(index), release, model, pool // PAGE + 1, **options)


def vllm_server(release, model, plants=None, env=None, pool=POOL, **options):
    environment = vllm.environment(release, plants=plants) | _VLLM_ENDPOINTS | (env or {})
    return Launch(["--", *_vllm_command(0, release, model, pool, options)], environment)


def vllm_sides(folder, release, model, plants=None, **options):
    """A prefill and a decode server, with NIXL between them."""

    def server(index, role):
        connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        command = _vllm_command(index, release, model, POOL, options | {"kv_transfer_config": connector})
        return ["env", f"VLLM_NIXL_SIDE_CHANNEL_PORT={port(index) + 5}", *command]

    environment = vllm.environment(release, plants=plants) | _VLLM_ENDPOINTS
    environment |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self"}
    command = script(folder, server(0, "kv_producer"), server(1, "kv_consumer"))
    return Launch([*_sides(1), "--", *command], environment)


def vllm_behind_router(folder, release, model):
    """A prefill and a decode server with Mooncake between them, and a router."""

    def server(index, role):
        connector = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
        connector["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
        return _vllm_command(index, release, model, POOL, {"kv_transfer_config": connector})

    environment = vllm.environment(release, plants={"transfers.mooncake": {}}) | mooncake_environment(folder, release)
    router = [sys.executable, Path(__file__).with_name("mooncake_router.py"), PORT, port(1), port(2)]
    command = script(folder, router, server(1, "kv_producer"), server(2, "kv_consumer"))
    return Launch([f"--url=127.0.0.1:{PORT}", "--", *command], environment)


def _sglang_environment(release, plants, env):
    return sglang.environment(release) | {"RIG_PLANTS": json.dumps(plants), KEY_VARIABLE: _ADMIN_KEY[1]} | (env or {})


def sglang_server(release, model, *flags, plants=None, env=None, pool=POOL, context=CONTEXT):
    command = sglang.server_command(PORT, "", pool, flags + _ADMIN_KEY, model, bool(plants), context)
    return Launch(["--", *command], _sglang_environment(release, plants, env))


def sglang_sides(
    folder, release, model, *flags, prefill_pools=(POOL,), decode_pool=POOL, plants=None, env=None, decode_flags=()
):
    """Prefill servers and a decode server, with Mooncake between them."""
    roles = [*(("prefill", pool, flags) for pool in prefill_pools), ("decode", decode_pool, flags + decode_flags)]
    servers = [
        sglang.server_command(port(index), role, pool, own_flags + _ADMIN_KEY, model, bool(plants), CONTEXT)
        for index, (role, pool, own_flags) in enumerate(roles)
    ]
    arguments = [*_sides(len(prefill_pools)), "--", *script(folder, *servers)]
    return Launch(arguments, _sglang_environment(release, plants, env))
