"""A script that uses `AsyncLLM`: one request whose prompt comes in pieces, each once the last has been answered."""

import asyncio
import json
import sys
from pathlib import Path

import vllm
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM


async def main(plan):
    llm = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**plan["options"]))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    answered = asyncio.Semaphore(0)
    replies = {"tokens": 0, "error": None}

    async def pieces():
        for tokens in plan["rounds"]:
            yield StreamingInput({"prompt_token_ids": tokens})
            await answered.acquire()

    try:
        async for output in llm.generate(pieces(), sampling, "session"):
            replies["tokens"] += len(output.outputs[0].token_ids)
            if output.outputs[0].finish_reason:
                answered.release()
    except VLLMError as error:
        replies["error"] = str(error)
    async for _ in llm.generate({"prompt_token_ids": plan["rounds"][0]}, sampling, "after"):
        pass
    replies["blocks are free"] = await llm.reset_prefix_cache()
    llm.shutdown()
    Path(plan["replies"]).write_text(json.dumps(replies))


if __name__ == "__main__":
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
