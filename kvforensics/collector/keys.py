"""The key file, which lets several hosts' captures be joined and their collectors authenticate each other.

A key that a person made up is refused. Nothing proves that bytes are random: the hash of a password passes. Each test
here refuses only what chance makes very rare, so that fewer than one in ten million random keys is refused.
"""

import base64
import contextlib
import hashlib
import itertools
import math
import operator
import os
import re
import secrets
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kvforensics.errors import BadInput

_MAX_FILE_BYTES = 4096
_MIN_BYTES = 32
_MIN_HEX_BYTES = 16  # lower, as hardly any password is all hexadecimal digits
_SYMBOLS_TESTED = 128
_NEGLIGIBLE = 2.0**-32  # the probability at which each of a few hundred tests refuses a random key
_ENGLISH_BITS = 26
_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_LETTERS_BY_FREQUENCY = b"etaoinsrhldcumfpgwybvkxjqz"


def load(path: Path) -> bytes:
    """Read the key from the file, which is created if it does not exist."""
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot use {path} as the key file: {error.strerror}; choose another path") from None
    flaw = "it is too long" if len(content) > _MAX_FILE_BYTES else why_not_random(content)
    if flaw:
        raise BadInput(
            f"{path} does not hold a random key ({flaw}), and whoever guesses the key can guess the text; "
            "name a new file to have one made, or fill it with `openssl rand -hex 32`"
        )
    return hashlib.blake2b(content.strip(), digest_size=32).digest()


def _create(path: Path) -> None:
    # The file is linked into place once it is complete, as two captures may start at the same moment.
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex(32).encode() + b"\n")
        draft.flush()
        os.link(draft.name, path)


def why_not_random(content: bytes) -> str | None:
    """The content may be hexadecimal, base64 or raw bytes. The answer never quotes it."""
    text = b"".join(content.split())
    if re.fullmatch(rb"([0-9a-fA-F]{2})+", text):
        return _find_flaw(bytes.fromhex(text.decode()), _MIN_HEX_BYTES, [int(chr(digit), 16) for digit in text], 16)
    encoded = text.rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
    if re.fullmatch(rb"[A-Za-z0-9+/]+", encoded) and len(encoded) % 4 != 1:
        if _looks_like_english(encoded):
            return "it reads like a password"
        return _find_flaw(base64.b64decode(encoded + b"=="), _MIN_BYTES, list(map(_BASE64.index, encoded)), 64)
    return _find_flaw(content, _MIN_BYTES, content, 256)


def _find_flaw(key: bytes, min_bytes: int, symbols: Sequence[int], alphabet_size: int) -> str | None:
    """`symbols` are the digits in which the file spells the key."""
    if len(key) < min_bytes:
        return "it is too short"
    if _is_text(key):
        return "it reads like a password"
    if _has_pattern(symbols[:_SYMBOLS_TESTED], alphabet_size) or _has_pattern(key[:_SYMBOLS_TESTED], 256):
        return "it follows a pattern"
    return None


def _is_text(key: bytes) -> bool:
    if len(key) < _MIN_BYTES:
        return bool(re.fullmatch(rb"[\w !.-]+\n?", key))
    return key.decode(errors="ignore").encode() == key


def _looks_like_english(encoded: bytes) -> bool:
    """A likelihood ratio test of words and digits against random base64, which passes once in 2**_ENGLISH_BITS."""
    weights = [0.88**rank for rank in range(len(_LETTERS_BY_FREQUENCY))]
    probabilities = dict.fromkeys(_BASE64, 0.07 / 12)  # for the digits, + and /
    for letter, weight in zip(_LETTERS_BY_FREQUENCY, weights, strict=True):
        probabilities[letter] = 0.83 * weight / sum(weights)
        probabilities[ord(chr(letter).upper())] = 0.10 * weight / sum(weights)
    return sum(math.log2(probabilities[symbol] * len(_BASE64)) for symbol in encoded) > _ENGLISH_BITS


def _has_pattern(symbols: Sequence[int], alphabet_size: int) -> bool:
    """Whether there are too few distinct symbols, or the symbols repeat or count up."""
    distinct = len(set(symbols))
    if math.comb(alphabet_size, distinct) * (distinct / alphabet_size) ** len(symbols) < _NEGLIGIBLE:
        return True
    differences = [(after - before) % alphabet_size for before, after in itertools.pairwise(symbols)]
    for values in (symbols, differences):
        for distance in range(1, len(values) // 2 + 1):
            repeats = sum(map(operator.eq, values, values[distance:]))
            if math.comb(len(values) - distance, repeats) / alphabet_size**repeats < _NEGLIGIBLE:
                return True
    return False
