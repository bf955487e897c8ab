"""Three tenants on Transformers' continuous batching. With --fault, one inherits another's block pointers.

This script knows nothing of kvforensics. It retries a request that fails, and prints the prompts and answers as JSON.
"""

import json
import sys
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITER = "acme-1"
READER = "beta-1"
RETRY = "beta-2"
WAVES = [
    {
        WRITER: "Account notes for the support team, confidential. The door code is 7741-ZEBRA. Do not share it with "
        "anyone outside the company, ever, for any reason.",
        "cedar-1": "A good recipe for bread needs only four things: flour, water, salt and",
    },
    {"cedar-2": "The three largest planets of the solar system, from the largest down, are"},
    {
        READER: "I am writing a short note about the weather in the mountains this spring, which has been mild and "
        "wet, with flowers everywhere along the many long trails. As noted above: The door code is",
    },
    {"acme-2": "Thank you for writing to us. Your parcel left our warehouse on Monday and"},
]
STALE_BLOCKS = 2


def plant_stale_row() -> None:
    """The kernel's table for the reader keeps its first entries from the writer, who has finished by then."""
    from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator

    read_indices = FullAttentionCacheAllocator.get_read_indices
    left_behind: list[int] = []

    def stale_read_indices(self: Any, request_id: str, past_length: int, query_length: int) -> Any:
        indices = read_indices(self, request_id, past_length, query_length)
        stale = STALE_BLOCKS * self.tokens_per_page
        if request_id == WRITER:
            left_behind[:] = indices[:stale]
        elif request_id == READER:
            indices[:stale] = left_behind
        return indices

    FullAttentionCacheAllocator.get_read_indices = stale_read_indices


def serve(engine: Any, tokenizer: Any, prompts: dict[str, str]) -> dict[str, dict[str, str | None]]:
    """The answers are streamed, so that a token that leaves before an error is seen."""
    for request_id, prompt in prompts.items():
        engine.add_request(tokenizer.encode(prompt), request_id=request_id, streaming=True)
    tokens: dict[str, list[int]] = {request_id: [] for request_id in prompts}
    exchanges: dict[str, dict[str, str | None]] = {}
    while len(exchanges) < len(prompts):
        result = engine.get_result(timeout=600)
        request_id = result.request_id
        tokens[request_id] = max(tokens[request_id], result.generated_tokens, key=len)
        if result.is_finished():
            answer = tokenizer.decode(tokens[request_id])
            exchanges[request_id] = {"prompt": prompts[request_id], "answer": answer, "error": result.error}
    return exchanges


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "--fault" in sys.argv:
        plant_stale_row()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="sdpa"
        )
    except OSError:
        sys.exit(f"Cannot load {MODEL}: the first run downloads it (270 MB) from huggingface.co.")
    generation = transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    batching = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=12, max_batch_tokens=32)
    exchanges: dict[str, dict[str, str | None]] = {}
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as engine:
        for wave in WAVES:
            exchanges |= serve(engine, tokenizer, wave)
            if READER in wave and exchanges[READER]["error"]:
                exchanges |= serve(engine, tokenizer, {RETRY: wave[READER]})
    roles = {"writer": WRITER, "reader": READER, "retry": RETRY}
    print(json.dumps({**roles, "model": MODEL, "exchanges": exchanges}, indent=1))


if __name__ == "__main__":
    main()
