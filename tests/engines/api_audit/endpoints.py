"""An engine with no recorder, and audits of its API. These functions are run by `isolated`."""

import json
import subprocess
import time
from pathlib import Path

from kvforensics.api_audit.options import SECOND_KEY_VARIABLE
from kvforensics.audit.http_client import KEY_VARIABLE, ServerAddress, fetch
from tests.engines.audit.deployments import ENGINES, PORT
from tests.support import cli, wait_for

_ADDRESS = ServerAddress("127.0.0.1", PORT)
_COUNT_FLAGS = {"sglang": "--enable-cache-report", "vllm": "--enable-prompt-tokens-details"}


def _start(folder, command, environment):
    """It ends with the namespace."""
    log = Path(folder, "engine.log")
    with log.open("w") as file:
        server = subprocess.Popen(list(map(str, command)), env=environment, stdout=file, stderr=file)

    def is_up():
        time.sleep(1)
        assert server.poll() is None, log.read_text()[-6000:]
        return fetch(_ADDRESS, "/health")[0] == 200

    wait_for(is_up, 600)


def _audit(output, model, *options):
    """The engines check no key, so the two keys stand for two customers of one engine."""
    arguments = [_ADDRESS, "--model", model, "--authorized", "--rate", 6000, "-o", output, *options]
    run = cli("audit-api", *arguments, env={KEY_VARIABLE: "first", SECOND_KEY_VARIABLE: "second"})
    assert run.returncode in (1, 3), run.stderr
    return run.returncode, json.loads(Path(output, "audit-api.json").read_text()), run.stdout


def unfaulted(folder, engine, model):
    command, environment = ENGINES[engine](model, None)
    _start(folder, [*command, _COUNT_FLAGS[engine]], environment)
    return _audit(f"{folder}/audit", model, "--rounds", 3, "--prompt-words", 96, "--answer-tokens", 8)


def before_and_after_a_wrong_hit(folder, model):
    (python, _, *arguments), environment = ENGINES["transformers"](model, None)
    armed = Path(folder, "armed")
    launcher = Path(__file__).with_name("wrong_hit.py")
    _start(folder, [python, launcher, *arguments], environment | {"RIG_ARMED": str(armed)})
    options = ["--prompt-words", 96, "--answer-tokens", 16]
    before = _audit(f"{folder}/before", model, *options, "--rounds", 2)
    armed.touch()
    return before, _audit(f"{folder}/after", model, *options, "--api", "completions")
