"""`python -m tests.analysis.reveal.measure [MODEL]`: the recovery rates in docs/performance.md.

The values are those that Transformers itself caches.
"""

import pydoc_data.topics
import sys

import numpy as np
import torch
import transformers

from kvforensics.analysis.reveal import matching
from kvforensics.analysis.reveal.first_layer import first_layer
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.reveal.revelation import CONFIDENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cached_values(name, tokens, dtype, layer=0, adapter=0.0):
    """`adapter` is the size of a random change of rank 8 to the value weights, as a share of theirs."""
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype, num_hidden_layers=layer + 1)
    weights = model.layers[0].self_attn.v_proj.weight.data
    torch.manual_seed(0)
    change = torch.randn(len(weights), 8) @ torch.randn(8, weights.shape[1])
    weights += (change * adapter * weights.float().norm() / change.norm()).to(dtype)
    with torch.no_grad():
        caches = (model(piece[None], use_cache=True).past_key_values for piece in torch.tensor(tokens).split(256))
        return torch.cat([cache.layers[layer].values[0].transpose(0, 1) for cache in caches])


def cases(name, tokens):
    bf16 = cached_values(name, tokens, torch.bfloat16).float()
    yield "fp32", cached_values(name, tokens, torch.float32)
    yield "bf16", bf16.bfloat16()
    yield "fp16", cached_values(name, tokens, torch.float16)
    yield "fp8 e4m3, scale 1", bf16.to(torch.float8_e4m3fn)
    yield "fp8 e4m3, calibrated", (bf16 * 448 / bf16.abs().max()).to(torch.float8_e4m3fn)
    yield "fp8 e5m2", bf16.to(torch.float8_e5m2)
    yield "fp8 e5m2, one head", bf16[:, :1].to(torch.float8_e5m2)
    for size in (0.1, 0.3):
        yield f"bf16, adapter of {size:.0%}", cached_values(name, tokens, torch.float32, adapter=size).bfloat16()
    yield "bf16, second layer", cached_values(name, tokens, torch.float32, layer=1).bfloat16()


def main(name=MODEL, sample=4096):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directions = first_layer(ModelFiles(name)).directions
    manual = pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["naming"]  # Python's own
    prose = transformers.AutoTokenizer.from_pretrained(name)(manual).input_ids[:1024]
    tokens = np.append(np.random.default_rng(0).permutation(len(directions))[:sample], prose)
    print(f"{sample} random tokens, then {len(prose)} of prose: right, confident, confident and wrong")
    for case, values in cases(name, tokens):
        dtype = str(values.dtype).removeprefix("torch.")
        matches = matching.nearest(values.float().numpy(), directions[:, : values.shape[1]], dtype)
        right = matches.tokens == tokens
        sure = matches.confidence >= CONFIDENT
        parts = slice(sample), slice(sample, None)
        cells = (
            f"{right[each].mean():.2%} | {sure[each].mean():.2%} | {(sure & ~right)[each].sum()}" for each in parts
        )
        print(f"| {case} | {' | '.join(cells)} | fits {matches.fits.mean():.2%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
