"""Traffic for `--guard`. Each public function is run by `servers.isolated`, and returns what clients got."""

import json
import shutil
from pathlib import Path

from tests.engines.sglang import parallel
from tests.engines.sglang.image_models import save_tokenizer
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import RIG, Server, generation, serving
from tests.engines.sglang.set_ups import set_up_server

PATIENT = ("--guard-wait", 120)
PAGE = 4
_ROUND = 1000
_ABORTED = 10
_KINDS = 100  # of short request
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
BATCH = ["c-batch-1", "b-batch", "b-batch-10"]  # SGLang aborts by the start of an id
_STALE_READS = ("stream", "whole", "turn", "batch", "session")
FAULTS = {
    "stale_entries": {"pairs": [[f"b-{kind}", f"a-{kind}", 4, 8] for kind in _STALE_READS]},
    "corrupt_bytes": {"reader": "b-corrupt", "position": 9},
    "guard_plants.colliding_prefixes": {"readers": ["b-hit", "b-chunked", "b-score"], "tokens": prompt("a-long", 16)},
    "guard_plants.long_running": {"request": "a-long", "after": 20},
}


def worded_model(folder):
    """The tiny model with a tokenizer, so that output passes the detokenizer."""
    model = Path(shutil.copytree(RIG / "models/tiny", Path(folder, "worded")))
    save_tokenizer(model, [])
    return model


def _body(name, new, seed=None, **more):
    return generation(name, prompt(seed or name, 30), new, **more)


def _last_chunk(stream):
    with stream:
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in stream if line.startswith(b"data: {")]
    # An abort's chunk may have only the last token.
    longest = max(chunks, key=lambda chunk: len(chunk.get("output_ids", ())))
    return longest | {"meta_info": chunks[-1]["meta_info"]}


def faults(folder, release, flags, stand_ins, policy):
    """Several faults in one server. With no `policy`, the same requests go to a healthy and unrecorded one."""
    plants = {"parallelism.forked": {}} | stand_ins | (FAULTS if policy else {})
    options = ["--guard", policy, *PATIENT] if policy else None
    flags = ["--page-size", PAGE, "--skip-server-warmup", "--chunked-prefill-size", 64, *flags]
    flags.append("--enable-streaming-session")
    server = Server(folder, "server", release, 2048, *flags, model=worded_model(folder), plants=plants, capture=options)
    replies = {}

    def ask(label, body):
        is_stream = body.get("stream")
        replies[label] = _last_chunk(server.open("/generate", body)) if is_stream else server.post("/generate", body)

    with serving(server):
        for kind in _STALE_READS:  # a writer for each, as a stale read evicts the slots that it reads
            ask(f"a-{kind}", _body(f"a-{kind}", 6, **LOGPROBS))
        server.post("/open_session", {"capacity_of_str_len": 1000, "session_id": "chat"})
        turn = _body("b-turn", 2, session_params={"id": "chat"})
        next_turn = _body("next turn", 2, session_params={"id": "chat", "rid": "b-turn"}, **LOGPROBS)
        for body in (_body("b-stream", 30, stream=True, **LOGPROBS), _body("b-whole", 2), turn, next_turn):
            ask(body["rid"], body)
        ask("new turn", turn | {"rid": "new turn"})
        # A streaming session keeps its row between turns. Its client retries in a new one.
        for session, turns in {"live": ("c-opens", "b-session", "next live turn"), "anew": ("c-anew", "c-on")}.items():
            server.post("/open_session", {"capacity_of_str_len": 1000, "session_id": session, "streaming": True})
            for number, name in enumerate(turns):
                ask(name, _body(name, 3, seed=f"live turn {number}", session_params={"id": session}))
            server.post("/close_session", {"session_id": session})
        batch = generation(BATCH, [prompt(name, 30) for name in BATCH], 40, **LOGPROBS)
        with server.open("/generate", batch) as response:
            replies.update(zip(BATCH, json.load(response), strict=True))

        # The prompt's KV is in the prefix cache by the time that it is overwritten.
        for label in ("b-corrupt", "retry"):
            ask(label, _body("b-corrupt", 12))

        # a-long keeps the nodes that b is wrongly given locked.
        running = server.open("/generate", _body("a-long", 900, stream=True))
        running.readline()
        ask("b-hit", _body("b-hit", 8, stream=True))
        ask("a-again", _body("a-again", 8, seed="a-long"))
        if release != "1.0.1":  # which answers 403 by default
            for path, body in (("/pause_generation", {"mode": "in_place"}), ("/continue_generation", {})):
                with server.open(path, body) as response:
                    assert response.status == 200
        server.post("/abort_request", {"rid": "a-long"})
        replies["a-long"] = _last_chunk(running)
        for label in ("a-later", "a-last"):
            ask(label, _body(label, 8, seed="a-long"))
        ask("b-score", _body("b-score", 0, return_logprob=True, token_ids_logprob=[11, 12]))
        ask("a-long-ago", _body("a-long-ago", 2, seed="a-long"))
        ask("b-chunked", generation("b-chunked", prompt("b-chunked", 900), 2))
        ask("c-last", _body("c-last", 2))
        if not policy:
            replies["short"] = _short_answers(server, "short", range(_KINDS))
    return replies


