"""What each trial showed, as a table of fields against tiers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, JsonFields, Moment, Party, Request
from kvforensics.audit.api import endpoints
from kvforensics.audit.cache_keys import trials
from kvforensics.audit.observations import Observations
from kvforensics.audit.prompt_kv import TRANSFER, PromptKV
from kvforensics.audit.requests import DONE, SERVED, AuditReply, AuditRequest, tenant_of
from kvforensics.check.results import FOREIGN
from kvforensics.events.runs import to_runs

CAUSE = "cache-key"
# A cell of the table, from the worst.
LEAK = "leak"
IGNORED = "ignored"  # a salt that did not keep two requests apart
OK = "ok"
_RANKS = LEAK, IGNORED, OK
_NOISE_FACTOR = 4
_LEAST_DIFFERENCE = 1e-4


@dataclass(frozen=True)
class CacheKeyRow(JsonFields):
    endpoint: str
    field: str
    tiers: dict[str, str]  # only those that were measured


class _Sent(NamedTuple):
    reply: AuditReply
    kv: PromptKV
    records: list[Request]

    @property
    def was_hit(self) -> bool:
        return self.reply.hit_own_text(self.kv.cached_tokens, self.kv.length)


class _TrialReplies(NamedTuple):
    """Only requests that were served and recorded."""

    variants: list[_Sent]
    repeats: list[_Sent]
    cold: dict[int, _Sent]  # by variant
    is_complete: bool
    compares_bytes: bool

    @property
    def tests_a_salt(self) -> bool:
        return self.variants[0].reply.request.tested_field in trials.SALT_FIELDS

    @property
    def field_arrived(self) -> bool:
        """A gateway may drop or rewrite the field. Only for a known input does the capture show that."""
        first, *later = self.variants
        return self.tests_a_salt or self.compares_bytes or any(each.kv.contexts != first.kv.contexts for each in later)


def _trials(observed: Observations) -> Iterator[_TrialReplies]:
    by_trial = defaultdict(list)
    for reply in observed.replies:
        if reply.request.trial:
            by_trial[reply.request.trial].append(reply)
    for replies in by_trial.values():
        by_purpose = defaultdict(list)
        for reply in replies:
            if reply.outcome == SERVED and (kv := observed.prompt_kv.get(reply.request.id)):
                by_purpose[reply.request.purpose].append(_Sent(reply, kv, observed.recorded(reply)))
        variants = by_purpose[trials.VARIANT]
        needed = [reply for reply in replies if reply.request.action or reply.request.purpose == trials.VARIANT]
        is_complete = len(variants) + sum(reply.outcome == DONE for reply in needed) == len(needed)
        cold = {each.reply.request.variant: each for each in by_purpose[trials.COLD] if not each.kv.cached_tokens}
        if variants:
            repeats = by_purpose[trials.REPEAT]
            yield _TrialReplies(variants, repeats, cold, is_complete, variants[0].reply.request.logprobs)


def _distance(one: _Sent, other: _Sent) -> float | None:
    numbers = one.reply.numbers, other.reply.numbers
    return float(np.abs(np.subtract(*numbers)).max()) if len(numbers[0]) == len(numbers[1]) > 0 else None


def _is_only_rounding(trial: _TrialReplies, reader: _Sent, cold: _Sent) -> bool:
    """A field may just select another kernel. Then the hit moves the answer's numbers no more than a right hit does."""
    difference = _distance(reader, cold)
    noise = _distance(trial.repeats[0], trial.variants[0]) if trial.repeats else None
    return difference is not None and difference <= _NOISE_FACTOR * (noise or 0) + _LEAST_DIFFERENCE


def _wrong_positions(trial: _TrialReplies, reader: _Sent, writer: _Sent) -> list[int] | None:
    """Those that the reader took from a cache, and would have computed otherwise. None if that cannot be told."""
    if not reader.kv.cached_tokens:
        return []
    own = trial.cold.get(reader.reply.request.variant)
    again = trial.cold.get(writer.reply.request.variant)
    if not (own and again and own.kv.is_comparable(again.kv)):
        return None
    # Two equal requests must give equal bytes, or a difference says nothing.
    if again.kv.is_comparable(writer.kv) and again.kv.differing_positions(writer.kv):
        return None
    taken = range(writer.kv.cached_tokens, reader.kv.cached_tokens)
    wrong = [position for position in own.kv.differing_positions(again.kv) if position in taken]
    return None if wrong and _is_only_rounding(trial, reader, own) else wrong


