"""Two published cache-key bugs, on an unmodified engine. `python -m tests.engines.vllm.cache_keys FOLDER` shows them.

vllm#30931: two adapters under one name share KV. vllm#44701: so do an adapter and a request whose salt is its name.
"""

import sys
from pathlib import Path

import tokenizers

from tests.engines.vllm import engine
from tests.engines.vllm.traffic import request

TEXT = "The old lighthouse keeper climbed the stairs every evening to light the lamp. " * 3 + "One night he"


def serve(folder, release, name="llm"):
    tokens = tokenizers.Tokenizer.from_file(str(engine.MODELS / "real/tokenizer.json")).encode(TEXT).ids
    red, blue = (
        ["shared", number, str(engine.MODELS / f"real-{each}")] for number, each in enumerate(("red", "blue"), 1)
    )

    def ask(name, **more):
        return [request(name, tokens, 4, sampling={"logprobs": 0} if "beta" in name else {}, **more)]

    beta = {"adapter": blue}
    cedar = {"more": {"cache_salt": "shared"}}
    alone = [
        ask("beta-alone", **beta),
        {"call": "reset_prefix_cache"},
        ask("cedar-alone", **cedar),
        {"call": "reset_prefix_cache"},
    ]
    rounds = [
        *alone,
        ask("acme-1", adapter=red),
        ask("beta-1", **beta),
        ask("cedar-1", **cedar),
        ask("acme-2", adapter=red),
    ]
    options = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2, "max_num_batched_tokens": 64}
    return engine.script(
        folder, release, rounds, "real", 24, name, capture=["--tokens", "--tenant-pattern", "^([a-z]+)-"], **options
    )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    for version in (engine.OLD, engine.NEW):
        print(f"\nvLLM {version}\n\n{serve(Path(sys.argv[1]).resolve(), version, version).capture}")
