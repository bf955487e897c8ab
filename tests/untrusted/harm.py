"""Seeded ways to harm a capture's file. Accidents break its checksums; forgeries have right ones."""

import contextlib
import copy

import h5py
import numpy as np

from kvforensics.events.model import Kind
from kvforensics.store.layout import DATASETS, ROW, SCALARS
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter

EDGES = [0, 1, 2, 3, 63, 64, 255, 2**16, 2**22, 2**26, 2**28, 2**31 - 1, 2**32 - 1]
ODD_VALUES = [None, True, -1, 0, 0.5, 2**28, 2**70, 1e308, "", "<b>\x1b[2J$^$", "x" * 5000, [], [[]], [1], {}, {"a": 1}]
KEYS = [
    "ring",
    "recurrent",
    "warm",
    "server",
    "rank",
    "ranks",
    "remote",
    "carried",
    "lost",
    "lasting",
    "stored",
    "sliced",
    "vouched",
    "position",
    "kept",
]


def accident(path, chance):
    data = bytearray(path.read_bytes())
    at = chance.randrange(len(data))
    how = chance.choice(["flip", "flip", "flip", "cut", "zeros", "noise", "newline"])
    if how == "flip":
        data[at] ^= 1 << chance.randrange(8)
    elif how == "cut":
        del data[at:]
    elif how == "newline":  # as when it is copied as text
        data[at:] = data[at:].replace(b"\n", b"\r\n")
    else:
        size = len(data[at : at + chance.choice([8, 512, 4096])])
        data[at : at + size] = bytes(size) if how == "zeros" else chance.randbytes(size)
    path.write_bytes(data)
    return f"{how} at {at}"


def _near(value, chance):
    return chance.choice([*EDGES, *[value + 1, max(value - 1, 0), 2 * value, chance.randrange(8)] * 4]) % 2**32


def _forge_array(array, chance):
    if not len(array) or chance.random() < 0.3:
        return chance.choice([array[1:], array[:-1], array[:0], array[::-1], np.concatenate([array, array])])
    array = array.copy()
    flat = array.reshape(-1)
    index = chance.randrange(array.size)
    flat[index] = _near(int(flat[index]), chance) * (-1 if array.dtype.kind == "i" and chance.random() < 0.2 else 1)
    return array


def _forge_field(event, chance):
    field = chance.choice([*SCALARS, "runs", "numbers", "digests", "info", "info"])
    value = getattr(event, field)
    if field == "kind":
        value = chance.choice(list(Kind))
    elif field == "time":
        value = chance.choice([0.0, 1e-300, 1.0, 7e9, value - 1e6, value + 1e6])
    elif field == "info":
        key = chance.choice([*value, *value, *value, chance.choice(KEYS)])
        value = value | {key: copy.deepcopy(chance.choice(ODD_VALUES))}
        if chance.random() < 0.2:
            del value[key]
    else:
        value = _forge_array(value, chance) if isinstance(value, np.ndarray) else _near(value, chance)
    setattr(event, field, value)
    return f"{field} = {str(value)[:200]}"


def forged_events(path, chance):
    events = list(Segment(path).events())
    done = []
    for _ in range(chance.choice([1, 1, 2, 5])):
        # By kind, or the rare ones would never be chosen.
        kind = chance.choice(sorted({each.kind for each in events}))
        index = chance.choice([index for index, each in enumerate(events) if each.kind == kind])
        how = chance.choice(["dropped", "repeated", "moved", *["edited"] * 7])
        if how == "edited":
            how = _forge_field(events[index], chance)
        else:
            event = copy.copy(events[index]) if how == "repeated" else events.pop(index)
            if how != "dropped":
                events.insert(chance.randrange(len(events)), event)
        done.append(f"{Kind(kind).name} {index + 1}: {how}")
    path.unlink()
    writer = SegmentWriter(path)
    for event in events:
        # Our own writer cannot store all that a forger can.
        with contextlib.suppress(ValueError, IndexError, MemoryError):
            writer.append(event)
    writer.close()
    return "; ".join(done)


def forged_data(path, chance):
    with h5py.File(path, "r+") as file:
        name = chance.choice([name for name in [*DATASETS, "events", "events", "committed"] if len(file[name])])
        values = file[name][:]
        field = chance.choice(ROW.names) if name == "events" else None
        column = values[field] if field else values
        index = chance.randrange(len(values))
        value = chance.choice([_near(int(column[index]), chance), chance.getrandbits(63), -1])
        column[index] = np.array(value).astype(column.dtype)
        file[name][:] = values
    return f"{name}[{index}] {field or ''} = {value}"


HARMS = {"accident": accident, "events": forged_events, "data": forged_data}
