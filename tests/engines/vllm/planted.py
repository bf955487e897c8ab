"""One start of an engine serves planted faults, and then healthy traffic in the same blocks."""

from tests.engines.vllm.traffic import prompt, request
from tests.support import found

CONTEXT = 128
USUAL = {"local hit", "chunk", "preemption"}


def healthy(prefix=66):
    """Few steps, as each is slow. The first two outgrow a pool of `CONTEXT` tokens, so one is preempted."""
    shared = prompt("shared", prefix)
    return [
        [request(f"crowd-{index}", prompt(f"crowd {index}", 60), 8) for index in range(2)],
        [
            request("first", [*shared, 11], 5),
            request("hit", [*shared, 12, 13], 3, joins_after=1),
            request("aborted", [*shared, 14], 30, joins_after=2, aborted_after=2),
        ],
        [request("second-turn", prompt("more", 9), 3, continues="first")],
    ]


def check_only_findings(served, findings, pools):
    """These are found, and every other request is verified, by its bytes too."""
    capture = served.capture
    assert found(capture) == findings, capture
    assert capture.gaps.empty, capture
    assert capture.hazards.empty, capture
    assert sorted(capture.coverage.index) == pools.split()
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)
    readers = {reader for _, _, reader, _, _ in findings}
    verdicts = dict(zip(capture.requests.request, capture.requests.verdict, strict=True))
    assert {name for name, verdict in verdicts.items() if verdict == "clean"} == served.replies.keys() - readers
    return capture
