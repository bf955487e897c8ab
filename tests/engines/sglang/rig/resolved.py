"""What the adapter says of a scheduler whose flags, and class of speculative worker, the real engine has resolved."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import transformers
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvforensics.engines.sglang import support

models, scratch = map(Path, sys.argv[1:])
config = json.loads((models / "eagle/config.json").read_text())
transformers.LlamaConfig(**config | {"architectures": ["Gemma4AssistantForCausalLM"]}).save_pretrained(scratch)


def built(name, **attributes):
    return type(name, (SimpleNamespace,), {})(**attributes)


def refusal(*flags):
    common = ["--model-path", models / "tiny", "--device", "cpu", "--attention-backend", "triton"]
    arguments = prepare_server_args(list(map(str, [*common, "--speculative-algorithm", "NEXTN", *flags])))
    arguments.resolve_once()
    algorithm = SpeculativeAlgorithm.from_string(arguments.resolved_dict()["speculative_algorithm"])
    worker = algorithm.create_worker(arguments)
    scheduler = SimpleNamespace(
        server_args=arguments,
        ps=SimpleNamespace(pp_size=1, tp_size=1, attn_tp_size=1, attn_dp_size=1, attn_dcp_size=1),
        tp_worker=built("TpModelWorker", model_runner=built("ModelRunner", attn_backend=None)),
        draft_worker=worker.__new__(worker),
        req_to_token_pool=built("ReqToTokenPool"),
        token_to_kv_pool_allocator=built("TokenToKVPoolAllocator", get_kvcache=lambda: built("MHATokenToKVPool")),
        tree_cache=built("UnifiedRadixCache"),
        model_config=SimpleNamespace(is_encoder_decoder=False),
        enable_unified_memory=False,
    )
    return support.unmodelled_mode(scheduler)


drafts = "--speculative-draft-model-path"
print(json.dumps({"eagle": refusal(drafts, models / "eagle"), "assistant": refusal(drafts, scratch)}))
