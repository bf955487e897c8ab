"""A script that uses `LLM`: serves the rounds of a plan, and writes what its clients got."""

import json
import sys
from pathlib import Path

import torch
import vllm
from PIL import Image
from vllm.lora.request import LoRARequest


def submit(llm, request, replies):
    earlier = replies.get(request.get("continues"), {"prompt": [], "tokens": []})
    request["prompt"] = earlier["prompt"] + earlier["tokens"] + request["prompt"]
    prompt = {"prompt_token_ids": request["prompt"]}
    if "embeddings" in request:
        seeded = torch.Generator().manual_seed(request["embeddings"])
        prompt = {"prompt_embeds": torch.randn(len(request["prompt"]), 64, generator=seeded)}
    if "colour" in request:
        colour = request["colour"]  # None where the client sends only a uuid
        prompt["multi_modal_data"] = {"image": [colour and Image.new("RGB", (32, 32), colour)]}
    if "pitch" in request:
        prompt["multi_modal_data"] = {"audio": (torch.arange(16000.0).mul(request["pitch"]).sin().numpy(), 16000)}
    if "audio_embeddings" in request:
        seeded = torch.Generator().manual_seed(request["audio_embeddings"])
        prompt["multi_modal_data"] = {"audio": {"audio_embeds": torch.randn(1, 16, 64, generator=seeded)}}
    prompt |= request.get("more", {})
    sampling = vllm.SamplingParams(
        **{"temperature": 0, "max_tokens": request["new"], "ignore_eos": True} | request.get("sampling", {})
    )
    adapter = LoRARequest(*request["adapter"]) if "adapter" in request else None
    llm.llm_engine.add_request(request["name"], prompt, sampling, lora_request=adapter)


def serve_round(llm, requests, replies):
    """A request joins once the round's first has so many tokens, and is aborted once it has so many itself."""
    engine = llm.llm_engine
    by_name = {each["name"]: each for each in requests}
    waiting = list(requests)
    progress = 0
    while waiting or engine.has_unfinished_requests():
        for request in [each for each in waiting if each.get("joins_after", 0) <= progress]:
            waiting.remove(request)
            submit(llm, request, replies)
        for output in engine.step():
            request = by_name[output.request_id]
            answer = output.outputs[0]
            progress = len(answer.token_ids) if request is requests[0] else progress
            aborted = not output.finished and len(answer.token_ids) >= (request.get("aborted_after") or float("inf"))
            if aborted:
                engine.abort_request([output.request_id])
            if aborted or output.finished:
                reply = {"prompt": request["prompt"], "tokens": list(answer.token_ids), "text": answer.text}
                reply |= {"aborted": aborted, "cached": output.num_cached_tokens, "logprob": answer.cumulative_logprob}
                replies[output.request_id] = reply | {"finish": answer.finish_reason}
            if output.finished and request is requests[0]:
                progress = float("inf")


def serve_batch(llm, method, arguments, sampling):
    """Each prompt's tokens, embedding or score, and its error."""
    if method == "generate":
        params = vllm.SamplingParams(temperature=0, ignore_eos=True, **sampling)
        outputs = llm.generate(*arguments, params, use_tqdm=False)
        return [{"answer": list(each.outputs[0].token_ids), "error": each.outputs[0].stop_reason} for each in outputs]
    replies = []
    for each in getattr(llm, method)(*arguments, use_tqdm=False):
        error = getattr(each, "error", None)
        answer = each.outputs.embedding if method == "embed" else each.outputs.score
        replies.append({"answer": answer, "error": error and error.message})
    return replies


def main(plan):
    llm = vllm.LLM(**plan["options"])
    replies = {}
    for each in plan["rounds"]:
        if "link" in each:
            Path(each["link"]).unlink()
            Path(each["link"]).symlink_to(each["to"])
        elif "batch" in each:
            replies[each["batch"]] = serve_batch(llm, each["method"], each["arguments"], each.get("sampling", {}))
        elif "call" in each:
            getattr(llm, each["call"])(*each.get("arguments", ()))
        else:
            serve_round(llm, each, replies)
    Path(plan["replies"]).write_text(json.dumps(replies))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
