"""Tiny models, what they cache by a plain reckoning of its own, and captures that hold it."""

import hashlib
import json

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

import kvforensics
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store.writer import SegmentWriter
from tests.scenes import arrive, end, on, pool, prefill, read

WORDS = 500
HIDDEN = 48
HEADS = 4
WIDTH = 16
RANK = 128
ROPE = 8
SECRET = list(range(100, 112))
OWN = list(range(200, 212))
LAYER = "model.layers.0."


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def save_tokenizer(folder, size=WORDS, spelled=None):
    """Token n is the word "wn", unless it is `spelled` otherwise."""
    vocabulary = {(spelled or {}).get(token, f"w{token}"): token for token in range(size)}
    folder.mkdir(exist_ok=True)
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0")).save(str(folder / "tokenizer.json"))
    return folder


class Tiny:
    def __init__(self, latent=False, seed=0):
        chance = np.random.default_rng(seed)
        self.latent = latent
        shapes = {"model.embed_tokens.weight": (WORDS, HIDDEN), f"{LAYER}input_layernorm.weight": (HIDDEN,)}
        attention = {"v_proj.weight": (HEADS * WIDTH, HIDDEN), "v_proj.bias": (HEADS * WIDTH,)}
        if latent:
            attention = {"kv_a_proj_with_mqa.weight": (RANK + ROPE, HIDDEN), "kv_a_layernorm.weight": (RANK,)}
        shapes |= {f"{LAYER}self_attn.{name}": shape for name, shape in attention.items()}
        self.weights = {name: chance.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        self.config = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "head_dim": WIDTH, "vocab_size": WORDS}
        self.config |= {"num_hidden_layers": 2, "rms_norm_eps": 1e-6, "kv_lora_rank": RANK}

    def save(self, folder):
        save_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors")
        return folder

    def values(self, tokens):
        def normed(vector, gain):
            return vector / np.sqrt(vector @ vector / len(vector) + 1e-6) * self.weights[LAYER + gain]

        def one(token):
            hidden = normed(self.weights["model.embed_tokens.weight"][token].astype(float), "input_layernorm.weight")
            if self.latent:
                latent = self.weights[f"{LAYER}self_attn.kv_a_proj_with_mqa.weight"] @ hidden
                return normed(latent[:RANK], "self_attn.kv_a_layernorm.weight")[None]
            matrix, bias = (self.weights[f"{LAYER}self_attn.v_proj.{part}"] for part in ("weight", "bias"))
            return (matrix @ hidden + bias).reshape(HEADS, WIDTH)

        return np.array([one(token) for token in tokens])


def rows(values, layout="standard", dtype="float32", layers=2):
    """Whole slots as an engine keeps them. All but the first layer's values is noise."""
    slots, heads, width = values.shape
    shape, place = {
        "standard": ((layers, 2, heads, width), np.s_[:, 0, 1]),
        "vllm": ((layers, heads, 2 * width), np.s_[:, 0, :, width:]),
        "latent": ((layers, 1, width + ROPE), np.s_[:, 0, :, :width]),
    }[layout]
    whole = np.random.default_rng(1).normal(size=(slots, *shape))
    whole[place] = values
    return whole.astype(getattr(ml_dtypes, dtype, dtype))


def look(start, kv, pool="kv", stored=True, seen=True):
    """The probe fingerprints these slots, stores them, or both."""
    return {"event": "look", "pool": pool, "start": start, "kv": kv, "stored": stored, "seen": seen}


def leak(*between, secret=SECRET, answer=(), prompt=OWN, after=()):
    """b reads what a left in the first slots, and then generates `answer`."""
    size = len(secret)
    return [
        pool(slots=256),
        *prefill("a", secret, 0, "acme"),
        *between,
        on("release", "a", 0, size),
        end("a"),
        arrive("b", prompt, "beta"),
        read("b", 0, size),
        *(
            {"event": "tokens", "request": "b", "at": at, "tokens": [each]}
            for at, each in enumerate(answer, len(prompt))
        ),
        *after,
        end("b"),
    ]


def captured(folder, *sources, tokens=False):
    """Each list of events is one rank's. None stands for a rank in another capture."""
    folder.mkdir()
    writer = SegmentWriter(folder / "segment-000001.h5")
    shared = Ingest(Settings(tensors="all", tokens=tokens), writer.append)
    shared.start({})
    for rank, events in enumerate(sources):
        if events is None:
            continue
        place = {"server": "one", "rank": rank, "ranks": len(sources)} if len(sources) > 1 else {}
        source = SourceIngest(shared, {"engine": "test", **place})
        vocabulary = PublicEventParser()
        kvs = {each["pool"]: each["kv"] for each in events if each["event"] == "look"}
        for each in events:
            for event in _translated(vocabulary, each):
                if event.kind == Kind.POOL:
                    event.info |= {key: each[key] for key in ("recurrent", "ring") if key in each}
                    if (kv := kvs.get(each["pool"])) is not None:
                        event.info |= {"dtype": kv.dtype.name, "shape": kv.shape[1:]}
                source.feed(event)
        source.close()
    writer.close()
    return kvforensics.open(folder)


def _translated(vocabulary, event):
    """A `raw` event is one that the public vocabulary lacks."""
    if event["event"] == "raw":
        return [event["raw"]]
    return _looked(vocabulary, event) if event["event"] == "look" else vocabulary.translate(event)


def _looked(vocabulary, look):
    kv = look["kv"]
    hashes = [hashlib.sha256(row.tobytes()).hexdigest() for row in look["kv"]]
    slots = on("fingerprint", None, look["start"], look["start"] + len(kv), look["pool"], values=hashes)
    [seen] = vocabulary.translate(slots)
    tensor = Event(Kind.TENSOR, pool=seen.pool, runs=seen.runs, digests=seen.digests.copy(), blob=kv.tobytes())
    return [event for event, key in ((seen, "seen"), (tensor, "stored")) if look[key]]
