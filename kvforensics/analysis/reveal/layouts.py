"""Extracting the first layer's values from a slot's bytes. If the pool's shape is ambiguous, each layout is tried."""

from collections.abc import Iterator

import numpy as np

from kvforensics.analysis.reveal.first_layer import FirstLayer
from kvforensics.analysis.slots.tensors import numpy_dtype
from kvforensics.events.runs import Array

_FP8_BLOCK = 128
_PLAIN_TYPES = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32")

LayerValues = tuple[Array, str]  # [slot, head, dimension], and the dtype in which they were cached


def possible_values(rows: Array, layer: FirstLayer) -> Iterator[LayerValues]:
    if rows.dtype != np.uint8:
        yield from ((values, rows.dtype.name) for values in _values(rows, layer))
        return
    # A cache with parts of several dtypes is stored as bytes.
    flat = rows.reshape(len(rows), -1)
    if layer.latent:
        yield from _scaled_latents(flat, layer.directions.shape[2])
    for name in _PLAIN_TYPES:
        dtype = numpy_dtype(name)
        whole = np.ascontiguousarray(flat[:, : flat.shape[1] - flat.shape[1] % dtype.itemsize])
        yield from ((values, name) for values in _values(whole.view(dtype), layer))


def _values(rows: Array, layer: FirstLayer) -> Iterator[Array]:
    _, heads, width = layer.directions.shape
    shape = rows.shape[1:]
    flat = rows.reshape(len(rows), -1)
    if layer.latent:
        if shape and shape[-1] > width:  # the positional part of the key follows
            yield flat[:, None, :width].astype(np.float32)
        return
    heads_per_rank = [count for count in range(1, heads + 1) if not heads % count]
    if len(shape) == 4 and shape[1] == 2 and shape[2] in heads_per_rank and shape[3] == width:
        yield rows[:, 0, 1].astype(np.float32)
    elif len(shape) == 3 and shape[1] in heads_per_rank and shape[2] == layer.key_width + width:
        yield rows[:, 0, :, -width:].astype(np.float32)
    elif len(shape) == 1:  # laid end to end: keys and then values, of all heads or head by head
        for count in heads_per_rank:
            size = count * (layer.key_width + width)
            if size <= shape[0]:
                yield flat[:, size - count * width : size].reshape(len(rows), count, width).astype(np.float32)
                yield flat[:, :size].reshape(len(rows), count, -1)[:, :, -width:].astype(np.float32)


def _scaled_latents(flat: Array, width: int) -> Iterator[LayerValues]:
    """Sparse attention's cache: a latent in fp8, then a float32 scale for each block of it."""
    blocks, rest = divmod(width, _FP8_BLOCK)
    if not rest and flat.shape[1] >= width + 4 * blocks:
        values = np.ascontiguousarray(flat[:, :width]).view(numpy_dtype("float8_e4m3fn")).astype(np.float32)
        scales = np.ascontiguousarray(flat[:, width : width + 4 * blocks]).view(np.float32)
        yield (values * scales.repeat(_FP8_BLOCK, axis=1))[:, None], "float8_e4m3fn"
