"""The conformance suite's driver for SGLang 1.0.1."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from tests.engines.conformance.driver import CONTEXT, PAGE, STEP_TOKENS, Request, Served
from tests.engines.sglang.servers import Server, generation, isolated, serving

MOVED_HOOK = "_add_request_to_queue"
# Only a graph pads a batch, and only a GPU's backend has graphs.
_GRAPHS = {"gpu_attention.backend": {"name": "fa3"}, "gpu_attention.graphs": {"sizes": [2, 3]}}
# The scheduler keeps no room for tokens to come, and so admits more than will fit.
_OPTIMISM = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "1"}
# Under `ignore_eos` it would know each request's length, and keep room all the same.
_NO_STOP_TOKEN = {"ignore_eos": False, "logit_bias": {"2": -100}}


def _plants(script):
    plants = {"renamed_parameter": {}} if script.moved_hook else {}
    for name, fault in script.faults.items():
        if name == "stale_row":
            plants["stale_entries"] = {"pairs": [[fault["reader"], fault["writer"], 0, fault["pages"] * PAGE]]}
        elif name == "wrong_hit":
            plants[name] = {"reader": fault["reader"], "tokens": script.prompt_of(fault["writer"])[:PAGE]}
        elif name == "double_free":
            plants[name] = {"request": fault["reader"], "position": fault["page"] * PAGE}
        else:
            plants[name] = fault
    return plants | (_GRAPHS if "stray_write" in plants else {})


def _serve_round(server, requests, replies):
    """Adds each request's last reply as it ends."""
    may_join = {each.name: threading.Event() for each in requests if each.joins_after}

    def ask(request):
        assert not request.joins_after or may_join[request.name].wait(120)
        earlier = replies.get(request.continues, {"prompt": [], "output_ids": []})
        prompt = earlier["prompt"] + earlier["output_ids"] + request.prompt
        body = generation(request.name, prompt, request.new, stream=True)
        body["sampling_params"] |= _NO_STOP_TOKEN
        with server.open("/generate", body) as stream:
            for line in (line for line in stream if line.startswith(b"data: {")):
                reply = json.loads(line.removeprefix(b"data: "))
                generated = len(reply["output_ids"])
                for other in requests if request is requests[0] else ():
                    if 0 < other.joins_after <= generated:
                        may_join[other.name].set()
                if request.aborted_after is not None and generated >= request.aborted_after:
                    server.post("/abort_request", {"rid": request.name})
        replies[request.name] = reply | {"prompt": prompt}

    with ThreadPoolExecutor(len(requests)) as clients:
        list(clients.map(ask, requests))


def serve_rounds(folder, pages, rounds, plants, options):
    """Run by `isolated`. Steps are slowed, so that a client can act while a request still runs."""
    plants |= {"slow_steps": {"seconds": 0.01}, "log_prefills": {"path": f"{folder}/prefills.jsonl"}}
    flags = ["--page-size", PAGE, "--chunked-prefill-size", STEP_TOKENS, "--context-length", CONTEXT + PAGE]
    flags += ["--skip-server-warmup"]
    if "gpu_attention.backend" in plants:
        flags += ["--attention-backend", "triton"]
    server = Server(folder, "server", "1.0.1", pages * PAGE, *flags, plants=plants, env=_OPTIMISM, capture=options)
    replies = {}
    with serving(server):
        for requests in rounds:
            _serve_round(server, [Request(**each) for each in requests], replies)
    return replies


def serve(folder, script):
    replies = isolated(serve_rounds, folder, script.pages, asdict(script)["rounds"], _plants(script), script.options)
    prefills = [json.loads(line) for line in Path(folder, "prefills.jsonl").read_text().splitlines()]
    endings = {name: reply["meta_info"]["finish_reason"]["type"] for name, reply in replies.items()}
    return Served(
        capture=folder / "server",
        errors=(folder / "server.log").read_text(),
        answers={name: reply["output_ids"] for name, reply in replies.items() if endings[name] == "length"},
        aborted=[name for name in replies if endings[name] == "abort"],
        hits={each["request"]: each["start"] for each in reversed(prefills)},
        chunked=[each["request"] for each in prefills if each["stop"] < each["length"]],
        preempted=[name for name, reply in replies.items() if reply["meta_info"].get("num_retractions")],
    )
