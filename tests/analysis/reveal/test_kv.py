"""From stored KV and the weights."""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import kvforensics
from kvforensics import BadInput
from tests.analysis.reveal.rig import LAYER, OWN, SECRET, Tiny, captured, leak, look, rows, words
from tests.scenes import arrive, copy, pool, prefill, read, write

VALUES = f"{LAYER}self_attn.v_proj"
EMBEDDINGS = "model.embed_tokens.weight"
OTHER = list(range(300, 312))


@pytest.fixture
def revealed(tmp_path):
    def revealed(model, *sources):
        model = model.save(tmp_path / "model") if isinstance(model, Tiny) else model
        return captured(tmp_path / "capture", *sources).reveal("F1", model, tmp_path / "case")

    return revealed


def leak_of(values, *layout, **more):
    return leak(look(0, rows(values, *layout, **more)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["standard", "vllm", "latent"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_each_layout_in_each_type(revealed, layout, dtype):
    model = Tiny(latent=layout == "latent")
    values = model.values(SECRET)
    if "8" in dtype:  # a scale for each head, which the capture does not have
        values *= np.array([3.7, 0.2, 1, 9])[: values.shape[1], None]
    result = revealed(model, leak_of(values, layout, dtype))
    assert result.text == words(SECRET)
    assert set(result.tokens.source) == {"kv"}
    assert (result.surfaced, "not stored" in result.reason) == ("unknown", True)


@pytest.mark.parametrize("scaled", [True, False])
def test_a_sparse_cache_that_is_kept_as_bytes(revealed, scaled):
    model = Tiny(latent=True)
    values = model.values(SECRET)[:, 0]
    rest = np.random.default_rng(0).integers(256, size=(12, 700), dtype=np.uint8)
    scales = (np.abs(values).max(axis=1, keepdims=True) / 448).astype(np.float32)
    parts = [(values / scales).astype(ml_dtypes.float8_e4m3fn), scales] if scaled else [values.astype("bfloat16")]
    kv = np.hstack([*(part.view(np.uint8) for part in parts), rest])
    assert revealed(model, leak(look(0, kv))).text == words(SECRET)


def test_keys_that_are_wider_than_values(revealed):
    model = Tiny()
    model.config["head_dim"] = 24
    noise = np.random.default_rng(0).normal(size=(12, 256))
    kv = np.hstack([noise[:, :96], model.values(SECRET).reshape(12, -1), noise[:, 96:]]).astype(np.float32)
    assert revealed(model, leak(look(0, kv))).text == words(SECRET)


def test_ranks_hold_some_heads_and_some_slots_each(revealed):
    model = Tiny()
    values = model.values(SECRET)
    ranks = leak(look(0, rows(values[:5, :2]))), leak(look(5, rows(values[5:11, 2:])))
    result = revealed(model, *ranks)
    assert result.text == words(SECRET[:11]) + "�"
    assert result.to_dict()["tokens"][-1] == dict.fromkeys(("token", "text", "source")) | {
        "position": 11,
        "confidence": 0,
    }


@pytest.mark.slow
@pytest.mark.parametrize("fitting", [True, False])
def test_one_ranks_tokens_and_anothers_kv(tmp_path, fitting):
    captured(tmp_path / "one", leak(secret=SECRET[:5]), None, tokens=True)
    captured(tmp_path / "two", None, leak_of(Tiny(seed=0 if fitting else 1).values(SECRET)[:, 2:]))
    capture = kvforensics.open(tmp_path / "one", tmp_path / "two")
    result = capture.reveal("F1", Tiny().save(tmp_path / "model"), tmp_path / "case")
    assert result.text == (words(SECRET) if fitting else words(SECRET[:5]) + "�" * 7)
    assert [each["source"] for each in result.to_dict()["tokens"]] == ["tokens"] * 5 + ["kv" if fitting else None] * 7


def test_a_later_stage_is_passed_over_for_the_first(revealed):
    model = Tiny()
    stages = (leak_of(each.values(SECRET), layers=1) for each in (Tiny(seed=1), model))
    assert revealed(model, *stages).text == words(SECRET)


def test_only_the_bytes_that_were_read_count(revealed):
    """The slots hold other KV before and after, and that is stored too."""
    model = Tiny()
    theirs = rows(model.values(SECRET))
    others = rows(model.values(OTHER))
    first, *events = leak(look(0, theirs), after=[*prefill("later", OTHER, 0), look(0, others)])
    assert revealed(
        model, [first, arrive("earlier", OTHER), write("earlier", 0, 12), look(0, others), *events]
    ).text == (words(SECRET))


@pytest.mark.parametrize("seen", [True, False], ids=["recorded write", "unseen write"])
def test_kv_stored_after_the_slots_were_overwritten_is_not_the_writers(revealed, seen):
    model = Tiny()
    after = [*prefill("later", OTHER, 0) * seen, look(0, rows(model.values(OTHER)), seen=seen)]
    with pytest.raises(BadInput, match="neither the tokens nor the KV"):
        revealed(model, leak(look(0, rows(model.values(SECRET)), stored=False), after=after))


def test_kv_that_is_stored_only_where_it_was_copied_from(revealed):
    model = Tiny()
    events = [pool(), pool("far"), *prefill("a", SECRET, 20), look(20, rows(model.values(SECRET)))]
    events += [copy("a", 20, 0, 12, pool="far"), arrive("b", OWN), read("b", 4, 9, pool="far")]
    assert revealed(model, events).text == words(SECRET[4:9])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "apart"), [("float32", 0), ("bfloat16", 1e-3), ("float8_e5m2", 1e-2)])
def test_tokens_that_cannot_be_told_apart_are_not_confident(revealed, dtype, apart):
    model = Tiny()
    table = model.weights[EMBEDDINGS]
    table[7] = table[103] + apart * table[8]
    result = revealed(model, leak_of(model.values(SECRET), dtype=dtype))
    assert result.text == f"{words(SECRET[:3])}�{words(SECRET[4:])}"
    assert result.tokens.token[3] in (7, 103)
    assert result.tokens.confidence[3] == pytest.approx(0.5, abs=0.2)
    assert "1 not known for sure" in repr(result)


def test_values_of_no_token_are_not_confident(revealed):
    """An image's, NaN, zeros, and a blend of two tokens."""
    model = Tiny()
    values = model.values(SECRET)
    values[0] = np.random.default_rng(0).normal(size=values[0].shape)
    values[1] = np.nan
    values[2] = 0
    values[3] = 0.6 * values[5] + 0.4 * values[6]
    assert revealed(model, leak_of(values)).text == "�" * 4 + words(SECRET[4:])


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.1, 0.3, 0.5, 1, 3])
def test_an_adapter_never_makes_a_wrong_token_confident(revealed, size):
    served = Tiny()
    chance = np.random.default_rng(2)
    secret = list(range(100, 300))
    served.weights[f"{VALUES}.weight"] += size * chance.normal(size=(64, 4)) @ chance.normal(size=(4, 48)) / 2
    events = leak(look(0, rows(served.values(secret))), secret=secret, prompt=[1] * 200)
    if size >= 1:
        with pytest.raises(BadInput, match="adapter merged"):
            revealed(Tiny(), events)
        return
    sure = revealed(Tiny(), events).tokens.query("confidence >= 0.9")
    assert (sure.token == sure.position + 100).all()
    assert len(sure) == 200 if size == 0.1 else len(sure) < 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "why"),
    [
        (leak_of(Tiny(seed=1).values(SECRET)), "values that they give for no token"),
        (leak_of(Tiny(seed=1).values(SECRET), layers=1), "holds 1 of the model's 2 layers"),
        (leak_of(Tiny().values(SECRET)[:, :, :8]), "rows of shape"),
        (
            [pool(page=1, recurrent=True), *leak_of(Tiny().values(SECRET))[1:]],
            "recurrent state",
        ),
    ],
)
def test_kv_that_the_weights_do_not_fit_is_refused(revealed, tmp_path, events, why):
    with pytest.raises(BadInput, match=why):
        revealed(Tiny(), events)
    assert not (tmp_path / "case").exists()


