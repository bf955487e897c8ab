"""A client that notes the ids which a server hands out, and what the capture must then say of each."""

import json
import re
import urllib.error
import urllib.request
from collections import Counter

import kvforensics
from tests.support import cli

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CHAT = [{"role": "user", "content": "Name a colour."}]


def open_url(port, path, body, headers, timeout=300):
    headers = {"Content-Type": "application/json"} | headers
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
    try:
        return _DIRECT.open(request, timeout=timeout)
    except urllib.error.HTTPError as refusal:
        raise AssertionError(f"{path}: {refusal.read()}") from None


def _ids_in(value):
    if isinstance(value, dict):
        own = [value["id"]] if isinstance(value.get("id"), str) else []
        return own + _ids_in(list(value.values()))
    return [each for item in value for each in _ids_in(item)] if isinstance(value, list) else []


def ask(port, tenant, path, body, given=None):
    """Every id that the client then has. `given` is a gateway's X-Request-Id."""
    headers = {"X-Tenant": tenant} | ({"X-Request-Id": given} if given else {})
    with open_url(port, path, body, headers) as response:
        text = response.read().decode()
    documents = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
    ids = [*_ids_in(list(map(json.loads, documents))), response.headers["X-Request-Id"], given]
    return [each for each in dict.fromkeys(ids) if each]


def ask_all(port, calls):
    """Each call is made for a tenant of its own, named as the call is."""
    return {tenant: ask(port, tenant, *call) for tenant, (_, *call) in calls.items()}


def check_ids(folder, calls, seen):
    """A call is how many requests the engine makes of it, and then the arguments of `ask`."""
    capture = kvforensics.open(folder)
    assert capture.verdict == "clean", capture
    requests = capture.requests
    counts = Counter(requests.tenant)
    assert {tenant: counts[tenant] for tenant in calls} == {tenant: call[0] for tenant, call in calls.items()}
    for tenant, ids in seen.items():
        own = requests[requests.tenant == tenant]
        assert ids, tenant
        for each in ids:
            explained = capture.explain(each).to_dict()["requests"]
            assert {request["number"] for request in explained} == set(own.index), (tenant, each)
    return capture


# Without its arguments, each gets as far as our hook and starts nothing.
_START = """
import contextlib, pkgutil, sys
for start in map(pkgutil.resolve_name, sys.argv[1:]):
    with contextlib.suppress(TypeError):
        start()
"""


def check_warnings(folder, python, environment, starts):
    """`starts` has, by our name for a front end, the engine's function or class that starts it."""
    options = ["-o", folder / "capture", "--tenant-header", "X-Tenant"]
    process = cli("capture", *options, "--", python, "-c", _START, *starts.values(), env=environment)
    assert process.returncode == 0, process.stderr
    assert re.findall("--tenant-header X-Tenant cannot be read from (.*), so those", process.stderr) == list(starts)
