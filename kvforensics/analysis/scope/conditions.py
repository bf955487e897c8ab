"""The conditions that could be a trigger. Each can be put to a gateway's log."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from kvforensics.analysis.views.wording import counted
from kvforensics.events.model import Record
from kvforensics.events.runs import Array

_PROMPT, _TOTAL, _OUTPUT = "prompt_tokens", "prompt_tokens + output_tokens", "output_tokens"
_NOUNS = {_PROMPT: "prompt", _TOTAL: "prompt and output together", _OUTPUT: "output"}
_MAX_CUTS, _MAX_TENANTS = 16, 3
# How many rivals of its kind a condition is charged for. Sizes of the engine's are few, and so cheapest.
_SIZES, _FAMILIES = 4, 8
_PAGE, _CONTEXT = "a page", "the context length"

Sizes = dict[str, list[int]]  # an engine's, by what a condition calls them


class Bound(NamedTuple):
    measure: str
    values: Array
    sign: int  # 1 for at least, -1 for at most
    cut: int

    def holds(self) -> Array:
        return self.sign * self.values >= self.sign * self.cut

    def where(self) -> str:
        return f"{self.measure} {'>=' if self.sign > 0 else '<='} {self.cut}"

    def widened(self, among: Array) -> str | None:
        """Out to the nearest request that it rightly leaves out: the true threshold may lie anywhere between."""
        outside = self.sign * self.values[among & ~self.holds()]
        if not len(outside):
            return None
        # An output's last token has KV in some engines and not in others.
        spare = self.sign < 0 and self.measure != _PROMPT
        return self._replace(cut=self.sign * (int(outside.max()) + 1) + spare).where()


class Condition(NamedTuple):
    words: str
    where: str
    holds: Array
    rivals: float
    explained: bool = False
    bound: Bound | None = None
    parts: tuple["Condition", ...] = ()
    size: tuple[str, int] | None = None  # the one of the engine's by which it is told

    def where_with(self, sizes: Sizes) -> str | None:
        """For an engine of other sizes. None if it cannot be told there."""
        if self.parts:
            parts = [part.where_with(sizes) for part in self.parts]
            return None if None in parts else " and ".join(map(str, parts))
        if self.size is None or self.size[1] in (others := sizes.get(self.size[0], [])):
            return self.where
        if self.bound is None or len(others) != 1:
            return None
        return self.bound._replace(cut=self.bound.cut + others[0] - self.size[1]).where()

    def widest(self) -> str:
        """Only thresholds narrow it. A tenant or a remainder may stand for something that others do too."""
        parts, everywhere = self.parts or (self,), np.ones(len(self.holds), bool)
        others = [part.holds for part in reversed(self.parts)] or [everywhere]
        bounds = [part.bound.widened(among) for part, among in zip(parts, others, strict=True) if part.bound]
        return " and ".join(filter(None, bounds)) or "true"


def named_sizes(pools: list[Record]) -> Sizes:
    """Where two are equal, the later gives the name."""
    pools = [pool for pool in pools if not pool.get("recurrent")]
    return {
        _PAGE: sorted({pool["page"] for pool in pools} - {1}),
        _CONTEXT: sorted(filter(None, {pool.get("context_length") for pool in pools})),
        **{f"the {pool['name']} pool": [pool.get("usable_slots") or pool["slots"]] for pool in reversed(pools)},
    }


def conditions(cases: pd.DataFrame, affected: Array, pools: list[Record]) -> list[Condition]:
    """Of two that fit equally well, the earlier is the better."""
    prompt, output = (cases[name].to_numpy(np.int64) for name in (_PROMPT, _OUTPUT))
    measures = {_PROMPT: prompt, _TOTAL: prompt + output, _OUTPUT: output}
    sizes = named_sizes(pools)
    single = [
        *_sizes(measures, affected, sizes),
        *(each._replace(size=(_PAGE, page)) for page in sizes[_PAGE] for each in _remainders(prompt, affected, page)),
        *_thresholds(measures, affected),
        *_tenants(cases["tenant"], affected),
    ]
    covering = [each for each in single if each.holds[affected].all() and not each.holds.all()]
    return single + [_both(*pair) for pair in combinations(covering, 2)]


def _bounded(words: str, bound: Bound, rivals: float, size: tuple[str, int] | None = None) -> Condition:
    words = f"{_NOUNS[bound.measure]} {words}"
    return Condition(words, bound.where(), bound.holds(), rivals, size is not None, bound, size=size)


def _sizes(measures: dict[str, Array], affected: Array, sizes: Sizes) -> Iterator[Condition]:
    limits, pages = {size: name for name, values in sizes.items() for size in values}, sizes[_PAGE]

    def worded(size: int) -> str:
        return f"{limits[size]} ({counted(size, 'token' if limits[size] == _CONTEXT else 'slot')})"

    for measure in (_PROMPT, _TOTAL):
        values = measures[measure]
        for size in sorted(limits, reverse=True):
            # Engines keep a few slots back, so they refuse a little less than would fit.
            reserve = 0 if size in pages else min(max([8, size // 100, *pages]), size // 8)
            near = values[affected & (values > size - reserve)]
            cut = int(near.min(initial=size + 1))
            short = f", or within {counted(size - cut, 'token')} of it" if cut < size else ""
            words = f"as long as {worded(size)}, or longer" if cut == size else f"longer than {worded(size)}{short}"
            yield _bounded(words, Bound(measure, values, 1, cut), _SIZES, (limits[size], size))
    for page in pages:
        bound = Bound(_PROMPT, measures[_PROMPT], -1, page - 1)
        yield _bounded(f"shorter than {worded(page)}", bound, _SIZES, (limits[page], page))


def _remainders(prompt: Array, affected: Array, page: int) -> Iterator[Condition]:
    rest, of_page = prompt % page, f"a page of {counted(page, 'slot')}"
    yield Condition(f"prompt that ends with {of_page}", f"{_PROMPT} % {page} == 0", rest == 0, _FAMILIES)
    yield Condition(f"prompt that ends inside {of_page}", f"{_PROMPT} % {page} != 0", rest != 0, _FAMILIES)
    if usual := int(np.bincount(rest[affected]).argmax()):
        words = f"prompt that ends {counted(usual, 'token')} into {of_page}"
        yield Condition(words, f"{_PROMPT} % {page} == {usual}", rest == usual, _FAMILIES * page)


def _thresholds(measures: dict[str, Array], affected: Array) -> Iterator[Condition]:
    for measure, values in measures.items():
        cuts = np.unique(np.quantile(values[affected], np.linspace(0, 1, _MAX_CUTS), method="nearest")).tolist()
        rivals = _FAMILIES * min(int(affected.sum()), _MAX_CUTS)
        for cut in cuts:
            yield _bounded(f"of at least {counted(cut, 'token')}", Bound(measure, values, 1, cut), rivals)
            yield _bounded(f"of at most {counted(cut, 'token')}", Bound(measure, values, -1, cut), rivals)


def _tenants(tenants: pd.Series, affected: Array) -> Iterator[Condition]:
    if tenants[affected].notna().all() and len(names := sorted(set(tenants[affected]))) <= _MAX_TENANTS:
        rivals = _FAMILIES * math.comb(tenants.nunique(), len(names))
        where = f"tenant in ({', '.join(map(repr, names))})"
        yield Condition(f"tenant {' or '.join(names)}", where, tenants.isin(names).to_numpy(), rivals)


def _both(first: Condition, second: Condition) -> Condition:
    words, where = f"{first.words}, and {second.words}", f"{first.where} and {second.where}"
    return Condition(words, where, first.holds & second.holds, first.rivals * second.rivals, parts=(first, second))
