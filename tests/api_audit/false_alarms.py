"""How often the audit is wrong about noisy mock providers: `python -m tests.api_audit.false_alarms RUNS`."""

import random
import sys
from collections import Counter

from kvforensics.api_audit import runner
from kvforensics.api_audit.options import ApiAuditOptions, Limits, Tenant, parse_base_url
from tests.api_audit.provider import KEYS, MODEL, Provider, serving

# A hit saves 190 ms. No cached tokens are reported, and half of the answers end in random nouns of the markers'.
NOISY = {"noise": 0.5, "counts": "totals"}
PROVIDERS = {
    "per-key cache, delays of 100 ms": ({"jitter": 0.1}, 1),
    "shared cache, delays of 100 ms": ({"jitter": 0.1, "cache": "shared"}, 10),
    "shared cache, delays of 200 ms": ({"jitter": 0.2, "cache": "shared"}, 10),
    "wrong hits": ({"cache": "shared", "leak": "wrong-hit"}, 10),
}


def outcomes(flags, runs):
    counts = Counter()
    tenants = (Tenant("alice", "", KEYS[0]), Tenant("bob", "", KEYS[1]))
    for _ in range(runs):
        provider = Provider(**NOISY, **flags, rng=random.Random())
        with serving(provider) as url:
            address, api = parse_base_url(url)
            options = ApiAuditOptions(address, api, MODEL, tenants, Limits(180, 250_000, 20), 12, 200, 32, 120)
            result = runner.audit(options, provider.clock)
        counts.update([result.verdict, *result.hazards, f"shared: {result.measurements.cross_tenant.answer}"])
    return dict(counts)


if __name__ == "__main__":
    for name, (flags, divisor) in PROVIDERS.items():
        runs = int(sys.argv[1]) // divisor
        print(f"{name}, {runs} runs: {outcomes(flags, runs)}", flush=True)
