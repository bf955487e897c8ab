"""SGLang's scheduler as on a Hopper GPU: overlap scheduling, pages of 1, FlashAttention 3's tables, a decode graph."""

import sys
from array import array
from typing import Any

import torch

from benchmarks.stubbed import script
from benchmarks.stubbed.meter import UNCOUNTED, meter

plan = script.prepare()

from sglang.srt.layers.logits_processor import LogitsProcessorOutput  # noqa: E402
from sglang.srt.managers import scheduler as scheduling  # noqa: E402
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput  # noqa: E402
from sglang.srt.models.llama import LlamaForCausalLM  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402
from sglang.srt.server_args import PortArgs, prepare_server_args  # noqa: E402

from tests.engines.sglang.rig import gpu_attention  # noqa: E402

_FLAGS = f"""--model-path {plan.model} --load-format dummy --skip-tokenizer-init --device cpu --dtype bfloat16
    --attention-backend triton --grammar-backend none --sampling-backend pytorch --host 127.0.0.1 --log-level warning
    --context-length {plan.max_model_len} --max-total-tokens {plan.slots} --max-running-requests {plan.batch}
    --chunked-prefill-size 8192 --page-size 1"""


def forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> LogitsProcessorOutput:
    return LogitsProcessorOutput(next_token_logits=torch.zeros(batch.batch_size, script.VOCABULARY))


def fill_tables(
    lengths: Any, bounds: Any, table: Any, rows: Any, chosen: Any, width: int, given: Any, *_: Any, **__: Any
):
    """In place of the Triton kernel that copies the scheduler's rows for the graph."""
    lengths.copy_(given)
    bounds[1:] = lengths.cumsum(0)
    longest = int(given.max())
    table[:, :longest] = rows[:, :longest].index_select(0, chosen)


class Engine:
    admits = 8
    script_type = script.Script
    streams = False

    def __init__(self) -> None:
        gpu_attention.backend("fa3")
        gpu_attention.graphs([plan.batch])
        from sglang.srt.layers.attention import flashattention_backend

        flashattention_backend.normal_decode_set_metadata = meter.metered(UNCOUNTED, fill_tables)
        LlamaForCausalLM.forward = meter.metered(UNCOUNTED, forward)
        meter.patch(UNCOUNTED, gpu_attention.Replays, "replay")
        arguments = prepare_server_args(_FLAGS.split())
        ranks = scheduling.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        scheduling.publish(arguments, role="scheduler", ranks=ranks)
        scheduler = scheduling.Scheduler(arguments, PortArgs.init_new(arguments))
        self.scheduler = scheduler
        scheduler.event_loop_normal = lambda: sys.exit("overlap scheduling is off")
        meter.patch(UNCOUNTED, scheduler.tp_worker.model_runner.sampler, "forward")
        cache = scheduler.token_to_kv_pool_allocator.get_kvcache()
        script.fill(cache.k_buffer[0])
        self._requests: dict[str, Any] = {}
        turn = self.script_type(plan, self).turn
        count = scheduler.increment_scheduler_iterations
        scheduler.increment_scheduler_iterations = lambda: (turn(), count())

    def add(self, name: str, prompt: list[int]) -> None:
        sampling = SamplingParams(temperature=0, max_new_tokens=plan.max_new_tokens, ignore_eos=True)
        sampling.normalize(None)
        unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        request = TokenizedGenerateReqInput(
            rid=name,
            input_ids=array("q", prompt),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=self.streams,
            **dict.fromkeys(unused),
        )
        self.scheduler.process_input_requests([request])
        self._requests[name] = self.scheduler.waiting_queue[-1]

    def finish(self, name: str) -> None:
        self._requests[name].sampling_params.max_new_tokens = len(self._requests[name].output_ids) + 1

    def unfinished(self) -> int:
        self._requests = {name: request for name, request in self._requests.items() if not request.finished()}
        return len(self._requests)

    def host_tensors(self) -> list[torch.Tensor]:
        batch = self.scheduler.last_batch  # None after an idle step
        return [] if batch is None else [batch.seq_lens_cpu, batch.req_pool_indices_cpu]


if __name__ == "__main__":
    Engine().scheduler.run_event_loop()
