"""The servers that are audited, and the routing of requests to them."""

import secrets
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvforensics.audit import dialects, http_client
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.requests import AuditRequest, serial_of
from kvforensics.errors import BadInput
from kvforensics.text import printable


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
    adapters: list[str]
    context_length: int  # max_model_len; 0 if the server does not say
    dialect: dialects.Dialect = dialects.PLAIN
    _bootstrap_ports: dict[ServerAddress, int] = field(default_factory=dict)

    def set_engine(self, engine: str | None) -> None:
        self.dialect = dialects.BY_ENGINE.get(engine, dialects.PLAIN)
        if self.addresses.prefill and self.dialect not in (dialects.SGLANG, dialects.VLLM):
            raise BadInput("--prefill and --decode need SGLang or vLLM, and the capture shows neither; give --url")
        if self.dialect is dialects.SGLANG:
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
        chosen_prefill = prefill[prefix_hash % len(prefill)] if prefill else None
        return chosen_prefill, answering[serial_of(request.id) % len(answering)]

    def bootstrap_fields(self, prefill: ServerAddress) -> dict[str, Any]:
        """What SGLang's prefill and decode servers need to find each other."""
        port = self._bootstrap_ports[prefill]
        return {"bootstrap_host": prefill.host, "bootstrap_port": port, "bootstrap_room": secrets.randbits(62)}


def connect(addresses: ServerAddresses, model: str | None, seconds: float, poll: Callable[[], None]) -> Deployment:
    """Wait for the servers, and ask what they serve. `poll` raises if the engine has exited."""
    deadline = time.monotonic() + seconds
    for address in addresses.all:
        while not 0 < http_client.fetch(address, "/health")[0] < 500:
            poll()
            if time.monotonic() <= deadline:
                time.sleep(0.3)
            elif seconds:
                raise BadInput(
                    f"{address} did not answer within {seconds:g} s; check the address, or raise --start-seconds"
                )
            else:
                raise BadInput(f"{address} did not answer; check the address, and that the server is up")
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
    adapters = [str(entry["id"]) for entry in entries if entry.get("parent")]
    return Deployment(addresses, model, adapters, context if isinstance(context, int) else 0)
