"""Calls that change a server's state, such as a cache reset. Only a conversation's go to a server that is not ours."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from kvforensics.audit import http_client
from kvforensics.audit.api import answers
from kvforensics.audit.deployment import Deployment
from kvforensics.audit.http_client import JsonResponse, ServerAddress
from kvforensics.audit.requests import DONE, REFUSED, UNREACHABLE, AuditReply, AuditRequest

RESET_CACHE = "reset the prefix cache"
RESET_ALL_CACHES = "reset all caches"
PAUSE = "pause and resume"
SLEEP = "sleep and wake"
UPDATE_WEIGHTS = "reload the weights"
LOAD_ADAPTER = "load an adapter"
LOAD_ADAPTER_AT_SAME_PATH = "load an adapter from its last path"
REPLACE_ADAPTER = "replace an adapter in place"
UNLOAD_ADAPTER = "unload an adapter"
OPEN_SESSION = "open a session"
CLOSE_SESSION = "close a session"
ADAPTER_LOADS = LOAD_ADAPTER, LOAD_ADAPTER_AT_SAME_PATH, REPLACE_ADAPTER
FOR_ANY_CLIENT = OPEN_SESSION, CLOSE_SESSION

_ADAPTER_CONFIG = "adapter_config.json"
_VLLM_RESETS = "/reset_prefix_cache?reset_running_requests=true", "/reset_mm_cache", "/reset_encoder_cache"
_BUSY_SECONDS = 10.0  # a reset is refused while a request, a transfer or a save holds slots
_TIMEOUT = 600.0


class _Call(NamedTuple):
    path: str
    body: dict[str, Any]


def _calls(deployment: Deployment, name: str = "", adapter_path: str = "") -> dict[str, list[_Call]]:
    """By action. `name` is the adapter's or the session's."""
    adapter = {"lora_name": name, "lora_path": adapter_path}
    if deployment.dialect.engine == "vllm":
        load = [_Call("/v1/load_lora_adapter", adapter)]
        reset = _Call("/reset_prefix_cache", {})
        return {
            RESET_CACHE: [reset],
            RESET_ALL_CACHES: [_Call(path, {}) for path in _VLLM_RESETS],
            PAUSE: [_Call("/pause?mode=keep", {}), _Call("/resume", {})],
            SLEEP: [_Call("/sleep?level=1", {}), _Call("/wake_up", {})],
            UPDATE_WEIGHTS: [_Call("/collective_rpc", {"method": "reload_weights"}), reset],
            LOAD_ADAPTER: load,
            LOAD_ADAPTER_AT_SAME_PATH: load,
            REPLACE_ADAPTER: [_Call("/v1/load_lora_adapter", adapter | {"load_inplace": True})],
            UNLOAD_ADAPTER: [_Call("/v1/unload_lora_adapter", {"lora_name": name})],
        }
    if deployment.dialect.engine == "sglang":
        load = [_Call("/load_lora_adapter", adapter)]
        flush = [_Call("/flush_cache", {})]
        return {
            RESET_CACHE: flush,
            RESET_ALL_CACHES: flush,
            PAUSE: [_Call("/pause_generation", {"mode": "retract"}), _Call("/continue_generation", {})],
            SLEEP: [_Call(f"/{verb}_memory_occupation", {"tags": ["kv_cache"]}) for verb in ("release", "resume")],
            UPDATE_WEIGHTS: [_Call("/update_weights_from_disk", {"model_path": deployment.model_path})],
            LOAD_ADAPTER: load,
            LOAD_ADAPTER_AT_SAME_PATH: load,
            UNLOAD_ADAPTER: [_Call("/unload_lora_adapter", {"lora_name": name})],
            OPEN_SESSION: [_Call("/open_session", {"capacity_of_str_len": 1 << 20, "session_id": name})],
            CLOSE_SESSION: [_Call("/close_session", {"session_id": name})],
        }
    return {}


NAMES = (RESET_CACHE, RESET_ALL_CACHES, PAUSE, SLEEP, UPDATE_WEIGHTS, *ADAPTER_LOADS, UNLOAD_ADAPTER, *FOR_ANY_CLIENT)


def _template_adapter(deployment: Deployment) -> Path | None:
    """The folder of one of the server's adapters."""
    folders = (Path(path).absolute() for path in deployment.adapters.values() if path)
    return next((folder for folder in folders if (folder / _ADAPTER_CONFIG).is_file()), None)


