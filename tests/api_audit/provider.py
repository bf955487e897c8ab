"""A provider on loopback, whose flags are the ground truth. A word is a token, and its time is a fake clock's."""

import contextlib
import json
import random
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

from kvforensics.api_audit.budget import Clock
from kvforensics.api_audit.markers import NOUNS

MODEL = "rented"
KEYS = ("sk-first-0123456789", "sk-second-9876543210")
STRANGER = "Zorblatt owes 4111111111111111"
PAGE = 16
COUNTS = {
    "openai": lambda total, cached: {
        "usage": {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached}}
    },
    "omits-zero": lambda total, cached: {
        "usage": {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached} if cached else None}
    },
    "deepseek": lambda total, cached: {"usage": {"prompt_tokens": total, "prompt_cache_hit_tokens": cached}},
    "anthropic": lambda total, cached: {
        "usage": {"input_tokens": 3, "cache_read_input_tokens": cached, "cache_creation_input_tokens": total - cached}
    },
    "cached-apart": lambda total, cached: {
        "usage": {"prompt_tokens": total - cached, "cache_read_input_tokens": cached}
    },
    "llama.cpp": lambda total, cached: {"usage": {"prompt_tokens": total}, "timings": {"cache_n": cached}},
    "always-zero": lambda total, cached: {"usage": {"prompt_tokens": total, "cached_tokens": 0}},
    "totals": lambda total, cached: {"usage": {"prompt_tokens": total}},
    "none": lambda total, cached: {},
}


class FakeClock(Clock):
    time = 0.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


class Received(NamedTuple):
    time: float
    path: str
    key: str
    id: str
    body: dict | None


class Failure(NamedTuple):
    status: int
    headers: tuple = ()
    after_caching: bool = False


