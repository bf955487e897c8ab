"""vLLM's engine core and GPU model runner in one process, with async scheduling and the Triton backend's metadata."""

from typing import Any

import torch

from benchmarks.stubbed import script
from benchmarks.stubbed.meter import UNCOUNTED, meter

plan = script.prepare()

import vllm  # noqa: E402

_PAGE = 16


class Engine:
    admits = 8

    def __init__(self) -> None:
        self._front_end = vllm.LLM(
            plan.model,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            enforce_eager=True,
            async_scheduling=True,
            enable_prefix_caching=True,
            block_size=_PAGE,
            max_model_len=plan.max_model_len,
            max_num_seqs=plan.batch,
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=1 << 28,
            num_gpu_blocks_override=plan.slots // _PAGE,
        ).llm_engine
        from benchmarks.stubbed import vllm_kernels

        vllm_kernels.install()
        core = self._front_end.engine_core.engine_core
        self._scheduler = core.scheduler
        runner = core.model_executor.driver_worker.worker.model_runner
        script.fill(runner.kv_caches[0])
        hidden = torch.zeros(8192, runner.model_config.get_hidden_size(), dtype=torch.bfloat16)
        runner.model.forward = lambda positions, **_: hidden[: len(positions)]
        runner.model.compute_logits = meter.metered(UNCOUNTED, lambda rows: torch.zeros(len(rows), script.VOCABULARY))
        # Not the front end's step: a server handles the outputs in another process.
        self.step = self._front_end.engine_core.get_output
        self._requests: dict[str, Any] = {}
        self._prepare = runner.prepare_inputs
        runner.prepare_inputs = self._note_batch

    def _note_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._batch = self._prepare(*args, **kwargs)
        return self._batch

    def add(self, name: str, prompt: list[int]) -> None:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=plan.max_new_tokens, ignore_eos=True, detokenize=False)
        self._front_end.add_request(name, {"prompt_token_ids": prompt}, sampling)
        self._requests[name] = next(reversed(self._scheduler.requests.values()))

    def finish(self, name: str) -> None:
        request = self._requests.pop(name)
        request.max_tokens = request.num_output_tokens + request.num_output_placeholders + 1

    def unfinished(self) -> int:
        return self._scheduler.get_num_unfinished_requests()

    def host_tensors(self) -> list[torch.Tensor]:
        return [self._batch.seq_lens_cpu_upper_bound]


if __name__ == "__main__":
    engine = Engine()
    turn = script.Script(plan, engine).turn
    while True:
        turn()
        engine.step()
