"""The incident's marker, from a fresh capture that has no tokens."""

import pytest

import kvforensics
from tests.engines.sglang.incident import DOOR_LOG, PROMPTS
from tests.engines.sglang.servers import RIG, Server, ask_both, generation, isolated, serving

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def serve(folder):
    options = {"model": "real", "capture": ["--tensors", "findings"]}
    prefill, decode = (
        Server(folder, side, "0.5.19", pool, "--skip-server-warmup", **options)
        for side, pool in (("prefill", 256), ("decode", 512))
    )
    with serving(prefill, decode):
        return {name: ask_both(prefill, decode, generation(name, text, 32)) for name, text in PROMPTS.items()}


def test_the_marker_is_recovered_from_kv_alone(tmp_path):
    replies = isolated(serve, tmp_path)
    capture = kvforensics.open(tmp_path / "prefill", tmp_path / "decode")
    [finding] = capture.findings.query("writer == 'acme-1'").index
    result = capture.reveal(finding, RIG / "models/real", tmp_path / "case")
    assert set(result.tokens.source) == {"kv"}
    # The transfer filled the first slot. The reader's prompt is the longer, so it reaches into the writer's answer.
    assert result.text.startswith(DOOR_LOG.removeprefix("Front"))
    assert result.text in DOOR_LOG + replies["acme-1"]["text"]
    assert "7741-ZEBRA" in result.text
    assert result.surfaced == "unknown"
