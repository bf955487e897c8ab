"""A batch output has one row for each request, spread over fields that differ from release to release."""

import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from sglang.srt.managers.io_struct import PickleWrapper, unwrap_from_pickle, wrap_as_pickle

_FLAT_TOKENS = ("output_ids_flat", "output_ids_offsets")  # since 1.0


def token_counts(output: Any) -> list[int]:
    """An embedding or a score counts as one token."""
    if hasattr(output, "embeddings"):
        return [1] * len(output.rids)
    if hasattr(output, "output_ids_offsets"):
        counts = [stop - start for start, stop in itertools.pairwise(output.output_ids_offsets)]
    else:
        counts = list(map(len, output.output_ids))
    for row, reason in enumerate(output.finished_reasons if 0 in counts else ()):
        if reason and reason["type"] != "abort" and not output.completion_tokens[row]:
            counts[row] = 1
    return counts


def select_rows(output: Any, rows: Sequence[int]) -> Any:
    """A shallow copy that has nothing of the other rows. `rows` must be in order."""
    selected = copy.copy(output)
    for name in output.__struct_fields__:
        value = getattr(output, name)
        if name == "pooled_hidden_states" and value and len(value) < len(output.rids):
            value = [state.clone() for state in value[0]]  # they are stacked, and a view is pickled with all its base
        if name not in _FLAT_TOKENS:
            setattr(selected, name, _select(value, rows))
    if hasattr(output, "output_ids_offsets"):
        offsets = output.output_ids_offsets
        selected.output_ids_flat = output.output_ids_flat[:0]
        selected.output_ids_offsets = [0]
        for row in rows:
            selected.output_ids_flat += output.output_ids_flat[offsets[row] : offsets[row + 1]]
            selected.output_ids_offsets.append(len(selected.output_ids_flat))
    return selected


def _select(value: Any, rows: Sequence[int]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PickleWrapper):
        return wrap_as_pickle(_select(unwrap_from_pickle(value), rows))
    if isinstance(value, dict):
        return {key: _select(each, rows) for key, each in value.items()}
    if len(rows) > 1 and len(value) > rows[-1]:
        return list(operator.itemgetter(*rows)(value))
    return [value[row] for row in rows if row < len(value)]  # a field that is not in use may be empty
