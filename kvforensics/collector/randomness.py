"""Telling a random key from something that a person made up.

Nothing proves that bytes are random: the hash of a password passes. Each test here refuses only what chance makes
very rare, so that fewer than one in ten million truly random keys is refused.
"""

import base64
import itertools
import math
import operator
import re
import string
from collections.abc import Sequence

_LEAST_BYTES = 32
_LEAST_HEX_BYTES = 16  # hardly anyone's password is all hexadecimal digits
_LOOKED_AT = 128  # symbols
_RARE = 2.0**-32  # for each of a few hundred tests
_WORDS_BITS = 26
_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_LETTERS = b"etaoinsrhldcumfpgwybvkxjqz"  # from the most common in English


def why_not_random(content: bytes) -> str | None:
    """The content may be hexadecimal, base64 or raw bytes. The answer never quotes it."""
    text = b"".join(content.split())
    encoded = text.rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
    if re.fullmatch(rb"([0-9a-fA-F]{2})+", text):
        return _flaw(bytes.fromhex(text.decode()), _LEAST_HEX_BYTES, [int(chr(each), 16) for each in text], 16)
    if re.fullmatch(rb"[A-Za-z0-9+/]+", encoded) and len(encoded) % 4 != 1:
        if _is_words(encoded):
            return "it reads like a password"
        return _flaw(base64.b64decode(encoded + b"=="), _LEAST_BYTES, [_BASE64.index(each) for each in encoded], 64)
    return _flaw(content, _LEAST_BYTES, content, 256)


def _flaw(key: bytes, least_bytes: int, symbols: Sequence[int], alphabet: int) -> str | None:
    if len(key) < least_bytes:
        return "it is too short"
    if _is_text(key):
        return "it reads like a password"
    if _has_pattern(symbols[:_LOOKED_AT], alphabet) or _has_pattern(key[:_LOOKED_AT], 256):
        return "it follows a pattern"
    return None


def _is_text(key: bytes) -> bool:
    if len(key) < _LEAST_BYTES:
        return bool(re.fullmatch(rb"[\w !.-]+\n?", key))
    return key.decode(errors="ignore").encode() == key


def _is_words(encoded: bytes) -> bool:
    """Whether words and digits explain it far better than chance does. By chance, that happens once in 2**bits."""
    weights = [0.88**rank for rank in range(len(_LETTERS))]
    chances = dict.fromkeys(_BASE64, 0.07 / 12)  # the digits and the two signs
    for letter, weight in zip(_LETTERS, weights, strict=True):
        chances[letter] = 0.83 * weight / sum(weights)
        chances[ord(chr(letter).upper())] = 0.10 * weight / sum(weights)
    return sum(math.log2(chances[each] * len(_BASE64)) for each in encoded) > _WORDS_BITS


def _has_pattern(symbols: Sequence[int], alphabet: int) -> bool:
    """Few different symbols, or symbols that repeat or count up."""
    different = len(set(symbols))
    if math.comb(alphabet, different) * (different / alphabet) ** len(symbols) < _RARE:
        return True
    steps = [(after - before) % alphabet for before, after in itertools.pairwise(symbols)]
    for values in (symbols, steps):
        for distance in range(1, len(values) // 2 + 1):
            repeats = sum(map(operator.eq, values, values[distance:]))
            if math.comb(len(values) - distance, repeats) / alphabet**repeats < _RARE:
                return True
    return False
