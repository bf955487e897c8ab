"""One side of `benchmarks.gpu`: Transformers with a random model, serving a batch for each line of standard input."""

import json
import sys
import time
from typing import Any

import torch
import transformers
from torch import profiler

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "7b": (152_064, 3584, 18_944, 28, 28, 4),  # as Qwen2.5-7B
    "1b": (128_256, 2048, 8192, 16, 32, 8),  # as Llama 3.2 1B
    "tiny": (256, 64, 64, 2, 2, 1),
}


class Server:
    def __init__(self, device: str, model: str, batch: int, prompt: int, answer: int) -> None:
        self._shape = (batch, prompt)
        self._on_gpu = device != "cpu"
        self._config = transformers.LlamaConfig(
            **dict(zip((*_SIZES, "num_key_value_heads"), MODELS[model], strict=True))
        )
        torch.manual_seed(0)
        with torch.device(device):
            network = transformers.AutoModelForCausalLM.from_config(self._config, dtype=torch.bfloat16).eval()
        pages = -(-(prompt + answer) // transformers.ContinuousBatchingConfig.page_size)
        self.manager = network.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=answer),
            # Room to spare, or the scheduler holds requests back.
            transformers.ContinuousBatchingConfig(
                num_blocks=batch * pages * 3 // 2 + 2,
                max_batch_tokens=min(2048, batch * prompt),
                max_requests_per_batch=batch,
            ),
        )
        self.attention = network.config._attn_implementation
        self.manager.start()

    def serve(self, seed: int) -> dict[str, Any]:
        rng = torch.Generator().manual_seed(seed)
        prompts = torch.randint(self._config.vocab_size, self._shape, generator=rng).tolist()
        # All at once, so that both sides run the same steps.
        with self.manager.pause():
            self.manager.add_requests(prompts)
            first = self.manager.current_batch
            started = time.perf_counter()
        replies = [self.manager.get_result(timeout=600) for _ in prompts]
        seconds = time.perf_counter() - started
        if failed := [reply.error if reply else "no reply" for reply in replies if not reply or reply.error]:
            raise RuntimeError(failed[0])
        with self.manager.pause():  # a last step may still be under way
            return {"seconds": seconds, "steps": self.manager.current_batch - first, "attention": self.attention}

    def profile(self, seed: int) -> dict[str, Any]:
        """Each kernel's and each host call's count and microseconds. On a CPU, torch's operators stand for kernels."""
        activity = profiler.ProfilerActivity.CUDA if self._on_gpu else profiler.ProfilerActivity.CPU
        every_thread = profiler._ExperimentalConfig(profile_all_threads=not self._on_gpu)
        with profiler.profile(activities=[activity], experimental_config=every_thread) as profile:
            served = self.serve(seed)
        kernels = {}
        calls = {}
        for average in profile.key_averages():
            if average.device_type == profiler.DeviceType.CUDA:
                kernels[average.key] = average.count, average.self_device_time_total
            else:
                (calls if self._on_gpu else kernels)[average.key] = average.count, average.self_cpu_time_total
        return served | {"kernels": kernels, "calls": calls}


def main() -> None:
    replies = sys.stdout
    sys.stdout = sys.stderr
    transformers.logging.set_verbosity_error()
    server = Server(**json.loads(sys.argv[1]))
    try:
        for line in sys.stdin:
            action, seed = line.split()
            print(json.dumps(getattr(server, action)(int(seed))), file=replies, flush=True)
    finally:
        server.manager.stop()


if __name__ == "__main__":
    main()
