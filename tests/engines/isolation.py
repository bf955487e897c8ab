"""Engines run in namespaces of their own, as Mooncake, NIXL, Ray and torch's store listen on every address."""

import fcntl
import importlib
import json
import socket
import struct
import subprocess
import sys

from tests.support import ROOT


def isolated(scenario, *arguments):
    """Call a function with JSON arguments where only loopback exists."""
    call = json.dumps([scenario.__module__, scenario.__name__, *arguments], default=str)
    # With its own process ids too, nothing that it starts can outlast it.
    command = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", sys.executable]
    process = subprocess.run(
        [*command, "-m", __name__, call], cwd=ROOT, stdout=subprocess.PIPE, timeout=900, check=True
    )
    return json.loads(process.stdout)


if __name__ == "__main__":
    set_flags = 0x8914
    up = 1
    fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
    module, function, *given = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), function)(*given)))
