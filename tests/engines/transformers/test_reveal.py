"""Text from the real engine's KV alone."""

import numpy as np
import pytest

from kvforensics import BadInput
from kvforensics.analysis.reveal.first_layer import first_layer, unit
from kvforensics.analysis.reveal.model import ModelFiles
from tests.analysis.reveal.rig import save_tokenizer, words
from tests.engines.transformers.plans import PAGE, captured, prompt
from tests.engines.transformers.test_faults import STALE_ROW, TWO_LIVE

pytestmark = pytest.mark.engine

EXPOSED = prompt("writer", 20)[: 2 * PAGE]


def saved(folder, **model):
    from tests.engines.transformers.rig import models

    models.build(**model).save_pretrained(folder, max_shard_size="1MB")
    return save_tokenizer(folder, models.VOCABULARY)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [pytest.param("full", "bfloat16", marks=pytest.mark.core), ("full", "float16"), ("latent", "float32")],
)
def test_from_the_kv_of_a_finding(tmp_path, kind, dtype):
    model = {"kind": kind, "dtype": dtype}
    capture, _ = captured(tmp_path, STALE_ROW | {"model": model}, "--tensors", "findings")
    result = capture.reveal("F1", saved(tmp_path / "model", **model), tmp_path / "case")
    assert result.text == words(EXPOSED)
    assert set(result.tokens.source) == {"kv"}


@pytest.mark.parametrize("tensors", ["findings", "all"])
def test_a_later_group_is_refused_unless_the_first_layer_is_stored_too(tmp_path, tensors):
    """The model's first three layers have a window."""
    plan = STALE_ROW | {"model": {"kind": "hybrid"}, "requests": TWO_LIVE, "batching": {"num_blocks": 64}}
    capture, _ = captured(tmp_path, plan, "--tensors", tensors)
    finding = capture.findings.query("pool == 'full-attention' and writer == 'writer'").index[0]
    arguments = finding, saved(tmp_path / "model", kind="hybrid"), tmp_path / "case"
    if tensors == "findings":
        with pytest.raises(BadInput, match="holds 1 of the model's 4 layers"):
            capture.reveal(*arguments)
    else:
        sure = capture.reveal(*arguments).tokens.query("confidence >= 0.9")
        assert len(sure) >= 8
        assert sure.token.tolist() == [EXPOSED[at] for at in sure.position]


@pytest.mark.parametrize(
    "family",
    ["Llama", "Qwen2", "Qwen3", "Gemma2", "Gemma3Text", "Phi3", "Olmo2", "Granite", "Cohere", "Starcoder2", "Glm4"],
)
def test_each_family_caches_what_is_expected_of_it(tmp_path, family):
    import torch
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "eos_token_id": 1}
    sizes |= {"embedding_multiplier": 12.0} if family == "Granite" else {}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes)).eval()
    for name, weights in model.named_parameters():
        # Small embeddings, so that the norm's epsilon counts.
        weights.data = torch.randn_like(weights) * (0.002 if "embed" in name else 0.5)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        values = model(torch.arange(64)[None], use_cache=True).past_key_values.layers[0].values[0].transpose(0, 1)
    np.testing.assert_allclose(first_layer(ModelFiles(tmp_path)).directions, unit(values.numpy()), atol=1e-4)
