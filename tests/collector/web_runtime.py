"""A runtime behind an ASGI application, as the engines are. Its one argument lists the HTTP requests to serve."""

import asyncio
import json
import sys
import time

import kvforensics
from kvforensics.events.settings import RECONNECT_SECONDS
from kvforensics.probe import labels
from tests.support import ROOT, cli


class Application:
    def __init__(self):
        self._recorder = kvforensics.Recorder()
        self._recorder.pool("kv", 8)

    async def __call__(self, scope, receive, send):
        name = scope["name"]
        if scope.get("labelled", True):
            labels.current_response().label(name, name)
        if "start" in scope:
            assert cli("start", scope["start"]).returncode == 0
            time.sleep(2 * RECONNECT_SECONDS)
        if scope.get("served", True):
            self._recorder.request(name, [1, 2])
            self._recorder.alloc("kv", name, [[0, 2]])
            self._recorder.write("kv", name, 0, [[0, 2]])
            self._recorder.read("kv", name, 0, [[0, 2]])
            self._recorder.release("kv", name, [[0, 2]])
            self._recorder.end(name)
        await send({"type": "http.response.start", "headers": []})
        await send({"type": "http.response.body", "body": scope.get("reply", "{}").encode()})


async def _send(message):
    pass


def record(folder, calls, *options, env=None):
    command = [sys.executable, "-m", __name__, json.dumps(calls)]
    process = cli("capture", "-o", folder, *options, "--", *command, cwd=ROOT, env=env)
    assert process.returncode == 0, process.stderr
    return process


if __name__ == "__main__":
    labels.track_http_requests(Application)
    application = Application()
    for call in json.loads(sys.argv[1]):
        headers = [(name.lower().encode(), value.encode()) for name, value in call.pop("headers", {}).items()]
        asyncio.run(application({"type": "http", "path": "/", "headers": headers, **call}, None, _send))
