"""`--guard strict` refuses real servers from inside, where a script hides their flags from `capture`."""

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.engines.isolation import isolated
from tests.engines.sglang import servers as sglang
from tests.engines.vllm import engine as vllm
from tests.support import CLI, wait_for

pytestmark = pytest.mark.engine


def others_have_ended():
    """Within `isolated`, every other process is the command's. A zombie has no command line."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(folder.name) != os.getpid() and (folder / "cmdline").read_bytes():
                return False
    return True


def run_behind_a_script(folder, command, env):
    script = Path(folder, "serve.sh")
    script.write_text(f"{shlex.join(map(str, command))}\necho the server has ended\n")
    capture = [*CLI, "capture", "-o", f"{folder}/capture", "--guard", "strict", "--", "sh", script]
    with Path(folder, "log").open("w") as log:
        status = subprocess.run(capture, env=env, stdout=log, stderr=log, timeout=600).returncode
    wait_for(others_have_ended, 60)
    return status


def vllm_decode(folder):
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_buffer_device": "cpu"}
    command = vllm.server_command(32000, vllm.NEW, "tiny", 14, kv_transfer_config=config)
    env = vllm.environment(vllm.NEW) | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self"}
    return run_behind_a_script(folder, command, env)


def sglang_decode(folder):
    command = sglang.server_command(31000, "decode", 1024, [], "tiny", planted=False)
    return run_behind_a_script(folder, command, sglang.environment("1.0.1"))


@pytest.mark.parametrize(
    "server", [pytest.param(vllm_decode, marks=pytest.mark.vllm), pytest.param(sglang_decode, marks=pytest.mark.sglang)]
)
def test_a_decode_server_without_peers(tmp_path, server):
    status = isolated(server, tmp_path)
    log = (tmp_path / "log").read_text()
    assert status == 2, log[-6000:]
    last_message = log.rpartition("kvforensics: ")[2]
    assert last_message.startswith("--guard strict refuses to start: a decode server's KV is verified by")
    assert "add --peer HOST:PORT" in last_message
