"""Where a slot's bytes have the first layer's values. Where the pool's shape leaves that open, each way is offered."""

from collections.abc import Iterator

import numpy as np

from kvforensics.analysis.reveal.first_layer import FirstLayer
from kvforensics.analysis.reveal.weights import named_type
from kvforensics.events.runs import Array

_FP8_BLOCK = 128
_PLAIN_TYPES = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32")

Reading = tuple[Array, str]  # [slot, head, dimension], and the type in which they were kept


def readings(rows: Array, layer: FirstLayer) -> Iterator[Reading]:
    if rows.dtype != np.uint8:
        yield from ((values, rows.dtype.name) for values in _values(rows, layer))
        return
    # Parts of several types are kept as bytes.
    flat = rows.reshape(len(rows), -1)
    if layer.latent:
        yield from _scaled_latents(flat, layer.directions.shape[2])
    for name in _PLAIN_TYPES:
        dtype = named_type(name)
        whole = np.ascontiguousarray(flat[:, : flat.shape[1] - flat.shape[1] % dtype.itemsize])
        yield from ((values, name) for values in _values(whole.view(dtype), layer))


def _values(rows: Array, layer: FirstLayer) -> Iterator[Array]:
    (_, heads, width), shape, flat = layer.directions.shape, rows.shape[1:], rows.reshape(len(rows), -1)
    if layer.latent:
        if (shape[-1] if shape else 0) > width:  # the positional part of the key follows
            yield flat[:, None, :width].astype(np.float32)
        return
    shares = [share for share in range(1, heads + 1) if not heads % share]
    if len(shape) == 4 and shape[1] == 2 and shape[2] in shares and shape[3] == width:
        yield rows[:, 0, 1].astype(np.float32)
    elif len(shape) == 3 and shape[1] in shares and shape[2] == layer.key_width + width:
        yield rows[:, 0, :, -width:].astype(np.float32)
    elif len(shape) == 1:  # laid end to end: keys and then values, of all heads or head by head
        for share in (share for share in shares if share * (layer.key_width + width) <= shape[0]):
            first = flat[:, : share * (layer.key_width + width)]
            yield first[:, -share * width :].reshape(len(rows), share, width).astype(np.float32)
            yield first.reshape(len(rows), share, -1)[:, :, -width:].astype(np.float32)


def _scaled_latents(flat: Array, width: int) -> Iterator[Reading]:
    """Sparse attention's cache: a latent in fp8, then a float32 scale for each block of it."""
    blocks, rest = divmod(width, _FP8_BLOCK)
    if not rest and flat.shape[1] >= width + 4 * blocks:
        values = np.ascontiguousarray(flat[:, :width]).view(named_type("float8_e4m3fn")).astype(np.float32)
        scales = np.ascontiguousarray(flat[:, width : width + 4 * blocks]).view(np.float32)
        yield (values * scales.repeat(_FP8_BLOCK, axis=1))[:, None], "float8_e4m3fn"
