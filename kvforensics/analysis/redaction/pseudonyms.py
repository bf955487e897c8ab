"""Stand-ins that keep what is equal, and nothing else: for names, digests and times."""

import math
import secrets
from collections import defaultdict

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvforensics.analysis.capture import Capture
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

REDACTED_START_TIME = 946_684_800.0  # 2000-01-01 00:00:00 UTC
_OPENING_EVENTS = 64


class Pseudonyms:
    """Names and times depend on the capture alone, so all its copies agree on them. Digests never agree."""

    def __init__(self, capture: Capture) -> None:
        self._names: dict[str, dict[str, str]] = defaultdict(dict)
        # The key is used for this copy and then forgotten.
        self._cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.ECB()).encryptor()
        self._start = _first_time(capture)
        # Those in findings come first, so that their numbers do not tell how many others there are.
        involved = [
            who
            for finding in capture._summary["findings"]
            for who in (finding["writer"], finding["reader"], *(line["by"] for line in finding["witness"]))
        ]
        for who in filter(None, [*involved, *capture._requests]):
            self.name("request", who["request"])
            if who["tenant"] is not None:
                self.name("tenant", who["tenant"])

    def name(self, noun: str, real: object) -> str:
        names = self._names[noun]
        return names.setdefault(str(real), f"{noun}-{len(names) + 1}")

    def digests(self, real: Array) -> Array:
        """Values that stand for unknown contexts and all-zero bytes stay."""
        blocks = np.zeros((len(real), 2), np.uint64)
        blocks[:, 0] = real
        fresh = np.frombuffer(self._cipher.update(blocks.tobytes()), np.uint64)[::2]
        return np.where(real < FIRST_DIGEST, real, np.maximum(fresh, np.uint64(FIRST_DIGEST)))

    def time(self, real: float) -> float:
        if not real:
            return 0.0
        self._start = self._start or real
        return max(real - self._start + REDACTED_START_TIME, math.ulp(0))


def _first_time(capture: Capture) -> float:
    times = [request["arrived"] for request in capture._requests]
    for segment in (part.stored for part in capture._parts):
        times += segment.rows(np.arange(min(segment.length, _OPENING_EVENTS)) + 1)["time"].tolist()
    return float(min(filter(None, times), default=0.0))