def offline(folder, release, flags):
    """`rig/offline_batch.py`, where b is given the start of a's prompt."""
    prompts = {name: prompt(name, 30) for name in ("a-long", "c-batch-1", "b-hit", "b-batch-10")}
    plants = {"parallelism.forked": {}, "guard_plants.colliding_prefixes": FAULTS["guard_plants.colliding_prefixes"]}
    env = {"RIG_PROMPTS": json.dumps(prompts), "RIG_REPLIES": f"{folder}/replies"}
    options = {"plants": plants, "capture": ["--guard", "on", *PATIENT], "env": env, "launcher": "offline_batch.py"}
    script = Server(folder, "server", release, 512, *flags, model=worded_model(folder), **options)
    script.process.wait(600)
    assert Path(folder, "replies").exists(), script.log.read_text()[-6000:]
    return json.loads(Path(folder, "replies").read_text())


def one_by_one(folder, set_up, plants, names, pool):
    """On ranks that share out layers or positions."""
    [server] = parallel.start_nodes(folder, set_up, plants, 1, pool)
    with serving(server):
        rank = {"routed_dp_rank": 1} if "--attn-dp-size" in set_up else {}
        return {name: server.post("/generate", generation(name, prompt(name, 70), 5, **rank)) for name in names}


def tokenizer_workers(folder, release, plants, names):
    flags = ["--skip-server-warmup", "--tokenizer-worker-num", 2]
    plants = {"parallelism.forked": {}} | plants
    env = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}  # a worker answers only once it has imported the engine
    server = Server(folder, "server", release, 1024, *flags, model=worded_model(folder), plants=plants, env=env)
    with serving(server):
        return {name: server.post("/generate", _body(name, 5)) for name in names}


def healthy(folder, release, count):
    """Large batches of short prompts, each beside a few long requests that are aborted."""
    plants = {"parallelism.forked": {}, "guard_plants.count_requests": {"path": f"{folder}/counts"}}
    set_up = "tiny chain late --speculative-algorithm NGRAM --max-running-requests 128 --chunked-prefill-size 512"
    server = set_up_server(folder, "server", release, set_up, plants, 4096, capture=["--guard", "strict", *PATIENT])
    answers = []
    with serving(server):
        for start in range(0, count, _ROUND):
            doomed = [f"x-{start}-{index}" for index in range(_ABORTED)]
            running = server.open("/generate", generation(doomed, [prompt("x", 4)] * _ABORTED, 200, stream=True))
            running.readline()
            server.post("/abort_request", {"abort_all": True})
            with running:
                chunks = [json.loads(line.removeprefix(b"data: ")) for line in running if line.startswith(b"data: {")]
            answers += [["aborted", chunk] for chunk in chunks if chunk["meta_info"]["finish_reason"]]

            kinds = [index % _KINDS for index in range(start, min(start + _ROUND, count) - _ABORTED)]
            answers += zip(kinds, _short_answers(server, f"a-{start}", kinds), strict=True)
    return [(kind, reply["output_ids"], reply["meta_info"]["finish_reason"]) for kind, reply in answers]


def _short_answers(server, name, kinds):
    prompts = [prompt(kind % 5, 3) + prompt(f"own {kind}", 2) for kind in kinds]
    body = generation([f"{name}-{index}" for index in range(len(kinds))], prompts, 1)
    # The rig interprets the kernels for drafts, request by request. So most answers end with their prefill.
    lengths = [1 if kind % 25 else 6 for kind in kinds]
    body["sampling_params"] = [body["sampling_params"] | {"max_new_tokens": length} for length in lengths]
    with server.open("/generate", body) as response:
        return json.load(response)
