"""A client, or a router between prefill and decode, that may be answered with an error."""

import http.client
import json
from typing import NamedTuple

from tests.engines.vllm.scenarios import COMPLETIONS


class Answer(NamedTuple):
    status: int
    body: dict

    @property
    def is_error(self):
        """With nothing else: no token, and no block ids for decode."""
        return self.status >= 500 and set(self.body) == {"error"}

    @property
    def tokens(self):
        return self.body["choices"][0]["token_ids"]


def send(server, body, path=COMPLETIONS, **headers):
    headers = {f"X-{name.replace('_', '-')}": value for name, value in headers.items()}
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=200)
    connection.request("POST", path, json.dumps(body), headers | {"Content-Type": "application/json"})
    return connection


def receive(connection):
    response = connection.getresponse()
    answer = Answer(response.status, json.loads(response.read()))
    connection.close()
    return answer


def ask(*arguments, **headers):
    return receive(send(*arguments, **headers))
