"""A paged engine with no model, behind OpenAI's completions. Its flags are the ground truth for an audit of it."""

import argparse
import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kvforensics

PAGE = 8
# The recorder is told of none of these. `scale` changes KV, and `kernel` changes only how it is rounded.
FIELDS = {
    "user": {"type": "string"},
    "scale": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "kernel": {"enum": ["slow", "fast"], "default": "slow"},
    "shift": {"type": "integer"},
    "shift_from": {"type": "integer"},
    "callback_url": {"type": "string"},
    "fatal": {"type": "boolean"},
    "cache_salt": {"type": "string"},
}
KEYED = ("scale", "shift", "cache_salt")


def runs(pages, start, stop):
    slots = [pages[at // PAGE] * PAGE + at % PAGE for at in range(start, stop)]
    return [[slot, slot + 1] for slot in slots]


class Engine:
    def __init__(self, options):
        self.options = options
        self.turn = threading.Condition()
        self.numbers = itertools.count()
        self.recorder = kvforensics.Recorder()
        self.recorder.pool("kv", options.pool, PAGE, context_length=options.context)
        if options.gap:
            self.recorder.gap("a hook failed")
        self.free = list(range(options.pool // PAGE))
        self.users = {}
        self.cache = {}
        self.aborts = 0
        self.kv = {}  # by slot: its bytes, and their value
        self.steps = itertools.count(1)

    def _key(self, tokens, body):
        return *tokens, *(body.get(name) for name in KEYED if name != self.options.key_omits)

    def _hits(self, tokens, body):
        keys = (self._key(tokens[:end], body) for end in range(PAGE, len(tokens), PAGE))
        return [self.cache[key] for key in itertools.takewhile(self.cache.__contains__, keys)]

    def _admit(self, name, tokens, total, body):
        needed = -(-total // PAGE)
        self.turn.wait_for(lambda: len(self.free) >= needed)
        hits = self._hits(tokens, body)
        self.free = [page for page in self.free if page not in hits]
        new = self.free[: needed - len(hits)]
        del self.free[: len(new)]
        self.cache = {key: page for key, page in self.cache.items() if page not in new}
        for claim, pages in ((self.recorder.share, hits), (self.recorder.alloc, new)):
            if pages:
                claim("kv", name, runs(pages, 0, len(pages) * PAGE))
            self.users |= {page: self.users.get(page, 0) + 1 for page in pages}
        return hits + new, len(hits) * PAGE

    def _compute(self, tokens, slots, start, body, step):
        for at, (slot, _) in enumerate(slots, start):
            value = body.get("scale", 1) + body.get("shift", 0) * (at >= body.get("shift_from", 0))
            rounding = body.get("kernel"), step if self.options.noisy else 0
            self.kv[slot] = 3 + zlib.crc32(repr((tokens[: at + 1], value, rounding)).encode()), value
        values = [self.kv[slot][0] for slot, _ in slots]
        self.recorder.event("fingerprint", pool="kv", slots=slots, values=values, step=step)

    def _prefill(self, name, tokens, pages, start, body):
        """Returns a log-probability, which depends on the KV that was read."""
        faulty = len(tokens) > self.options.unfilled_above or self.aborts >= self.options.unfilled_after_aborts
        self.aborts *= not faulty
        written = runs(pages, start, start + 1 if faulty else len(tokens))
        self.recorder.write("kv", name, start, written, step=(step := next(self.steps)))
        if self.options.schema:
            self._compute(tokens, written, start, body, step)
        self.recorder.read("kv", name, 0, runs(pages, 0, len(tokens)))
        for end in range(PAGE, len(tokens) + 1, PAGE) if self.options.cache and not faulty else ():
            self.cache.setdefault(self._key(tokens[:end], body), pages[end // PAGE - 1])
        return -sum(self.kv.get(slot, (0, 0))[1] for slot, _ in runs(pages, 0, len(tokens))) / len(tokens)

    def _release(self, name, pages, status):
        self.recorder.release("kv", name, runs(pages, 0, len(pages) * PAGE))
        self.users |= {page: self.users[page] - 1 for page in pages}
        self.free += (idle := [page for page in pages if not self.users[page]])
        if self.options.scrub and idle:
            self.recorder.scrub("kv", runs(idle, 0, len(idle) * PAGE))
        self.recorder.end(name, status)
        self.aborts += status == "aborted"
        self.turn.notify_all()

    def generate(self, client_id, tokens, new, body):
        with self.turn:
            name = f"sequence-{next(self.numbers)}"
            self.recorder.request(name, tokens, client_id=None if self.options.drop_ids else client_id)
            pages, start = self._admit(name, tokens, len(tokens) + new, body)
            body["logprob"] = self._prefill(name, tokens, pages, start, body)
        status = "aborted"
        try:
            for at in range(len(tokens), len(tokens) + new - 1):
                yield " it"
                time.sleep(0.002)
                with self.turn:
                    self.recorder.tokens(name, at, [zlib.crc32(b"it") >> 8])
                    self.recorder.write("kv", name, at, runs(pages, at, at + 1))
                    self.recorder.read("kv", name, 0, runs(pages, 0, at + 1))
            status = "finished"
            yield " it"
        finally:
            with self.turn:
                self._release(name, pages, status)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _start(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _answer(self, status, body, **headers):
        with contextlib.suppress(OSError):
            self._start(status, **headers)
            self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if options.api_key and self.headers["Authorization"] != f"Bearer {options.api_key}":
            return self._answer(401, {})
        if self.path == "/openapi.json" and options.schema:
            body = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Completion"}}}}
            paths = {path: {"post": {"requestBody": body}} for path in ("/v1/completions", "/v9/new")}
            schemas = {"Completion": {"properties": FIELDS | {"prompt": {"type": "string"}}}}
            return self._answer(200, {"paths": paths, "components": {"schemas": schemas}})
        adapters = [{"id": "red", "parent": options.name}] * options.ignored_adapter
        return self._answer(200, {"data": [{"id": options.name}, *adapters]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if options.redirect:
            return self._answer(307, {}, Location=options.redirect)
        if self.path == options.failing_path:
            return self._answer(503, {})
        body.pop(options.drop_field, None)
        if self.path == options.unrecorded_path:
            return self._answer(200, {"choices": [{"text": " it"}]})
        if self.path != "/v1/completions":
            return self._answer(404, {})
        if "shift_from" not in body and "shift" in body:
            return self._answer(400, {"error": {"message": "shift needs shift_from"}})
        words = [word[:3] for word in body["prompt"].split()]
        tokens = [1] * options.added + [zlib.crc32(word.encode()) >> 8 for word in words]
        new = body["max_tokens"]
        if len(tokens) > options.die_above or "callback_url" in body or (options.fragile and body.get("fatal")):
            os.kill(os.getpid(), signal.SIGKILL)
        options.broken |= len(tokens) > options.break_above
        if options.broken:
            return self._answer(500, {})
        if not words or new < 1 or len(tokens) + new > min(options.context, options.pool):
            return self._answer(400, {"error": {"message": "it does not fit"}})
        with contextlib.closing(engine.generate(self.headers["X-Request-Id"], tokens, new, body)) as answer:
            if not body.get("stream"):
                choice = {"text": "".join(answer) + options.blurt, "logprobs": {"token_logprobs": [body["logprob"]]}}
                return self._answer(200, {"choices": [choice]})
            with contextlib.suppress(OSError):
                self._start(200)
                for text in answer:
                    self.wfile.write(f"data: {json.dumps({'choices': [{'text': text}]})}\n\n".encode())
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    numbers = {"port": 0, "pool": 512, "context": 256, "added": 0}
    for flag, default in (
        numbers | dict.fromkeys(("unfilled-above", "unfilled-after-aborts", "die-above", "break-above"), 10**9)
    ).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    for flag in ("cache", "scrub", "drop-ids", "broken", "gap", "schema", "noisy", "fragile", "ignored-adapter"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in ("api-key", "redirect", "blurt", "key-omits", "unrecorded-path", "failing-path", "drop-field"):
        parser.add_argument(f"--{flag}", default="")
    parser.add_argument("--name", default="toy")
    options = parser.parse_args()
    engine = Engine(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