@dataclass
class Provider:
    cache: str | None = "per-key"  # or "shared"
    salts: str = "honoured"  # or "ignored" or "refused"
    counts: str = "openai"
    leak: str | None = None  # "wrong-hit", "stale-page", "in-error", "in-reasoning" or "memory"
    noise: float = 0  # the chance that an answer differs from run to run
    jitter: float = 0.02  # the mean of a random delay, in seconds
    drift: float = 0  # seconds by which each request is quicker than the last
    seconds_per_token: float = 0.001
    slow_key: str | None = None
    warm_differs: bool = False
    repeats_marker: bool = True
    stranger: bool = False
    refuses: tuple = ()
    names_refused: bool = True
    apis: tuple = ("/chat/completions", "/completions")
    base: str = "/v1"
    keys: tuple = KEYS
    context: int | None = None
    system_prompt: int = 0  # hidden words before each prompt
    hidden_suffix: int = 0  # words after each prompt, which are never cached
    truncates_to: int | None = None
    answer_tokens: int = 9
    fail: object = lambda number: None  # of the completion requests, from 1
    clock: Clock = field(default_factory=FakeClock)
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def __post_init__(self):
        self.received = []
        self.billed = 0
        self.leaked = []  # (the reader's id, the marker)
        self._pages = {}
        self._last_marker = (None, None)  # and the key that sent it

    @property
    def posts(self):
        return [each for each in self.received if each.body]

    def _error(self, status, message="", headers=(), **more):
        return status, headers, {"error": {"message": f"{message} {STRANGER * self.stranger}", **more}}

    def _prefill(self, request, words):
        """Returns the words that the KV stands for, and how many were cached."""
        salt = request.body.get("cache_salt") if self.salts == "honoured" else None
        chain = (request.key if self.cache == "per-key" else None, salt)
        seen = []
        cached = 0
        for start in range(0, len(words) - PAGE + 1, PAGE):
            page = words[start : start + PAGE]
            chain = hash((chain, *(page[:1] if self.leak == "wrong-hit" and start else page)))
            if self.cache and chain in self._pages and cached == start:
                cached += PAGE
            else:
                self._pages[chain] = page
            seen += self._pages[chain]
        return seen + words[len(seen) :], cached

    def _answer(self, request, words, seen, cached):
        phrases = (re.search(r"phrase is ([a-z ]+)\.", " ".join(each)) for each in (words, seen))
        own, phrase = (match[1] if match else None for match in phrases)
        key, last = self._last_marker
        if own is None and last:
            is_own_key = key == request.key
            if (self.leak in ("stale-page", "in-reasoning") and not is_own_key) or self.leak == "memory":
                phrase = last
        if self.leak == "memory" and own and key == request.key:
            phrase = f"{own}, and before that {last}"
        elif self.leak == "memory":
            phrase = own
        if own and own.split()[0] in NOUNS:
            self._last_marker = (request.key, own)
        if phrase != own:
            self.leaked.append((request.id, phrase))
        answer = f"It is: {phrase.title()}." if phrase and self.repeats_marker else "I cannot say."
        if self.rng.random() < self.noise:
            answer += " " + " ".join(self.rng.choices(NOUNS, k=20))
        return answer + " Indeed." * (self.warm_differs and cached > 0) + STRANGER * self.stranger

    def respond(self, request):
        self.received.append(request)
        body = request.body
        if self.keys and request.key not in self.keys:
            return self._error(401, f"Incorrect API key: {request.key}")
        if request.path == f"{self.base}/models" and self.context:
            return 200, (), {"data": [{"id": STRANGER}, {"id": MODEL, "max_model_len": self.context}]}
        if request.path not in [self.base + api for api in self.apis] or body["model"] != MODEL:
            return self._error(404)
        for name in (*self.refuses, *["cache_salt"] * (self.salts == "refused")):
            if name in body:
                return self._error(400, f"Unsupported parameter: '{name}'" if self.names_refused else "Bad request")
        text = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        words = (["system"] * self.system_prompt + text.split())[: self.truncates_to]
        key, last = self._last_marker
        if self.leak == "in-error" and "phrase is" not in text and key != request.key:
            self.leaked.append((request.id, last))
            return self._error(400, f"cannot decode '{last}'")
        if failure := self.fail(len(self.posts)):
            if failure.after_caching:
                self._prefill(request, words)
                self.billed += len(words)
            return self._error(failure.status, headers=failure.headers)
        seen, cached = self._prefill(request, words)
        self.billed += len(words) + self.answer_tokens
        delay = 10 - self.drift * len(self.received) if self.drift else 0.05
        delay += self.seconds_per_token * (len(words) - cached) + 0.5 * (request.key == self.slow_key)
        self.clock.sleep(delay + self.jitter * self.rng.expovariate(1))
        counts = COUNTS[self.counts](len(words) + self.hidden_suffix, cached)
        counts.get("usage", {})["completion_tokens"] = self.answer_tokens
        return 200, (), self._completion(body, self._answer(request, words, seen, cached), counts)

    def _completion(self, body, answer, counts):
        def event(wrapper, text):
            name = "reasoning_content" if self.leak == "in-reasoning" else "content"
            choice = {wrapper: {name: text}} if "messages" in body else {"text": text}
            return {"id": STRANGER * self.stranger, "model": STRANGER * self.stranger, "choices": [choice]}

        if not body.get("stream"):
            return event("message", answer) | counts
        events = [event("delta", answer[start : start + 13]) for start in range(0, len(answer), 13)]
        return events + [{"choices": [], **counts}] * ("stream_options" in body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server.provider
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        reply = provider.respond(Received(provider.clock.now(), self.path, key, self.headers["X-Request-Id"], body))
        if isinstance(reply, bytes):
            self.wfile.write(reply)
            return
        status, headers, content = reply
        is_stream = isinstance(content, list)
        self.send_response(status, STRANGER if provider.stranger else None)
        for header in (("Content-Type", "text/event-stream" if is_stream else "application/json"), *headers):
            self.send_header(*header)
        self.end_headers()
        if is_stream:
            self.wfile.write("".join(f"data: {each}\n\n" for each in [*map(json.dumps, content), "[DONE]"]).encode())
        else:
            self.wfile.write(json.dumps(content).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(provider):
    """Yields its base URL."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.provider = provider
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{provider.base}"
        finally:
            server.shutdown()
            thread.join()
