"""Recovering tokens from stored KV, by matching it with what the model's first layer gives for each token."""

import math
from collections.abc import Iterator

import numpy as np

from kvforensics.analysis.reveal import matching
from kvforensics.analysis.reveal.exposed_data import StoredKv
from kvforensics.analysis.reveal.first_layer import FirstLayer, first_layer
from kvforensics.analysis.reveal.layouts import LayerValues, possible_values
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.slots.tensors import numpy_dtype
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array, count
from kvforensics.text import printable

_SAMPLE_SLOTS = 64
_MIN_FITTING_SHARE = 0.1  # the rest may be an image
_CERTAIN = 0.999


class _Mismatch(Exception):
    """A pool's KV does not fit the model. The message follows the pool's name."""


def recover(tensors: list[StoredKv], model: ModelFiles, tokens: Array, confidence: Array) -> None:
    """Fill in `tokens` and `confidence`. Each rank and pool is tried by itself, and the surest counts."""
    layer = first_layer(model)
    mismatches = []
    for stored in tensors:
        try:
            indices, matches = _match(stored, layer)
        except _Mismatch as mismatch:
            mismatches.append(f"pool {printable(stored.stream.pool_names[stored.pool])} {mismatch}")
            continue
        surer = matches.confidence > confidence[indices]
        tokens[indices[surer]] = matches.tokens[surer]
        confidence[indices[surer]] = matches.confidence[surer]
        if confidence.min() >= _CERTAIN:
            return
    if len(mismatches) == len(tensors):
        raise BadInput(f"the weights of {model.name} do not fit the stored KV: {mismatches[0]}")


def _match(stored: StoredKv, layer: FirstLayer) -> tuple[Array, matching.Matches]:
    info = stored.stream.results.pools[stored.pool].info
    indices, layouts = _read(stored, layer)
    if not layouts:
        raise _Mismatch(f"has rows of shape {info['shape']}, which this model's cache has not; give the model served")
    layouts = [(values, dtype) for values, dtype in layouts if values[0].size >= matching.MIN_DIMENSIONS]
    if not layouts:
        raise _Mismatch("keeps too few values of a token to tell it by; capture with `--tokens` instead")

    def error_on_sample(choice: tuple[Array, Array, str]) -> tuple[float, float]:
        values, heads, dtype = choice
        matches = matching.nearest(values[:: math.ceil(len(values) / _SAMPLE_SLOTS)], heads, dtype)
        return -matches.fits.mean(), matches.distance.mean()

    choices = [(values, heads, dtype) for values, dtype in layouts for heads in _head_ranges(layer, values.shape[1])]
    matches = matching.nearest(*(min(choices, key=error_on_sample) if len(choices) > 1 else choices[0]))
    if matches.fits.mean() >= _MIN_FITTING_SHARE:
        return indices, matches
    other = "give the model that was served, with any adapter merged into it"
    if len(info["shape"]) > 1 and info["shape"][0] < layer.layers:
        raise _Mismatch(
            f"holds {info['shape'][0]} of the model's {layer.layers} layers, and only the model's first gives tokens "
            f"back. If the pool is a later group or stage, capture with `--tokens` or `--tensors all`; if not, {other}"
        )
    raise _Mismatch(f"holds values that they give for no token; {other}")


def _head_ranges(layer: FirstLayer, heads: int) -> Iterator[Array]:
    """Each range of heads that a tensor-parallel rank could hold. The caller picks the one that fits."""
    for first in range(0, layer.directions.shape[1], heads):
        yield layer.directions[:, first : first + heads]


def _read(stored: StoredKv, layer: FirstLayer) -> tuple[Array, list[LayerValues]]:
    """Indices in the exposed positions, and their values in each possible layout. Other layers are not kept."""
    info = stored.stream.results.pools[stored.pool].info
    indices = []
    pieces = []
    for seq, pairs in stored.rows.items():
        event = stored.stream.stored.event(seq)
        try:
            rows = np.frombuffer(event.blob, numpy_dtype(info["dtype"])).reshape(count(event.runs), *info["shape"])
        except (LookupError, ValueError, TypeError):
            raise BadInput(
                f"the KV in {stored.stream.stored.path} is not of its pool's type and shape; use another copy"
            ) from None
        indices += [index for index, _ in pairs]
        with np.errstate(all="ignore"):  # bytes read as the wrong type
            pieces.append(list(possible_values(rows[[row for _, row in pairs]], layer)))
    layouts = [(np.concatenate([values for values, _ in layout]), layout[0][1]) for layout in zip(*pieces, strict=True)]
    return np.array(indices), layouts
