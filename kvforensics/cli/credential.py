"""`tenants --credential`: finding the tenant that an API key or token stands for.

The credential is read from standard input, since `ps` and the shell's history would show an argument.
"""

import getpass
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.collector import keys
from kvforensics.collector.sources import credential_names
from kvforensics.errors import BadInput, warn
from kvforensics.events import credentials

if TYPE_CHECKING:
    from kvforensics.analysis.core import Analysis

_MAX_BYTES = 1 << 16


def read_digest(key_file: Path | None) -> str:
    """The name under which a collector with this key stores the credential that is typed or piped in."""
    path = key_file or credential_names.default_key_file()
    if not path.exists():
        raise BadInput(
            f"there is no key at {path}; give --key-file with the file that `capture` was given or, if it had none, "
            "with ~/.local/state/kvforensics/credential-key of the user who ran it"
        )
    key = keys.load(path)
    return credential_names.tenant_name(key, credentials.hashed(_read_credential()))


def _read_credential() -> bytes:
    try:
        given = getpass.getpass("Credential: ").encode() if sys.stdin.isatty() else sys.stdin.buffer.read(_MAX_BYTES)
    except EOFError:
        given = b""
    if len(given.strip().splitlines()) != 1:
        raise BadInput("give one credential, on one line of standard input, as the header had it")
    return given


def find_tenant(analysis: "Analysis", digest: str) -> str:
    """The tenant's name in the table, which is the gateway's name for it where a log is given."""
    from kvforensics.analysis.tenants.notification import tenant_statuses

    warn(f"the credential's digest is {digest}")
    tenant = analysis.attribution.capture_name(digest) if analysis.attribution else digest
    tenants = [status.tenant for status in tenant_statuses(analysis) if status.tenant is not None]
    other_keys = set(map(credentials.key_id_in, tenants)) - {None, credentials.key_id_in(digest)}
    if tenant not in tenants:
        if other_keys:
            raise BadInput("the capture's credentials were digested under another key; give that with --key-file")
        raise BadInput("no request in this capture has that credential; check that it is whole, as the header had it")
    if other_keys:
        raise BadInput(
            "parts of this capture were recorded under other keys, and may have this credential under other names; "
            "look it up in each part by itself, with that part's --key-file"
        )
    return tenant
