"""The simplest condition that separates a capture's affected requests from the rest."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, JsonFields, Party
from kvforensics.analysis.scope.client_requests import AFFECTED, LEFT_OUT, client_requests
from kvforensics.analysis.scope.conditions import Condition, candidate_conditions, engine_sizes
from kvforensics.analysis.scope.fisher import log_p_value
from kvforensics.events.runs import Array

_LOG_SIGNIFICANCE = math.log(0.01)
_MIN_FIRM_REQUESTS = 5  # both affected and unaffected


@dataclass(kw_only=True)
class TriggerResult(JsonFields):
    condition: str | None = None  # in words; None if nothing separates the requests
    where: str | None = None  # the same, as a condition on a gateway's log
    widest: str = "true"  # a condition for all that the capture does not rule out
    evidence: str = "none"
    missed: list[Party] = field(default_factory=list)  # affected without the condition
    spared: list[Party] = field(default_factory=list)  # unaffected despite it
    affected: int
    unaffected: int
    left_out: int


def find_trigger(analysis: Analysis) -> TriggerResult:
    return _search(analysis, analysis.summary.findings)[0]


def trigger_of(analysis: Analysis, findings: list[Finding]) -> Condition | None:
    """The trigger of these findings alone, if it holds for them all."""
    result, condition = _search(analysis, findings)
    return None if result.missed else condition


def _search(analysis: Analysis, findings: list[Finding]) -> tuple[TriggerResult, Condition | None]:
    everything = client_requests(analysis, findings)
    requests = everything[everything["outcome"] != LEFT_OUT]
    affected = (requests["outcome"] == AFFECTED).to_numpy()
    result = TriggerResult(
        affected=int(affected.sum()), unaffected=int((~affected).sum()), left_out=len(everything) - len(requests)
    )
    if not result.affected or not result.unaffected:
        return result, None
    candidates = candidate_conditions(requests, affected, engine_sizes(analysis))
    best = min(candidates, key=lambda condition: _log_chance(condition, affected))
    significant = _log_chance(best, affected) <= _LOG_SIGNIFICANCE
    exact = (best.holds == affected).all()
    # Among a few requests something always fits. Then only one of the engine's own limits is worth naming.
    if not significant and not (best.is_engine_limit and exact):
        return result, None
    result.condition = best.words
    result.where = best.where
    if exact:  # a condition with exceptions rules no request out
        result.widest = best.widest()
    is_firm = significant and min(result.affected, result.unaffected) >= _MIN_FIRM_REQUESTS
    result.evidence = "firm" if is_firm else "thin"
    result.missed = _parties(requests[affected & ~best.holds])
    result.spared = _parties(requests[~affected & best.holds])
    return result, best


def _log_chance(condition: Condition, affected: Array) -> float:
    """The log p-value of so good a fit, with Bonferroni's correction for the similar conditions that were tried."""
    overlap = int(np.count_nonzero(condition.holds & affected))
    log_p = log_p_value(len(affected), int(affected.sum()), int(condition.holds.sum()), overlap)
    return log_p + math.log(condition.alternatives)


def _parties(rows: pd.DataFrame) -> list[Party]:
    return [Party(request, tenant) for request, tenant in zip(rows["request"], rows["tenant"], strict=True)]
