"""What the tests of `--guard` on vLLM share."""

import re

from tests.engines.vllm.engine import script

GUARD = ["--guard", "--guard-wait", "120"]
STRICT = ["--guard", "strict", "--guard-wait", "120"]


def guarded_script(*arguments, capture=(), **options):
    return script(*arguments, capture=[*capture, *GUARD], **options)


def check_only_stopped(served, rounds, victims, has_gap=False):
    """`victims` has the most tokens that each may get. Every other request gets as many as it asked for."""
    replies = served.replies
    stopped = {name: len(reply["tokens"]) for name, reply in replies.items() if reply["finish"] == "error"}
    assert stopped.keys() == victims.keys(), served.capture
    assert all(stopped[name] <= most for name, most in victims.items()), stopped
    for each in (each for requests in rounds if isinstance(requests, list) for each in requests):
        if each["name"] not in victims and not each.get("aborted_after"):
            assert len(replies[each["name"]]["tokens"]) == each["new"], each["name"]
    if has_gap:
        assert "the guard lets output through unchecked (gap)" in served.log
    else:
        check_no_warning(served)


def check_no_warning(served):
    """As of output that waited in vain, or of an eviction that failed."""
    assert re.findall("kvforensics: (?:NOT GUARDED|the guard).*", served.log) == []
