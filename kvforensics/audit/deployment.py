"""The servers that are audited, and which of them an ask goes to."""

import secrets
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvforensics.analysis.views.wording import printable
from kvforensics.audit import dialects, http_client
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.requests import AuditRequest, serial
from kvforensics.errors import BadInput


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
    context: int  # 0 where the server does not say
    dialect: dialects.Dialect = dialects.PLAIN
    _bootstrap_ports: dict[ServerAddress, int] = field(default_factory=dict)

    def speak(self, engine: str | None) -> None:
        self.dialect = dialects.of(engine)
        if self.addresses.prefill and self.dialect not in (dialects.SGLANG, dialects.VLLM):
            raise BadInput("--prefill and --decode need SGLang or vLLM, and the capture shows neither; give --url")
        for address in self.addresses.prefill if self.dialect is dialects.SGLANG else ():
            port = http_client.fetch(address, "/server_info")[1].get("disaggregation_bootstrap_port")
            if not isinstance(port, int):
                raise BadInput(f"{address}/server_info names no bootstrap port; is that the prefill server itself?")
            self._bootstrap_ports[address] = port

    def route(self, ask: AuditRequest) -> tuple[ServerAddress | None, ServerAddress]:
        """Prefill and decode. As with a router that minds the cache, prompts that start alike meet on one prefill."""
        prefill, answering = self.addresses.prefill, self.addresses.answering
        start = zlib.crc32(repr((ask.prompt or "")[:8]).encode())
        return prefill[start % len(prefill)] if prefill else None, answering[serial(ask.id) % len(answering)]

    def meeting(self, prefill: ServerAddress) -> dict[str, Any]:
        """Where SGLang's two servers find each other."""
        port, room = self._bootstrap_ports[prefill], secrets.randbits(62)
        return {"bootstrap_host": prefill.host, "bootstrap_port": port, "bootstrap_room": room}

    def silent(self) -> list[ServerAddress]:
        return [address for address in self.addresses.all if not address.is_listening()]


def _is_ready(address: ServerAddress) -> bool:
    status = http_client.fetch(address, "/health")[0]
    return 0 < status < 500


def reach(addresses: ServerAddresses, model: str | None, seconds: float, tend: Callable[[], None]) -> Deployment:
    """Wait for the servers, and learn what they serve. `tend` raises if waiting is in vain."""
    deadline = time.monotonic() + seconds
    for address in addresses.all:
        while not _is_ready(address):
            tend()
            if time.monotonic() > deadline:
                waited = f" within {seconds:g} s; check the address, or raise --start-seconds" if seconds else ""
                raise BadInput(f"{address} did not answer{waited or '; check the address, and that the server is up'}")
            time.sleep(0.3)
    address = addresses.answering[0]
    status, listing = http_client.fetch(address, "/v1/models")
    if status in (401, 403):
        raise BadInput(f"{address} refused us with status {status}; put its API key in {http_client.KEY_VARIABLE}")
    entries = listing.get("data")
    listed = [each for each in entries if isinstance(each, dict) and "id" in each] if isinstance(entries, list) else []
    bases = {str(each["id"]): each for each in listed if not each.get("parent")}
    # Several names for the same weights are one model.
    if model is None and len({str(each.get("root") or name) for name, each in bases.items()}) != 1:
        names = printable(", ".join(list(bases)[:5])) or "no model"
        raise BadInput(f"{address}/v1/models lists {names}; name the one to audit with --model")
    model = model or next(iter(bases))
    context = bases.get(model, {}).get("max_model_len")
    adapters = [str(each["id"]) for each in listed if each.get("parent")]
    return Deployment(addresses, model, adapters, context if isinstance(context, int) else 0)
