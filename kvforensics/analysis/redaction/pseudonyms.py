"""Replacements for names, digests and times. They preserve equality and intervals, and nothing else."""

import math
import secrets
from collections import defaultdict

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Party, Request
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

REDACTED_START_TIME = 946_684_800.0  # 2000-01-01 00:00:00 UTC
_OPENING_EVENTS = 64


class Pseudonyms:
    """Names and times depend on the capture alone, so all its copies agree on them. Digests never agree."""

    def __init__(self, analysis: Analysis) -> None:
        self._names: dict[str, dict[str, str]] = defaultdict(dict)
        # The key is used for this copy and then forgotten.
        self._cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.ECB()).encryptor()
        self._start = _first_time(analysis)
        # Requests in findings are numbered first, so that their numbers do not tell how many others there are.
        involved: list[Party | Request | None] = []
        for finding in analysis.summary.findings:
            involved += [finding.writer, finding.reader, *(line.by for line in finding.witness)]
        for party in filter(None, [*involved, *analysis.requests]):
            self.name("request", party.request)
            if party.tenant is not None:
                self.name("tenant", party.tenant)

    def name(self, noun: str, real: object) -> str:
        names = self._names[noun]
        return names.setdefault(str(real), f"{noun}-{len(names) + 1}")

    def digests(self, real: Array) -> Array:
        """The reserved values, for an unknown context and for all-zero bytes, are kept."""
        blocks = np.zeros((len(real), 2), np.uint64)
        blocks[:, 0] = real
        fresh = np.frombuffer(self._cipher.update(blocks.tobytes()), np.uint64)[::2]
        return np.where(real < FIRST_DIGEST, real, np.maximum(fresh, np.uint64(FIRST_DIGEST)))

    def time(self, real: float) -> float:
        if not real:
            return 0.0
        self._start = self._start or real
        return max(real - self._start + REDACTED_START_TIME, math.ulp(0))


def _first_time(analysis: Analysis) -> float:
    times = [request.arrived for request in analysis.requests]
    for stream in analysis.streams:
        times += stream.stored.rows(np.arange(min(stream.stored.length, _OPENING_EVENTS)) + 1)["time"].tolist()
    return float(min(filter(None, times), default=0.0))
