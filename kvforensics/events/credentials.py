"""Recognises credentials in HTTP headers. One leaves the HTTP process only as a hash, which the collector then keys."""

import hashlib
import re

_SECRET_WORD = re.compile(
    r"auth|authn|authorization|authentication|bearer|cookie2?|credentials?|jwt|passwd|password|sig|signature"
    r"|(api|access|secret|subscription)?key|(auth|access|api|id)?token|secret|assertion"
)
# A proxy's headers that say who was authenticated, such as X-Auth-Request-User and X-Api-Key-Alias.
_NAMING_WORDS = frozenset(
    ("account", "alias", "email", "group", "groups", "id", "name", "org", "owner", "team", "tenant", "user", "username")
)
_SECRET_VALUE = re.compile(rb"(?i:bearer) +\S+|eyJ[\w-]+\.[\w-]+\.[\w-]*|sk-[\w-]{20,}")
_SCHEME = re.compile(rb"^(?i:bearer|basic|token|api-?key) +")
_TENANT_NAME = re.compile(r"credential-([0-9a-f]{4})-[0-9a-f]{16}")  # the key's id, and the digest


def is_credential_header(header: str) -> bool:
    words = re.split("[-_]", header.lower())
    if any(word.startswith("session") for word in words):
        return True
    return words[-1] not in _NAMING_WORDS and any(map(_SECRET_WORD.fullmatch, words))


def is_credential(header: str, value: bytes) -> bool:
    return is_credential_header(header) or bool(_SECRET_VALUE.fullmatch(value))


def hashed(credential: bytes) -> str:
    """The same with or without a scheme such as `Bearer`."""
    return hashlib.sha256(_SCHEME.sub(b"", credential.strip())).hexdigest()


def key_id_in(tenant: str) -> str | None:
    """The id of the key that this tenant's credential was hashed with; None if it has an ordinary name."""
    match = _TENANT_NAME.fullmatch(tenant)
    return match[1] if match else None
