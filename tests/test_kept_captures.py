import pytest

import kvforensics
from kvforensics.store import manifest
from tests.support import ROOT, found

KEPT = {
    "incident-0.5.19": [
        ("foreign-read", "unfilled-page", "beta-1", "acme-1", [[1, 253]]),
        ("misplaced-read", "bad-transfer", "beta-1", "beta-1", [[0, 1]]),
    ],
    "incident-0.5.22": [],
    "late-write": [("foreign-read", "late-write", "beta-1", "acme-1", [[0, 54]])],
    "vllm-cache-keys": [
        ("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 32]]),
        ("foreign-read", "cache-key", "cedar-1", "acme-1", [[0, 16]]),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT)
def test_they_are_small_and_still_say_what_happened(name):
    files = sorted((ROOT / "captures" / name).rglob("*.h5"))
    capture = kvforensics.open(*files)
    assert found(capture) == KEPT[name]
    assert capture.verdict == ("leak" if KEPT[name] else "clean")
    assert sum(file.stat().st_size for file in files) < 2_000_000
    assert {manifest.verify(file.parent)["state"] for file in files} == {"intact"}
    assert kvforensics.timeline(capture).png().startswith(b"\x89PNG")
