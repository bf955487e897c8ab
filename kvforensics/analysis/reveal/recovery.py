"""Tokens from stored KV, or the reason why there are none."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kvforensics.analysis.reveal import matching
from kvforensics.analysis.reveal.exposed_data import Stored
from kvforensics.analysis.reveal.first_layer import FirstLayer, first_layer
from kvforensics.analysis.reveal.layouts import readings
from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.reveal.weights import named_type
from kvforensics.analysis.views.wording import printable
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array, count

_SAMPLE = 64
_FITTING_SHARE = 0.1  # the rest may be an image
_SETTLED = 0.999


class _Misfit(Exception):
    pass


def nothing_stored(finding: dict[str, Any]) -> BadInput:
    if finding["recurrent"]:
        return BadInput(
            f"{finding['id']} read a recurrent state, which gives no tokens back; capture again with `--tokens`"
        )
    return BadInput(
        f"the capture has neither the tokens nor the KV that {finding['id']} exposed; capture again with `--tokens`, "
        "or with `--tensors findings` (`--tensors all` if the slots are soon reused, or it takes two captures to show)"
    )


def recover(tensors: list[Stored], model: ModelFiles, tokens: Array, confidence: Array) -> None:
    """Fill in `tokens` and `confidence`. Each rank and pool is tried by itself, and the surest counts."""
    layer, misfits = first_layer(model), []
    for stored in tensors:
        try:
            indices, matches = _matched(stored, layer)
        except _Misfit as misfit:
            misfits.append(f"pool {printable(stored.part.pool_names[stored.pool])} {misfit}")
            continue
        surer = matches.confidence > confidence[indices]
        tokens[indices[surer]], confidence[indices[surer]] = matches.tokens[surer], matches.confidence[surer]
        if confidence.min() >= _SETTLED:
            return
    if len(misfits) == len(tensors):
        raise BadInput(f"the weights of {model.name} do not fit the stored KV: {misfits[0]}")


def _matched(stored: Stored, layer: FirstLayer) -> tuple[Array, matching.Matches]:
    info = stored.part.results.pools[stored.pool].info
    indices, ways = _read(stored, layer)
    if not ways:
        raise _Misfit(f"has rows of shape {info['shape']}, which this model's cache has not; give the model served")
    ways = [(values, dtype) for values, dtype in ways if values[0].size >= matching.MIN_DIMENSIONS]
    if not ways:
        raise _Misfit("keeps too few values of a token to tell it by; capture with `--tokens` instead")

    def on_sample(way: tuple[Array, Array, str]) -> tuple[float, float]:
        matches = matching.nearest(way[0][:: -(-len(indices) // _SAMPLE)], *way[1:])
        return -matches.fits.mean(), matches.distance.mean()

    choices = [(values, heads, dtype) for values, dtype in ways for heads in _shares(layer, values.shape[1])]
    matches = matching.nearest(*(min(choices, key=on_sample) if len(choices) > 1 else choices[0]))
    if matches.fits.mean() >= _FITTING_SHARE:
        return indices, matches
    other = "give the model that was served, with any adapter merged into it"
    if len(info["shape"]) > 1 and info["shape"][0] < layer.layers:
        raise _Misfit(
            f"holds {info['shape'][0]} of the model's {layer.layers} layers, and only the model's first gives tokens "
            f"back. If the pool is a later group or stage, capture with `--tokens` or `--tensors all`; if not, {other}"
        )
    raise _Misfit(f"holds values that they give for no token; {other}")


def _shares(layer: FirstLayer, heads: int) -> Iterator[Array]:
    """A tensor-parallel rank holds one stretch of the heads. The values show which."""
    for first in range(0, layer.directions.shape[1], heads):
        yield layer.directions[:, first : first + heads]


def _read(stored: Stored, layer: FirstLayer) -> tuple[Array, list[tuple[Array, str]]]:
    """The exposure's indices, and their values in each reading. Other layers are dropped event by event."""
    info, indices, pieces = stored.part.results.pools[stored.pool].info, [], []
    for seq, pairs in stored.rows.items():
        event = stored.part.stored.event(seq)
        try:
            rows = np.frombuffer(event.blob, named_type(info["dtype"])).reshape(count(event.runs), *info["shape"])
        except (LookupError, ValueError, TypeError):
            raise BadInput(
                f"the KV in {stored.part.stored.path} is not of its pool's type and shape; use another copy"
            ) from None
        indices += [index for index, _ in pairs]
        with np.errstate(all="ignore"):  # bytes read as the wrong type
            pieces.append(list(readings(rows[[row for _, row in pairs]], layer)))
    ways = [(np.concatenate([values for values, _ in way]), way[0][1]) for way in zip(*pieces, strict=True)]
    return np.array(indices), ways