def offered(deployment: Deployment, flags: set[str]) -> frozenset[str]:
    """`flags` are those of the servers' commands."""
    actions = {
        action
        for action, calls in _calls(deployment).items()
        if all(deployment.schema.has(call.path.partition("?")[0]) for call in calls)
    }
    if not deployment.scratch:
        actions &= set(FOR_ANY_CLIENT)
    if not _template_adapter(deployment):
        actions -= {*ADAPTER_LOADS, UNLOAD_ADAPTER}
    if flags.isdisjoint(("--enable-sleep-mode", "--enable-memory-saver")):
        actions.discard(SLEEP)
    if deployment.addresses.prefill:  # the two sides of a transfer cannot be stopped at one moment
        actions -= {PAUSE, SLEEP, *FOR_ANY_CLIENT}
    return frozenset(actions)


def why_not_offered(action: str, engine: str | None) -> str:
    needs = {
        ("vllm", LOAD_ADAPTER): "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and an adapter in a folder",
        ("vllm", SLEEP): "VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode",
        **{("vllm", each): "VLLM_SERVER_DEV_MODE=1" for each in (RESET_ALL_CACHES, PAUSE, UPDATE_WEIGHTS)},
        ("sglang", LOAD_ADAPTER): "an adapter in a folder",
        ("sglang", SLEEP): "--enable-memory-saver",
    }.get((engine or "", action))
    return f"it needs a server with {needs}" if needs else "the server does not offer it"


def _write_adapter(deployment: Deployment, request: AuditRequest) -> str:
    """One of the server's own adapters, scaled by the version, so that each version computes other KV."""
    template = _template_adapter(deployment)
    if not (template and deployment.scratch):
        return ""
    version = 0 if request.action == LOAD_ADAPTER_AT_SAME_PATH else request.adapter_version
    folder = deployment.scratch / f"{request.adapter}-{version}"
    if not folder.exists():
        folder.mkdir()
        for file in template.iterdir():
            if file.name != _ADAPTER_CONFIG:
                (folder / file.name).symlink_to(file)
    config = json.loads((template / _ADAPTER_CONFIG).read_bytes())
    config["lora_alpha"] = config.get("lora_alpha", 8) * (1 + request.adapter_version)
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(config))
    return str(folder)


def _post(address: ServerAddress, call: _Call) -> JsonResponse:
    with (
        contextlib.suppress(*http_client.FAILURES),
        http_client.HttpCall(address, _TIMEOUT).open(call.path, call.body) as response,
    ):
        answer = http_client.read_json(response)
        return 409 if answer.get("success") is False else response.status, answer
    return 0, {}


def _post_when_idle(address: ServerAddress, call: _Call) -> JsonResponse:
    deadline = time.monotonic() + _BUSY_SECONDS
    while (response := _post(address, call))[0] in (400, 409, 500) and time.monotonic() < deadline:
        time.sleep(0.05)
    return response


def perform(deployment: Deployment, request: AuditRequest) -> AuditReply:
    began = time.monotonic()
    adapter_path = _write_adapter(deployment, request) if request.action in ADAPTER_LOADS else ""
    calls = _calls(deployment, request.adapter or request.conversation or "", adapter_path).get(request.action or "")
    if not calls:
        return AuditReply(request, "", REFUSED, text="this engine has no such call")
    post = _post_when_idle if request.action in (RESET_CACHE, RESET_ALL_CACHES) else _post
    # All calls are made even after a failure, so that a server that paused is resumed.
    responses = [post(address, call) for call in calls for address in deployment.addresses.all]
    status, answer = next((response for response in responses if response[0] != 200), (200, {}))
    outcome = {200: DONE, 0: UNREACHABLE}.get(status, REFUSED)
    return AuditReply(request, "", outcome, status, answers.error_text(answer), seconds=time.monotonic() - began)
