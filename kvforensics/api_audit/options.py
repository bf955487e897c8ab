"""What the user asked for: the endpoint, the tenants' keys, and the limits."""

import ipaddress
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from kvforensics.audit.http_client import KEY_VARIABLE, ServerAddress, api_key
from kvforensics.errors import BadInput

SECOND_KEY_VARIABLE = "KVFORENSICS_SECOND_API_KEY"
CHAT = "chat"
COMPLETIONS = "completions"
API_PATHS = {CHAT: "/chat/completions", COMPLETIONS: "/completions"}


@dataclass(frozen=True)
class Tenant:
    name: str
    key_variable: str
    key: str = field(repr=False)


@dataclass(frozen=True)
class Limits:
    requests: int
    tokens: int
    requests_per_minute: float


@dataclass(frozen=True)
class ApiAuditOptions:
    address: ServerAddress  # its root is the whole base path, such as /v1
    api: str | None  # None tries chat, and then completions
    model: str
    tenants: tuple[Tenant, Tenant]
    limits: Limits
    rounds: int
    prompt_words: int
    answer_tokens: int
    timeout: float

    @property
    def has_two_keys(self) -> bool:
        return self.tenants[0].key != self.tenants[1].key

    @property
    def exposes_key(self) -> bool:
        """Whether a key would cross a network unencrypted."""
        try:
            is_local = ipaddress.ip_address(self.address.host).is_loopback
        except ValueError:
            is_local = self.address.host == "localhost"
        return bool(self.tenants[0].key) and not self.address.secure and not is_local


def tenants_from_environment() -> tuple[Tenant, Tenant]:
    first = api_key()
    second = api_key(SECOND_KEY_VARIABLE)
    if second and not first:
        raise BadInput(f"{SECOND_KEY_VARIABLE} is set, but {KEY_VARIABLE} is not; put the first tenant's key there")
    second_variable = SECOND_KEY_VARIABLE if second else KEY_VARIABLE
    return Tenant("alice", KEY_VARIABLE, first), Tenant("bob", second_variable, second or first)


def parse_base_url(url: str) -> tuple[ServerAddress, str | None]:
    """The base URL as OpenAI's clients take it, and the API if the URL ends in one. No path at all means /v1."""
    address = ServerAddress.parse(url)
    if "://" not in url:
        raise BadInput("start the URL with https://, or with http:// for a server that has no TLS")
    path = urlsplit(url).path.rstrip("/")
    try:
        is_valid = url.isprintable() and bool(address.host.encode("idna"))
    except UnicodeError:
        is_valid = False
    if not is_valid:
        raise BadInput("the URL has a control character or an invalid host name; write it like https://HOST/v1")
    for api, suffix in API_PATHS.items():
        if path.endswith(suffix):
            return replace(address, root=path.removesuffix(suffix)), api
    return replace(address, root=path or "/v1"), None
