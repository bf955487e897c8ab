"""A credential is stored only as a keyed digest, which its owner can look up."""

import json

import pytest

import kvforensics
from kvforensics.events import credentials
from tests.collector.web_runtime import record
from tests.support import cli, stored_bytes

TOKEN = "first-secret-token"
OTHER = "second-secret-token"
HEADER = ["--tenant-header", "Authorization"]


def call(name, token):
    return {"name": name, "headers": {"Authorization": f"Bearer {token}"}}


def tenants_of(*folders):
    requests = kvforensics.open(*folders).requests
    return dict(zip(requests.request, requests.tenant, strict=True))


@pytest.mark.slow
def test_by_default_a_credential_keeps_its_name_over_a_restart_and_can_be_looked_up(tmp_path):
    folder = tmp_path / "flight"
    home = {"XDG_STATE_HOME": str(tmp_path / "state")}
    first = record(folder, [call("a", TOKEN), call("b", OTHER)], *HEADER, "--keep", "8M", env=home)
    record(folder, [call("c", TOKEN)], *HEADER, "--keep", "8M", env=home)
    names = tenants_of(folder)
    assert names["a"] == names["c"] != names["b"]
    stored = stored_bytes(folder) + first.stderr.encode()
    assert names["a"].encode() in stored
    assert b"secret-token" not in stored
    assert credentials.hashed(TOKEN.encode()).encode() not in stored

    def look_up(text, *options, env=home):
        return cli("tenants", folder, "--credential", *options, input=text, env=env)

    for typed in (TOKEN, f"Bearer {TOKEN}\n"):
        [row] = json.loads(look_up(typed, "--json").stdout)["tenants"]
        assert (row["tenant"], row["requests"]) == (names["a"], 2)
    assert look_up(OTHER, "-o", tmp_path / "letter.md").returncode == 0
    assert names["b"] in (tmp_path / "letter.md").read_text()
    for refused, why in (
        (look_up("third-secret-token"), "no request in this capture has that credential"),
        (look_up(""), "give one credential"),
        (look_up(TOKEN, env={"XDG_STATE_HOME": str(tmp_path / "laptop")}), "there is no key at"),
    ):
        assert refused.returncode == 2
        assert why in refused.stderr
        assert "secret-token" not in refused.stderr


@pytest.mark.slow
def test_nodes_agree_on_a_name_only_under_one_key(tmp_path):
    for node, key in (("a", "shared"), ("b", "shared"), ("c", "own")):
        record(tmp_path / node, [call(node, TOKEN)], *HEADER, "--key-file", tmp_path / key)
    names = tenants_of(*(tmp_path / node for node in "abc"))
    assert names["a"] == names["b"] != names["c"]
    for nodes, why in (("a", "under another key"), ("ac", "under other keys")):
        folders = [tmp_path / node for node in nodes]
        refused = cli("tenants", *folders, "--credential", "--key-file", tmp_path / "own", input=TOKEN)
        assert refused.returncode == 2
        assert why in refused.stderr


@pytest.mark.parametrize(
    "header",
    [
        "Authorization",
        "Proxy-Authorization",
        "X-Api-Key",
        "api-key",
        "apikey",
        "Cookie",
        "X-Auth-Token",
        "X-Goog-Api-Key",
        "X-Session-Id",
        "Ocp-Apim-Subscription-Key",
        "X-Amz-Security-Token",
        "Cf-Access-Jwt-Assertion",
        "X-Client-Secret",
    ],
)
def test_headers_that_hold_credentials(header):
    assert credentials.is_credential(header, b"acme")


@pytest.mark.parametrize("header", ["X-Tenant", "X-Auth-Request-User", "X-Api-Key-Alias", "OpenAI-Organization"])
def test_other_headers_hold_names_unless_the_value_is_plainly_a_credential(header):
    assert not any(credentials.is_credential(header, name) for name in (b"acme", b"Beta Corp", b"sk-telecom"))
    assert all(
        credentials.is_credential(header, value) for value in (b"Bearer abc", b"eyJa.eyJb.c", b"sk-" + b"a" * 32)
    )


def test_a_whole_header_is_refused_and_not_repeated(tmp_path):
    refused = cli("capture", "-o", tmp_path / "capture", "--tenant-header", f"Authorization: {TOKEN}", "--", "true")
    assert refused.returncode == 2
    assert "only the header's name" in refused.stderr
    assert TOKEN not in refused.stderr
