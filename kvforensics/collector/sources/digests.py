"""Keyed, one-way digests. The key is drawn for each capture and never stored, unless it comes from a key file.

A context id is a protected counter sum: encrypt each (position, token), add the blocks up, encrypt the sum. That is
a pseudorandom function of the whole prefix, and unlike a hash chain it is vectorised.
"""

import hashlib
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvforensics.events.model import ALL_ZERO, FIRST_DIGEST, UNKNOWN
from kvforensics.events.runs import Array, grown

_LEAST = np.uint64(FIRST_DIGEST)


class _Permutation:
    """AES on single blocks, as a pseudorandom function. Nothing is ever decrypted."""

    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES(key), modes.ECB()).encryptor()

    def __call__(self, blocks: Array) -> Array:
        return np.frombuffer(self._encryptor.update(blocks.tobytes()), np.uint64).reshape(-1, 2)

    def digests(self, blocks: Array) -> Array:
        digests: Array = np.maximum(self(blocks)[:, 0], _LEAST)
        return digests


class Chain:
    """One request's running sums: row i stands for its model and first i tokens."""

    def __init__(self, start: Array) -> None:
        self.sums = start.reshape(1, 2).copy()
        self.length = 0  # -1 where its tokens do not decide its KV
        self.contents: dict[int, int] = {}  # by position: the image or embedding that stands in for the token

    def with_contents(self, at: int, tokens: Array) -> Array:
        if not self.contents:
            return tokens
        return np.array(
            [self.contents.get(position, token) for position, token in enumerate(tokens.tolist(), at)], np.int64
        )


class Digests:
    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or secrets.token_bytes(32)
        self.key_id = self._derive("id", "").hex()
        self.seed = self._derive("weights", "").hex()
        self._term, self._context, self._fingerprint = (_Permutation(self._derive(use, "")) for use in "tcf")

    def _derive(self, use: str, text: str) -> bytes:
        return hashlib.blake2b(
            text.encode(errors="replace"), key=self._key, person=use.encode(), digest_size=16
        ).digest()

    def of_salt(self, salt: str) -> str:
        return self._derive("salt", salt).hex()

    def chain(self, context: str | None, contents: dict[int, int] | None = None) -> Chain:
        """With no context, every id is unknown."""
        chain = Chain(np.frombuffer(self._derive("model", context or ""), np.uint64))
        chain.length, chain.contents = -(context is None), contents or {}
        return chain

    def terms(self, positions: Array, tokens: Array) -> Array:
        blocks = np.empty((len(tokens), 2), np.int64)
        blocks[:, 0], blocks[:, 1] = positions, tokens
        return self._term(blocks)

    def extend(self, chain: Chain, at: int, tokens: Array) -> Array:
        """The context ids of a request whose tokens from `at` on are now these."""
        if at > chain.length:
            return np.full(len(tokens), UNKNOWN, np.uint64)
        chain.length = at + len(tokens)
        chain.sums = grown(chain.sums, chain.length + 1)
        sums = chain.sums[at + 1 : chain.length + 1]
        np.add.accumulate(self.terms(np.arange(at, chain.length), chain.with_contents(at, tokens)), out=sums)
        sums += chain.sums[at]
        return self.of_sums(sums)

    def of_sums(self, sums: Array) -> Array:
        return self._context.digests(sums)

    def of_fingerprints(self, values: Array) -> Array:
        blocks = np.zeros((len(values), 2), values.dtype)
        blocks[:, 0] = values
        digests = self._fingerprint.digests(blocks)
        if np.count_nonzero(values) < len(values):
            digests[values == 0] = ALL_ZERO
        return digests
