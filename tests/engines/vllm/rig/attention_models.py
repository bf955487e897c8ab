"""Add tiny random models with chunked local and with sparse attention to the folder that `models.py` has filled."""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.3}


def save(name, model):
    model.save_pretrained(folder / name)
    for file in (folder / "tiny").glob("tokenizer*"):
        shutil.copy(file, folder / name)


def save_chunked():
    """Three local layers to one global, as in Llama 4, but without experts."""
    config = transformers.Llama4TextConfig(
        **SIZES,
        num_hidden_layers=4,
        head_dim=32,
        intermediate_size_mlp=64,
        attention_chunk_size=32,
        interleave_moe_layer_step=5,
        moe_layers=[],
    )
    save("chunked", transformers.Llama4ForCausalLM(config))


def save_sparse():
    """Two layers, without experts. The MTP layer is a copy of the last, under the names that GLM-5.2 has."""
    config = transformers.GlmMoeDsaConfig(
        **SIZES,
        num_hidden_layers=2,
        first_k_dense_replace=3,
        mlp_layer_types=["dense"] * 2,
        q_lora_rank=32,
        qk_nope_head_dim=32,
        v_head_dim=32,
        index_n_heads=2,
        index_topk=256,
        num_nextn_predict_layers=1,
    )
    save("glm-sparse", transformers.GlmMoeDsaForCausalLM(config))
    file = folder / "glm-sparse/model.safetensors"
    weights = load_file(file)
    weights |= {name.replace(".1.", ".2."): each.clone() for name, each in weights.items() if "layers.1." in name}
    weights |= {f"model.layers.2.{norm}.weight": torch.ones(64) for norm in ("enorm", "hnorm", "shared_head.norm")}
    weights["model.layers.2.eh_proj.weight"] = torch.eye(64, 128)
    save_file(weights, file, {"format": "pt"})


transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
torch.manual_seed(0)
folder = Path(sys.argv[1])
save_chunked()
save_sparse()
