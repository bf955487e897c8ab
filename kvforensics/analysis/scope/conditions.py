"""The conditions that could be a trigger. Each can also be evaluated on a gateway's log."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.events.runs import Array
from kvforensics.text import counted

_PROMPT = "prompt_tokens"
_OUTPUT = "output_tokens"
_TOTAL = "prompt_tokens + output_tokens"
_NOUNS = {_PROMPT: "prompt", _TOTAL: "prompt and output together", _OUTPUT: "output"}
_PAGE = "a page"
_CONTEXT = "the context length"
_MAX_THRESHOLDS = 16
_MAX_TENANTS = 3
# Bonferroni factors. The engine's own limits are few, so they get the smallest and win a tie.
_LIMIT_ALTERNATIVES = 4
_OTHER_ALTERNATIVES = 8

EngineSizes = dict[str, list[int]]  # by name, such as "a page" or "the prefill pool"


class Threshold(NamedTuple):
    measure: str
    values: Array  # the measure, for each request
    sign: int  # 1 for at least, -1 for at most
    limit: int

    def holds(self) -> Array:
        return self.sign * self.values >= self.sign * self.limit

    def where(self) -> str:
        return f"{self.measure} {'>=' if self.sign > 0 else '<='} {self.limit}"

    def widened(self, among: Array) -> str | None:
        """Move the limit out to the nearest excluded request: the true one may lie anywhere in between."""
        excluded = self.sign * self.values[among & ~self.holds()]
        if not len(excluded):
            return None
        limit = self.sign * (int(excluded.max()) + 1)
        if self.sign < 0 and self.measure != _PROMPT:
            limit += 1  # an output's last token has KV in some engines and not in others
        return self._replace(limit=limit).where()


class Condition(NamedTuple):
    words: str
    where: str
    holds: Array  # for each request
    alternatives: float  # how many similar conditions could have been chosen
    threshold: Threshold | None = None
    size: tuple[str, int] | None = None  # the name and value of the engine size that it refers to
    operands: tuple["Condition", ...] = ()  # if it is the "and" of two

    @property
    def is_engine_limit(self) -> bool:
        return self.threshold is not None and self.size is not None

    def where_with(self, sizes: EngineSizes) -> str | None:
        """The same condition for an engine of other sizes, or None if it has no equivalent there."""
        if self.operands:
            wheres = [operand.where_with(sizes) for operand in self.operands]
            return None if None in wheres else " and ".join(map(str, wheres))
        if self.size is None:
            return self.where
        name, size = self.size
        new_sizes = sizes.get(name, [])
        if size in new_sizes:
            return self.where
        if self.threshold is None or len(new_sizes) != 1:
            return None
        return self.threshold._replace(limit=self.threshold.limit + new_sizes[0] - size).where()

    def widest(self) -> str:
        """The loosest condition that the capture supports. Only thresholds count: the others may be coincidence."""
        if self.operands:
            first, second = self.operands
            pairs = [(first.threshold, second.holds), (second.threshold, first.holds)]
        else:
            pairs = [(self.threshold, np.ones(len(self.holds), bool))]
        wheres = [threshold.widened(among) for threshold, among in pairs if threshold]
        return " and ".join(filter(None, wheres)) or "true"


def engine_sizes(analysis: Analysis) -> EngineSizes:
    """The page sizes, context lengths and pool sizes. Of two that are equal, the later names the condition."""
    pools = [
        (stream.pool_names[number], pool.info)
        for stream in analysis.streams
        for number, pool in stream.results.pools.items()
        if not pool.info.get("recurrent") and not pool.info.get("first_token")
    ]
    return {
        _PAGE: sorted({info["page"] for _, info in pools} - {1}),
        _CONTEXT: sorted(filter(None, {info.get("context_length") for _, info in pools})),
        **{f"the {name} pool": [info.get("usable_slots") or info["slots"]] for name, info in reversed(pools)},
    }


def candidate_conditions(requests: pd.DataFrame, affected: Array, sizes: EngineSizes) -> list[Condition]:
    """All conditions to try. Of those that fit equally well, the first is preferred."""
    prompt = requests[_PROMPT].to_numpy(np.int64)
    output = requests[_OUTPUT].to_numpy(np.int64)
    measures = {_PROMPT: prompt, _TOTAL: prompt + output, _OUTPUT: output}
    single = [
        *_engine_limits(measures, affected, sizes),
        *(condition for page in sizes[_PAGE] for condition in _page_remainders(prompt, affected, page)),
        *_length_thresholds(measures, affected),
        *_tenant_sets(requests["tenant"], affected),
    ]
    necessary = [condition for condition in single if condition.holds[affected].all() and not condition.holds.all()]
    return single + [_both(*pair) for pair in combinations(necessary, 2)]


def _condition(words: str, threshold: Threshold, alternatives: float, size: tuple[str, int] | None = None) -> Condition:
    words = f"{_NOUNS[threshold.measure]} {words}"
    return Condition(words, threshold.where(), threshold.holds(), alternatives, threshold, size)


def _engine_limits(measures: dict[str, Array], affected: Array, sizes: EngineSizes) -> Iterator[Condition]:
    names = {size: name for name, values in sizes.items() for size in values}
    pages = sizes[_PAGE]

    def describe(size: int) -> str:
        return f"{names[size]} ({counted(size, 'token' if names[size] == _CONTEXT else 'slot')})"

    for measure in (_PROMPT, _TOTAL):
        values = measures[measure]
        for size in sorted(names, reverse=True):
            # Engines keep a few slots back, so they refuse a little less than would fit.
            reserve = 0 if size in pages else min(max([8, size // 100, *pages]), size // 8)
            limit = int(values[affected & (values > size - reserve)].min(initial=size + 1))
            words = f"as long as {describe(size)}, or longer" if limit == size else f"longer than {describe(size)}"
            if limit < size:
                words += f", or within {counted(size - limit, 'token')} of it"
            yield _condition(words, Threshold(measure, values, 1, limit), _LIMIT_ALTERNATIVES, (names[size], size))
    for page in pages:
        threshold = Threshold(_PROMPT, measures[_PROMPT], -1, page - 1)
        yield _condition(f"shorter than {describe(page)}", threshold, _LIMIT_ALTERNATIVES, (names[page], page))


def _page_remainders(prompt: Array, affected: Array, page: int) -> Iterator[Condition]:
    remainder = prompt % page

    def ending(how: str, test: str, holds: Array, alternatives: int) -> Condition:
        words = f"prompt that ends {how} a page of {counted(page, 'slot')}"
        return Condition(words, f"{_PROMPT} % {page} {test}", holds, alternatives, size=(_PAGE, page))

    yield ending("with", "== 0", remainder == 0, _OTHER_ALTERNATIVES)
    yield ending("inside", "!= 0", remainder != 0, _OTHER_ALTERNATIVES)
    if usual := int(np.bincount(remainder[affected]).argmax()):
        yield ending(f"{counted(usual, 'token')} into", f"== {usual}", remainder == usual, _OTHER_ALTERNATIVES * page)


def _length_thresholds(measures: dict[str, Array], affected: Array) -> Iterator[Condition]:
    alternatives = _OTHER_ALTERNATIVES * min(int(affected.sum()), _MAX_THRESHOLDS)
    for measure, values in measures.items():
        quantiles = np.quantile(values[affected], np.linspace(0, 1, _MAX_THRESHOLDS), method="nearest")
        for limit in np.unique(quantiles).tolist():
            tokens = counted(limit, "token")
            yield _condition(f"of at least {tokens}", Threshold(measure, values, 1, limit), alternatives)
            yield _condition(f"of at most {tokens}", Threshold(measure, values, -1, limit), alternatives)


def _tenant_sets(tenants: pd.Series, affected: Array) -> Iterator[Condition]:
    if tenants[affected].isna().any():
        return
    names = sorted(set(tenants[affected]))
    if len(names) <= _MAX_TENANTS:
        alternatives = _OTHER_ALTERNATIVES * math.comb(tenants.nunique(), len(names))
        where = f"tenant in ({', '.join(map(repr, names))})"
        yield Condition(f"tenant {' or '.join(names)}", where, tenants.isin(names).to_numpy(), alternatives)


def _both(first: Condition, second: Condition) -> Condition:
    return Condition(
        words=f"{first.words}, and {second.words}",
        where=f"{first.where} and {second.where}",
        holds=first.holds & second.holds,
        alternatives=first.alternatives * second.alternatives,
        operands=(first, second),
    )
