"""Keyed, one-way digests. The key is drawn for each capture and never stored, unless it comes from a key file.

A context id identifies a prefix of tokens. It is a protected counter sum: encrypt each (position, token), add the
blocks up, and encrypt the sum. That is a pseudorandom function of the prefix and, unlike a hash chain, it vectorises.
"""

import hashlib
import secrets
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvforensics.events.model import ALL_ZERO, FIRST_DIGEST, UNKNOWN
from kvforensics.events.runs import Array, grown

_MIN_DIGEST = np.uint64(FIRST_DIGEST)  # smaller values have special meanings


class _BlockCipher:
    """AES on single blocks, used as a pseudorandom function. Nothing is ever decrypted."""

    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES(key), modes.ECB()).encryptor()

    def encrypt(self, blocks: Array) -> Array:
        return np.frombuffer(self._encryptor.update(blocks.tobytes()), np.uint64).reshape(-1, 2)

    def digest(self, blocks: Array) -> Array:
        digests: Array = np.maximum(self.encrypt(blocks)[:, 0], _MIN_DIGEST)
        return digests


@dataclass(eq=False)
class PrefixSums:
    """One request's running sums."""

    sums: Array  # row i covers the model and the first i tokens
    length: int  # -1 for a request whose tokens do not determine its KV
    contents: dict[int, int]  # by position, a hash of the image or embedding that replaces a placeholder token


class Digests:
    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or secrets.token_bytes(32)
        self.key_id = self._derive("id").hex()
        self.seed = self._derive("weights").hex()
        self._token_cipher = _BlockCipher(self._derive("t"))
        self._context_cipher = _BlockCipher(self._derive("c"))
        self._fingerprint_cipher = _BlockCipher(self._derive("f"))

    def _derive(self, purpose: str, text: str = "") -> bytes:
        data = text.encode(errors="replace")
        return hashlib.blake2b(data, key=self._key, person=purpose.encode(), digest_size=16).digest()

    def of_salt(self, salt: str) -> str:
        return self._derive("salt", salt).hex()

    def new_prefix(self, context: str | None, contents: dict[int, int] | None = None) -> PrefixSums:
        """`context` names the model and adapter. If it is None, every context id of the request is UNKNOWN."""
        sums = np.frombuffer(self._derive("model", context or ""), np.uint64).reshape(1, 2).copy()
        return PrefixSums(sums, -1 if context is None else 0, contents or {})

    def encrypt_tokens(self, positions: Array, tokens: Array) -> Array:
        blocks = np.empty((len(tokens), 2), np.int64)
        blocks[:, 0] = positions
        blocks[:, 1] = tokens
        return self._token_cipher.encrypt(blocks)

    def extend(self, prefix: PrefixSums, start: int, tokens: Array) -> Array:
        """Replace a request's tokens from position `start` on, and return their context ids."""
        if start > prefix.length:
            return np.full(len(tokens), UNKNOWN, np.uint64)
        if prefix.contents:
            replaced = [prefix.contents.get(position, token) for position, token in enumerate(tokens.tolist(), start)]
            tokens = np.array(replaced, np.int64)
        prefix.length = start + len(tokens)
        prefix.sums = grown(prefix.sums, prefix.length + 1)
        sums = prefix.sums[start + 1 : prefix.length + 1]
        np.add.accumulate(self.encrypt_tokens(np.arange(start, prefix.length), tokens), out=sums)
        sums += prefix.sums[start]
        return self.context_ids(sums)

    def context_ids(self, sums: Array) -> Array:
        return self._context_cipher.digest(sums)

    def of_fingerprints(self, fingerprints: Array) -> Array:
        blocks = np.zeros((len(fingerprints), 2), fingerprints.dtype)
        blocks[:, 0] = fingerprints
        digests = self._fingerprint_cipher.digest(blocks)
        if np.count_nonzero(fingerprints) < len(fingerprints):
            digests[fingerprints == 0] = ALL_ZERO
        return digests
