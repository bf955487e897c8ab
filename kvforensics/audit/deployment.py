"""The servers that are audited, and the routing of requests to them."""

import contextlib
import os
import secrets
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kvforensics.audit import http_client
from kvforensics.audit.api import dialects, endpoints
from kvforensics.audit.api.endpoints import Endpoint
from kvforensics.audit.api.schema import ApiSchema
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.requests import AuditRequest, serial_of
from kvforensics.doctor import model_config
from kvforensics.errors import BadInput
from kvforensics.text import printable

SCHEMA_PATH = "/openapi.json"
_SCHEMA_SECONDS = 120.0  # a server builds it when it is first asked


class ServerAddresses(NamedTuple):
    answering: list[ServerAddress]  # one server or router, or the decode servers
    prefill: list[ServerAddress]

    @property
    def all(self) -> list[ServerAddress]:
        return [*self.prefill, *self.answering]


@dataclass
class Deployment:
    addresses: ServerAddresses
    model: str
    model_path: str
    adapters: dict[str, str]  # by name, the path that the server gives
    context_length: int  # max_model_len; 0 if the server does not say
    schema: ApiSchema
    scratch: Path | None = None  # a folder that the engine reads; only if the audit started it
    dialect: dialects.Dialect = dialects.PLAIN
    default_endpoint: Endpoint = endpoints.COMPLETIONS
    only_embeds: bool = False  # so it is not asked to generate
    adapter_ids: dict[str, str] = field(default_factory=dict)  # by name
    _bootstrap_ports: dict[ServerAddress, int] = field(default_factory=dict)

    @cached_property
    def hidden_size(self) -> int:
        """0 if the model's config is not on this host."""
        config = model_config.find_config(self.model_path, "main", None, os.environ)
        return model_config.hidden_size(config) if config else 0

    def endpoint_of(self, request: AuditRequest) -> Endpoint:
        return endpoints.BY_NAME[request.endpoint] if request.endpoint else self.default_endpoint

    def may_serve(self, endpoint: Endpoint) -> bool:
        is_listed = self.schema.has(endpoint.path) or not self.schema.is_known
        return (
            is_listed
            and endpoint.engine in (None, self.dialect.engine)
            and not (self.only_embeds and endpoint.generates)
        )

    def set_engine(self, engine: str | None) -> None:
        self.dialect = dialects.BY_ENGINE.get(engine, dialects.PLAIN)
        if self.addresses.prefill and self.dialect not in (dialects.SGLANG, dialects.VLLM):
            raise BadInput("--prefill and --decode need SGLang or vLLM, and the capture shows neither; give --url")
        if self.dialect is dialects.SGLANG:
            # Its list of models has only the name under which it serves them.
            _, info = http_client.fetch(self.addresses.answering[0], "/server_info")
            self.model_path = str(info.get("model_path") or self.model_path)
            self.only_embeds = (
                http_client.fetch(self.addresses.answering[0], "/model_info")[1].get("is_generation") is False
            )
            for adapter in info.get("lora_paths") or ():
                match adapter:
                    case {"lora_name": str(name), "lora_id": str(adapter_id)}:
                        self.adapter_ids[name] = adapter_id
            for address in self.addresses.prefill:
                _, info = http_client.fetch(address, "/server_info")
                port = info.get("disaggregation_bootstrap_port")
                if not isinstance(port, int):
                    raise BadInput(f"{address}/server_info names no bootstrap port; is that the prefill server itself?")
                self._bootstrap_ports[address] = port

    def route(self, request: AuditRequest) -> tuple[ServerAddress | None, ServerAddress]:
        """Its prefill and its decode server. As with a cache-aware router, one prefix goes to one prefill server."""
        answering, prefill = self.addresses
        prefix_hash = zlib.crc32(repr((request.prompt or "")[:8]).encode())
        index = prefix_hash if request.server is None else request.server
        chosen_prefill = prefill[index % len(prefill)] if prefill else None
        return chosen_prefill, answering[serial_of(request.id) % len(answering)]

    def bootstrap_fields(self, prefill: ServerAddress) -> dict[str, Any]:
        """What SGLang's prefill and decode servers need to find each other."""
        port = self._bootstrap_ports[prefill]
        return {"bootstrap_host": prefill.host, "bootstrap_port": port, "bootstrap_room": secrets.randbits(62)}


def is_healthy(address: ServerAddress) -> bool:
    return 0 < http_client.fetch(address, "/health")[0] < 500


def wait_until_up(addresses: ServerAddresses, seconds: float, poll: Callable[[], None]) -> None:
    """`poll` raises if the engine has exited."""
    deadline = time.monotonic() + seconds
    for address in addresses.all:
        while not is_healthy(address):
            poll()
            if time.monotonic() <= deadline:
                time.sleep(0.3)
            elif seconds:
                raise BadInput(
                    f"{address} did not answer within {seconds:g} s; check the address, or raise --start-seconds"
                )
            else:
                raise BadInput(f"{address} did not answer; check the address, and that the server is up")


def connect(addresses: ServerAddresses, model: str | None) -> Deployment:
    """Ask the servers what they serve."""
    address = addresses.answering[0]
    status, listing = http_client.fetch(address, "/v1/models")
    http_client.require_authorized(address, status)
    entries = listing["data"] if isinstance(listing.get("data"), list) else []
    entries = [entry for entry in entries if isinstance(entry, dict) and "id" in entry]
    base_models = {str(entry["id"]): entry for entry in entries if not entry.get("parent")}
    # Several names for the same weights are one model.
    if model is None and len({str(entry.get("root") or name) for name, entry in base_models.items()}) != 1:
        names = printable(", ".join(list(base_models)[:5])) or "no model"
        raise BadInput(f"{address}/v1/models lists {names}; name the one to audit with --model")
    model = model or next(iter(base_models))
    context = base_models.get(model, {}).get("max_model_len")
    path = str(base_models.get(model, {}).get("root") or model)
    adapters = {str(entry["id"]): str(entry.get("root") or "") for entry in entries if entry.get("parent")}
    return Deployment(addresses, model, path, adapters, context if isinstance(context, int) else 0, _schema(address))


def _schema(address: ServerAddress) -> ApiSchema:
    call = http_client.HttpCall(address, _SCHEMA_SECONDS)
    with contextlib.suppress(*http_client.FAILURES), call.open(SCHEMA_PATH) as response:
        return ApiSchema(http_client.read_json(response))
    return ApiSchema({})
