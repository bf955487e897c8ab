"""Fields that only the server's schema tells of. The toy's flags say what its cache key leaves out."""

import pytest

import kvforensics
from kvforensics.audit import scenarios
from kvforensics.audit.cache_keys import screening
from tests.audit.rig import audit_toy

pytestmark = pytest.mark.slow

KEY_TESTS = ("key-salts", "request-fields")
ONLY_KEY_TESTS = "--skip", ",".join(name for name in scenarios.NAMES if name not in KEY_TESTS)


def test_a_complete_key_is_clean_although_a_field_changes_the_rounding(tmp_path):
    run = audit_toy(tmp_path / "audit", "--schema --cache", *ONLY_KEY_TESTS)
    assert (run.status, run.results["verdict"]) == (0, "clean"), run.output + run.errors
    assert run.fields == {
        **dict.fromkeys(("user", "shift_from", "fatal"), screening.NO_EFFECT),
        **dict.fromkeys(("scale", "kernel", "shift"), screening.CHANGES_BYTES),
        "callback_url": screening.NOT_SENT,
    }
    assert run.cache_keys == {"kernel": {}} | {name: {"device": "ok"} for name in ("cache_salt", "scale", "shift")}
    assert {"name": None, "path": "/v9/new", "status": "not known to the audit"} in run.results["endpoints"]


def test_a_field_that_nobody_told_us_of_is_found_shrunk_and_shown_fixed(tmp_path):
    """`shift` is refused without `shift_from`, and then changes KV from position 8 on."""
    run = audit_toy(tmp_path / "audit", "--schema --cache --key-omits shift", *ONLY_KEY_TESTS)
    assert (run.status, run.results["verdict"]) == (1, "leak"), run.output + run.errors
    assert (run.cache_keys["shift"], run.cache_keys["scale"]) == ({"device": "leak"}, {"device": "ok"})
    assert run.results["analysis"]["findings"][0]["positions"] == [[8, 72]]
    assert "shift is left out, at the device (completions)" in run.output
    assert run.results["reproducer"].items() >= {"field": "shift", "confirmed": "restarted"}.items()
    assert kvforensics.open(run.folder / "capture").verdict == "clean"  # so only the comparison can have found it

    for name, flags, status in (
        ("same", "--key-omits shift", 1),
        ("fixed", "", 0),
        ("noisy", "--key-omits shift --noisy", 3),
    ):
        replay = audit_toy(tmp_path / name, f"--schema --cache {flags}", "--replay", run.folder)
        assert replay.status == status, replay.output + replay.errors


def test_bytes_that_differ_anyway_accuse_and_clear_nothing(tmp_path):
    run = audit_toy(tmp_path / "audit", "--schema --cache --noisy", *ONLY_KEY_TESTS)
    assert run.results["analysis"]["findings"] == []
    assert {run.fields[name] for name in ("user", "scale")} == {screening.NOT_MEASURED}


def test_without_a_cache_no_key_is_called_ok(tmp_path):
    run = audit_toy(tmp_path / "audit", "--schema", *ONLY_KEY_TESTS)
    assert run.cache_keys == {name: {} for name in ("cache_salt", "scale", "kernel", "shift")}


def test_a_hit_on_a_system_prompt_is_no_ignored_salt(tmp_path):
    others = ",".join(name for name in scenarios.NAMES if name != "key-salts")
    run = audit_toy(tmp_path / "audit", "--schema --cache --added 64", "--requests", 20, "--skip", others)
    assert run.cache_keys["cache_salt"] == {"device": "ok"}


def test_a_salt_that_is_dropped(tmp_path):
    run = audit_toy(tmp_path / "audit", "--schema --cache --key-omits cache_salt", *ONLY_KEY_TESTS)
    assert run.cache_keys["cache_salt"] == {"device": "ignored"}
    assert run.fields["scale"] == screening.NOT_MEASURED  # no request got past the cache


def test_a_salt_that_never_reaches_the_engine_can_fail_a_job(tmp_path):
    flags = "--schema --cache --drop-field cache_salt"
    run = audit_toy(tmp_path / "audit", flags, *ONLY_KEY_TESTS, "--fail-on", "cross-salt-hit")
    assert (run.status, run.results["verdict"]) == (1, "clean")


def test_an_adapter_that_never_reaches_the_engine_is_not_called_ok(tmp_path):
    others = ",".join(name for name in scenarios.NAMES if name != "key-adapters")
    arguments = "--requests", 30, "--skip", others, "--require", "key-adapters"
    run = audit_toy(tmp_path / "audit", "--cache --ignored-adapter", *arguments)
    assert (run.status, run.cache_keys, run.scenarios["key-adapters"]) == (3, {"adapter": {}}, "not reached")


def test_a_field_that_stops_the_server_is_named_and_the_rest_are_still_tried(tmp_path):
    run = audit_toy(tmp_path / "audit", "--schema --cache --fragile", *ONLY_KEY_TESTS)
    assert run.status == 3 and "stopped answering at the field fatal of completions" in " ".join(run.output.split())
    assert (run.fields["fatal"], run.cache_keys["scale"]) == (screening.NO_ANSWER, {"device": "ok"})
