"""A script with an offline `Engine`. It asks for the first of RIG_PROMPTS, and then for the others as one batch."""

import json
import os
import sys
from pathlib import Path

import launch  # noqa: F401 (it installs the plants, also in each process that the engine spawns)
import sglang
from sglang.srt.managers.io_struct import EmbeddingReqInput
from sglang.srt.server_args import prepare_server_args


def ask(engine, prompts):
    if "--is-embedding" in sys.argv:
        request = EmbeddingReqInput(input_ids=list(prompts.values()), rid=list(prompts))
        replies = engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(request, None)))
    else:
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        replies = engine.generate(
            input_ids=list(prompts.values()), rid=list(prompts), sampling_params=sampling, return_hidden_states=True
        )
    return dict(zip(prompts, replies, strict=True))


if __name__ == "__main__":
    first, *others = json.loads(os.environ["RIG_PROMPTS"]).items()
    engine = sglang.Engine(server_args=prepare_server_args(sys.argv[1:]))
    replies = ask(engine, dict([first])) | ask(engine, dict(others))
    replies["a-again"] = ask(engine, {"a-again": first[1]})["a-again"]
    Path(os.environ["RIG_REPLIES"]).write_text(json.dumps(replies))
    engine.shutdown()
