"""A router for vLLM's MooncakeConnector. Its arguments are the ports of itself, of prefill and of decode."""

import contextlib
import json
import select
import socket
import sys
import uuid
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT, PREFILL, DECODE = map(int, sys.argv[1:])
SOURCE = {"remote_engine_id": "kv_producer", "remote_bootstrap_addr": "http://127.0.0.1:8998"}


class Router(BaseHTTPRequestHandler):
    def _send(self, port, body=None):
        connection = HTTPConnection("127.0.0.1", port)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        headers["X-Request-Id"] = self.headers.get("X-Request-Id", "")
        connection.request(self.command, self.path, body and json.dumps(body), headers)
        return connection

    def _relay(self, decode):
        """Until decode has answered, or the client hangs up."""
        while decode.sock in select.select([decode.sock, self.connection], [], [])[0]:
            if not (data := decode.sock.recv(1 << 16)):
                return
            self.connection.sendall(data)

    def do_GET(self):
        with contextlib.suppress(OSError):
            self._send(PREFILL).getresponse().read()  # so that it is healthy only when both are
            self._relay(self._send(DECODE))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            return self.send_error(404)
        ticket = {"transfer_id": uuid.uuid4().hex}
        to_prefill = {"max_tokens": 1, "stream": False, "kv_transfer_params": ticket | {"do_remote_decode": True}}
        to_decode = {"kv_transfer_params": ticket | SOURCE | {"do_remote_prefill": True}}
        with (
            contextlib.suppress(OSError),
            contextlib.closing(self._send(PREFILL, body | to_prefill)),
            contextlib.closing(self._send(DECODE, body | to_decode)) as decode,
        ):
            self._relay(decode)
        return None


ThreadingHTTPServer.request_queue_size = socket.SOMAXCONN
ThreadingHTTPServer(("127.0.0.1", PORT), Router).serve_forever()