def test_fp8_weights_with_a_scale_for_each_block(revealed):
    model = Tiny()
    scales = np.random.default_rng(0).uniform(0.1, 10, (2, 2)).astype(np.float32)
    packed = model.weights[f"{VALUES}.weight"].astype(ml_dtypes.float8_e4m3fn)
    model.weights[f"{VALUES}.weight"] = packed.astype(float) * np.kron(scales, np.ones((40, 40)))[:64, :48]
    values = model.values(SECRET)
    model.weights |= {f"{VALUES}.weight": packed, f"{VALUES}.weight_scale_inv": scales}
    model.config["quantization_config"] = {"weight_block_size": [40, 40]}
    assert revealed(model, leak_of(values)).tokens.query("confidence > 0.999").token.tolist() == SECRET


def test_only_the_shards_that_are_needed_come_from_the_hub(revealed, tmp_path, monkeypatch):
    model = Tiny()
    fetched = set()
    folder = model.save(tmp_path / "hub")
    (folder / "model.safetensors").unlink()
    shards = {name: "first.safetensors" if name == EMBEDDINGS else "second.safetensors" for name in model.weights}
    for shard in set(shards.values()):
        save_file({name: model.weights[name] for name in shards if shards[name] == shard}, folder / shard)
    index = {"weight_map": shards | {"model.layers.1.self_attn.v_proj.weight": "third.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file: fetched.add(file) or folder / file[1])
    assert revealed("acme/tiny", leak_of(model.values(SECRET))).text == words(SECRET)
    assert fetched == {("acme/tiny", path.name) for path in folder.iterdir()}


def test_a_hub_that_fails_is_bad_input(revealed, monkeypatch):
    def refuse(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(BadInput, match="the hub did not give it"):
        revealed("acme/tiny", leak_of(Tiny().values(SECRET)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "spoil", "why"),
    [
        ("model.safetensors", lambda data: data[:-100], "damaged"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "damaged"),
        ("model.safetensors", lambda data: data.replace(b"v_proj", b"in_prj"), "not attention"),
        ("model.safetensors", lambda data: data.replace(b"embed_tokens", b"word_vectors"), "not laid out like"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"I32"), "unquantised"),
        ("config.json", lambda _: b"[]", "damaged"),
        ("config.json", lambda data: data.replace(b'heads": 4', b'heads": 5'), "do not agree"),
    ],
)
def test_a_model_that_cannot_be_used(revealed, tmp_path, file, spoil, why):
    path = Tiny().save(tmp_path / "model") / file
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(BadInput, match=why):
        revealed(path.parent, leak_of(Tiny().values(SECRET)))
