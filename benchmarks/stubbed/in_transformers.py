"""Transformers' continuous batching, with the block table that FlashAttention gets on a GPU."""

from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.stubbed import script
from benchmarks.stubbed.meter import UNCOUNTED, meter

plan = script.prepare()

import transformers  # noqa: E402
from transformers.generation import continuous_batching as batching  # noqa: E402


class Engine:
    admits = 1
    script_type = script.Script
    streams = False

    def __init__(self) -> None:
        batching.initialization.ensure_block_table_is_available = lambda *args: None
        batching.input_outputs.attn_mask_is_needed = lambda *args: False
        meter.patch(UNCOUNTED, batching.model_runner.ModelRunner, "_forward_process_and_sample")
        config = transformers.AutoConfig.from_pretrained(plan.model)
        self._model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        page = transformers.ContinuousBatchingConfig.page_size
        self.manager = self._model.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=plan.max_new_tokens),
            transformers.ContinuousBatchingConfig(
                num_blocks=plan.slots // page + plan.batch,
                max_batch_tokens=script.CHUNK,
                max_requests_per_batch=plan.batch,
                max_blocks_per_request=plan.max_model_len // page,
            ),
        )
        self._requests: dict[str, Any] = {}
        self._script = self.script_type(plan, self)
        self._loop_body = self.manager._generation_loop_body
        self.manager._generation_loop_body = self._first_turn

    def _first_turn(self, processor: Any, bootstrapping: bool) -> bool:
        self._scheduler = processor.scheduler
        script.fill(next(iter(processor.cache.cache_allocators.values())).cache_tensor)
        self._model.forward = lambda logits_indices, **_: SimpleNamespace(logits=torch.zeros(1, len(logits_indices), 8))
        processor.model_runner.supports_logits_to_keep = lambda model: True
        while True:
            self._script.turn()
            self._loop_body(processor, bootstrapping)

    def add(self, name: str, prompt: list[int]) -> None:
        self.manager.add_request(prompt, name, streaming=self.streams)
        self._requests[name] = self.manager.input_queue.queue[-1]

    def finish(self, name: str) -> None:
        self._requests.pop(name)._new_tokens_limit = 1

    def unfinished(self) -> int:
        return len(self._scheduler.active_requests) + len(self._scheduler.waiting_requests)

    def host_tensors(self) -> list[torch.Tensor]:
        return []


if __name__ == "__main__":
    manager = Engine().manager
    manager.start()
    manager._generation_thread.join()
