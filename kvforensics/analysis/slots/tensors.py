"""Stored KV, in its own dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.errors import BadInput
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array, expand


def stored(part: CheckedStream) -> Iterator[dict[str, Any]]:
    for event in part.stored.skim([Kind.TENSOR], 1, part.stored.length, ["runs"]):
        if event.kind == Kind.TENSOR:
            info = part.results.pools[event.pool].info
            when = {"event": event.seq, "time": event.time, "step": event.step}
            layout = {"dtype": info["dtype"], "shape": tuple(info["shape"])}
            yield {"pool": part.pool_names[event.pool], "slots": event.runs.tolist(), **when, **layout}


def kv(part: CheckedStream, pool: int, slots: Array, step: int | None) -> Array:
    info = part.results.pools[pool].info
    holders = np.zeros(len(slots), np.int64)
    for event in part.stored.skim([Kind.TENSOR], 1, part.stored.length, ["runs"]):
        if event.kind == Kind.TENSOR and event.pool == pool and (step is None or event.step <= step):
            holders[np.isin(slots, expand(event.runs))] = event.seq
    if not holders.all() or "dtype" not in info:
        missing = f"slot {slots[holders == 0][0]}" if len(slots) else "this pool"
        raise BadInput(
            f"no KV is stored for {missing}{'' if step is None else f' by step {step}'}; `.tensors` lists what is, "
            "and `capture --tensors findings` or `--tensors all` stores it"
        )
    import ml_dtypes  # slow to import, and seldom needed

    dtype = np.dtype(getattr(ml_dtypes, info["dtype"], info["dtype"]))
    values = np.empty((len(slots), *info["shape"]), dtype)
    for seq in np.unique(holders).tolist():
        event = part.stored.event(seq)
        places = {slot: place for place, slot in enumerate(expand(event.runs).tolist())}
        rows = np.frombuffer(event.blob, dtype).reshape(-1, *info["shape"])
        values[holders == seq] = rows[[places[slot] for slot in slots[holders == seq].tolist()]]
    return values
