"""The key file that lets the captures of several hosts be joined."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from pathlib import Path

from kvforensics.collector.randomness import why_not_random
from kvforensics.errors import BadInput

_MAX_BYTES = 4096


def load(path: Path) -> bytes:
    """The key in the file, which is made if it does not exist."""
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot use {path} as the key file: {error.strerror}; choose another path") from None
    flaw = "it is too long" if len(content) > _MAX_BYTES else why_not_random(content)
    if flaw:
        raise BadInput(
            f"{path} does not hold a random key ({flaw}), and whoever guesses the key can guess the text; "
            "name a new file to have one made, or fill it with `openssl rand -hex 32`"
        )
    return hashlib.blake2b(content.strip(), digest_size=32).digest()


def _create(path: Path) -> None:
    # Linked once it is whole, as two captures may start at the same moment.
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex(32).encode() + b"\n")
        draft.flush()
        os.link(draft.name, path)
