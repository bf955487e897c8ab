"""Prefill and decode servers that share Mooncake's store beside NIXL, as in vLLM's recipe for it."""

import json
import subprocess
from pathlib import Path

from tests.engines.vllm.engine import NEW, Server, environment, serving
from tests.engines.vllm.scenarios import COMPLETIONS, completion
from tests.support import ROOT

_SGLANG_RIG = ROOT / ".rigs/sglang"  # it has Mooncake
STORE = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
STORE["kv_connector_extra_config"] = {"load_async": True, "lookup_async": True}


def mooncake_master():
    [program] = _SGLANG_RIG.glob("lib/*/site-packages/mooncake/mooncake_master")
    return program


def mooncake_environment(folder, release):
    """The variables with which an engine finds the store."""
    (folder / "site").mkdir()
    (folder / "site/mooncake").symlink_to(mooncake_master().parent)
    config = {"metadata_server": "P2PHANDSHAKE", "master_server_address": "127.0.0.1:50051", "protocol": "tcp"}
    (folder / "mooncake.json").write_text(
        json.dumps(config | {"global_segment_size": "64MB", "local_buffer_size": "32MB"})
    )
    return {
        "PYTHONPATH": f"{environment(release)['PYTHONPATH']}:{folder / 'site'}",
        "LD_LIBRARY_PATH": ":".join(str(each.parent) for each in (_SGLANG_RIG / "system").rglob("lib*.so.*")),
        "MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json"),
        "MC_FORCE_TCP": "1",
        "PYTHONHASHSEED": "0",
    }


def start_mooncake(folder):
    env = mooncake_environment(folder, NEW)
    with open(folder / "master.log", "w") as log:
        subprocess.Popen([mooncake_master()], env=environment(NEW) | env, stdout=log, stderr=log)
    return env


def serve(folder, prompts):
    """This function does the router's part. A request whose name ends in "-alone" goes straight to decode."""
    env = start_mooncake(Path(folder)) | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self"}

    def server(name, role, port):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        connector = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        connector["kv_connector_extra_config"] = {"connectors": [nixl, STORE]}
        plants = {"stores.mooncake": {}, "stores.swapped_pages": {"reader": "cmpl-cedar-alone-0"}}
        own_env = env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": port}
        return Server(folder, name, NEW, "tiny", 14, plants, own_env, kv_transfer_config=connector)

    prefill = server("prefill", "kv_producer", "5600")
    decode = server("decode", "kv_consumer", "5700")
    with serving(prefill, decode):
        for name, tokens in prompts.items():
            headers = {"Request_Id": name, "Tenant": name.partition("-")[0]}
            ticket = None
            if not name.endswith("-alone"):
                first = completion(tokens, 1, kv_transfer_params={"do_remote_decode": True, "do_remote_prefill": False})
                ticket = prefill.post(COMPLETIONS, first, **headers)["kv_transfer_params"]
            decode.post(COMPLETIONS, completion(tokens, 6, kv_transfer_params=ticket), **headers)