def _pairs(trial: _TrialReplies) -> Iterator[tuple[_Sent, _Sent]]:
    """Each later variant as a reader, with the first as the writer."""
    return ((reader, trial.variants[0]) for reader in trial.variants[1:])


def _finding(reader: _Sent, writer: _Sent, positions: list[int]) -> Finding:
    def party(sent: _Sent) -> Party:
        return Party(sent.records[0].request, tenant_of(sent.reply.request.id))

    record = reader.records[0]
    runs = to_runs(np.array(positions)).tolist()
    when = Moment(0, record.arrived)
    return Finding(
        kind=FOREIGN,
        cause=CAUSE,
        pool=record.pools[0],
        pools=record.pools,
        reader=party(reader),
        writer=party(writer),
        reader_number=record.number,
        writer_number=writer.records[0].number,
        response=record.response,
        positions=runs,
        writer_positions=runs,
        token_count=len(positions),
        recurrent=False,
        slots=[],
        steps=1,
        first_read=when,
        last_read=when,
        left_by=None,
        row=None,
        origin=None,
    )


def with_findings_by_bytes(observed: Observations) -> Analysis:
    """The analysis, with the leaks through fields that the recorder does not know. Their ids start with K."""
    analysis = observed.analysis
    findings = [
        _finding(reader, writer, positions)
        for trial in _trials(observed)
        if trial.compares_bytes
        for reader, writer in _pairs(trial)
        if (positions := _wrong_positions(trial, reader, writer))
    ]
    if not findings:
        return analysis
    numbered = [replace(finding, id=f"K{number}") for number, finding in enumerate(findings, 1)]
    summary = replace(analysis.summary, verdict="leak", findings=[*analysis.summary.findings, *numbered])
    return replace(analysis, summary=summary)


def _cells(trial: _TrialReplies, leaked_to: set[int]) -> Iterator[tuple[str, str]]:
    readers = [each for each in trial.variants if any(record.number in leaked_to for record in each.records)]
    for reader in readers:
        yield reader.kv.cache_tier, LEAK
        if reader.kv.used(TRANSFER):
            yield TRANSFER, LEAK
    later = trial.variants[1:]
    if trial.tests_a_salt:
        yield from ((reader.kv.cache_tier, IGNORED) for reader in later if reader.was_hit)
    is_verified = all(record.verdict == "clean" for each in trial.variants for record in each.records)
    if trial.compares_bytes:
        is_verified &= all(_wrong_positions(trial, *pair) == [] for pair in _pairs(trial))
        # A hit on the second variant's KV is not compared, so it must not have been possible.
        is_verified &= all(reader.kv.cached_tokens <= later[0].kv.cached_tokens for reader in later[1:])
    if readers or not (later and is_verified and trial.is_complete and trial.field_arrived):
        return
    yield from ((repeat.kv.cache_tier, OK) for repeat in trial.repeats if repeat.was_hit)
    if all(reader.kv.used(TRANSFER) for reader in later):
        yield TRANSFER, OK


def fields_that_arrived(observed: Observations) -> set[str]:
    return {trial.variants[0].reply.request.tested_field for trial in _trials(observed) if trial.field_arrived}


def is_by_cache_key(finding: Finding, sent: Mapping[int, AuditRequest]) -> bool:
    """`sent` is by the capture's numbers. By its events alone, a wrong hit in a lower tier looks like a wrong copy."""
    reader, writer = sent.get(finding.reader_number), sent.get(finding.writer_number or 0)
    is_within_trial = reader and writer and reader.trial and reader.trial == writer.trial
    return finding.cause == CAUSE or bool(is_within_trial and finding.positions == finding.writer_positions)


def table(observed: Observations, analysis: Analysis) -> list[CacheKeyRow]:
    findings = analysis.summary.findings
    leaked_to = {finding.reader_number for finding in findings if is_by_cache_key(finding, observed.sent)}
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for trial in _trials(observed):
        request = trial.variants[0].reply.request
        tiers = rows.setdefault((request.endpoint or endpoints.COMPLETIONS.name, request.tested_field), {})
        for tier, result in _cells(trial, leaked_to):
            tiers[tier] = min(tiers.get(tier, OK), result, key=_RANKS.index)
    return [CacheKeyRow(endpoint, field, tiers) for (endpoint, field), tiers in rows.items()]
