"""Stored KV, in its own dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.errors import BadInput
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, expand


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slow to import, and seldom needed

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


def tensor_events(stream: CheckedStream) -> Iterator[Event]:
    """The events that store KV, without their bytes."""
    for event in stream.stored.skim([Kind.TENSOR], 1, stream.stored.length, ["runs"]):
        if event.kind == Kind.TENSOR:
            yield event


def tensor_table(analysis: Analysis) -> pd.DataFrame:
    rows = (
        {
            "pool": stream.pool_names[event.pool],
            "slots": event.runs.tolist(),
            "step": event.step,
            "time": event.time,
            "event": event.seq,
            "dtype": stream.results.pools[event.pool].info["dtype"],
            "shape": tuple(stream.results.pools[event.pool].info["shape"]),
        }
        for stream in analysis.streams
        for event in tensor_events(stream)
    )
    return frame(rows, "pool slots step time event dtype shape")


def kv(stream: CheckedStream, pool: int, slots: Array, step: int | None) -> Array:
    info = stream.results.pools[pool].info
    stored_at = np.zeros(len(slots), np.int64)  # for each slot, the last event that has its KV
    for event in tensor_events(stream):
        if event.pool == pool and (step is None or event.step <= step):
            stored_at[np.isin(slots, expand(event.runs))] = event.seq
    if not stored_at.all() or "dtype" not in info:
        missing = f"slot {slots[stored_at == 0][0]}" if len(slots) else "this pool"
        raise BadInput(
            f"no KV is stored for {missing}{'' if step is None else f' by step {step}'}; `.tensors` lists what is, "
            "and `capture --tensors findings` or `--tensors all` stores it"
        )
    dtype = numpy_dtype(info["dtype"])
    values = np.empty((len(slots), *info["shape"]), dtype)
    for seq in np.unique(stored_at).tolist():
        event = stream.stored.event(seq)
        row_of = {slot: row for row, slot in enumerate(expand(event.runs).tolist())}
        rows = np.frombuffer(event.blob, dtype).reshape(-1, *info["shape"])
        values[stored_at == seq] = rows[[row_of[slot] for slot in slots[stored_at == seq].tolist()]]
    return values
