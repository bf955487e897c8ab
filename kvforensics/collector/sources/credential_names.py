"""Names a tenant by a keyed digest of its credential. The name stays the same when the collector restarts."""

import hashlib
import os
import secrets
from functools import cached_property
from pathlib import Path

from kvforensics.collector import keys
from kvforensics.errors import BadInput, warn


def default_key_file() -> Path:
    """Used without --key-file, and only for these names. The key that protects the text is still never stored."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home, "kvforensics", "credential-key")


def tenant_name(key: bytes, hashed_credential: str) -> str:
    key_id = hashlib.blake2b(key=key, person=b"credential key", digest_size=2)
    digest = hashlib.blake2b(hashed_credential.encode(), key=key, person=b"credential", digest_size=8)
    return f"credential-{key_id.hexdigest()}-{digest.hexdigest()}"


class CredentialNames:
    def __init__(self, key: bytes | None = None) -> None:
        """`key` comes from --key-file. Without it, the default key file is created when it is first needed."""
        self._given_key = key

    def __call__(self, hashed_credential: str) -> str:
        return tenant_name(self._given_key or self._default_key, hashed_credential)

    @cached_property
    def _default_key(self) -> bytes:
        path = default_key_file()
        try:
            is_new = not path.exists()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            key = keys.load(path)
        except (OSError, BadInput):
            warn(f"{path} cannot be used, so this run's credentials cannot be looked up; give --key-file")
            return secrets.token_bytes(32)
        if is_new:
            warn(f"credentials are stored as digests under the new key {path}; keep it, or give --key-file")
        return key
