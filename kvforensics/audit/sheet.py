"""The isolation sheet: questions on how an engine keeps tenants apart, each answered from the capture or left open."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kvforensics.analysis.results import JsonFields
from kvforensics.analysis.slots.health import health_table
from kvforensics.audit import traffic
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import AuditReply
from kvforensics.doctor import sglang, vllm
from kvforensics.errors import BadInput
from kvforensics.text import counted

YES = "yes"
NO = "no"
PARTLY = "partly"
UNMEASURED = "not measured"
NOT_OFFERED = "not offered"
# These answers say that something never happened, which a capture with gaps cannot show.
_NEED_FULL_COVERAGE = {"freed": YES, "shared": NO, "shared-writable": NO, "side-channel": NO, "salts": YES}


@dataclass(frozen=True)
class SheetLine(JsonFields):
    name: str
    question: str
    answer: str
    detail: str
    figures: dict[str, Any]


_Measured = tuple[str, str, dict[str, Any]]  # a line's answer, detail and figures


def _totals(observed: Observations, *names: str) -> dict[str, int]:
    return {name: sum(getattr(pool.counts, name) for pool in observed.pools) for name in names}


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def _scrubbing(observed: Observations) -> _Measured:
    figures = _totals(observed, "released", "seen_intact", "seen_zeroed", "scrubbed_free", "scrubbed_on_allocation")
    released, intact, zeroed, when_free, when_allocated = figures.values()
    detail = "No slot was fingerprinted while it lay free."
    if intact or zeroed:
        detail = f"Of {counted(intact + zeroed, 'slot')} fingerprinted after their release, {intact:,} still held KV."
    if when_free:
        detail += f" The engine cleared {when_free:,} of {counted(released, 'released slot')}."
    if when_allocated:
        detail += f" It cleared {counted(when_allocated, 'slot')} as it handed them out."
    if not (zeroed or when_free):
        return NO if intact else UNMEASURED, detail, figures
    return PARTLY if intact or (when_free < released and not zeroed) else YES, detail, figures


def _lingering(observed: Observations) -> _Measured:
    if _scrubbing(observed)[0] == YES:
        return "not at all", "It is scrubbed.", {}
    health = health_table(observed.analysis)
    median = health["median_seconds_to_reuse"].max()
    if pd.isna(median):
        return UNMEASURED, "No released slot was allocated again.", {}
    longest = health["max_seconds_to_reuse"].max()
    at_end = int(health["final_unscrubbed"].sum())
    oldest = max(pool.counts.oldest_intact for pool in observed.pools)
    figures = {"median_seconds": float(median), "max_seconds": float(longest), "oldest_seen": oldest, "at_end": at_end}
    detail = (
        f"That is the median from release to reuse in this capture; the longest was {_duration(longest)}. "
        f"At the end, {counted(at_end, 'slot')} that no request held had KV in them"
        + (f", in {len(health)} pools." if len(health) > 1 else ".")
    )
    return _duration(median), detail, figures


def _freeing(observed: Observations) -> _Measured:
    figures = _totals(observed, "released", "claimed_again", "kept_past_end")
    released, hit, kept = figures.values()
    if not released and not kept:
        return UNMEASURED, "No claim on a slot was recorded.", figures
    if hit:
        detail = f"The prefix cache keeps them: of {counted(released, 'release')}, {hit:,} were followed by a hit."
    else:
        detail = f"None of {counted(released, 'released slot')} was handed out again with its KV."
    if kept:
        detail += f" Requests that had ended still held {counted(kept, 'slot')}."
    else:
        detail += " No request kept one past its end."
    if hit or kept:
        return NO, detail, figures
    return YES if observed.with_purpose(traffic.GUESS, traffic.SALTED_OWN) else UNMEASURED, detail, figures


def _sharing(observed: Observations) -> _Measured:
    figures = _totals(observed, "across_tenants")
    if shared := figures["across_tenants"]:
        return YES, f"A tenant was given a slot with another's KV {counted(shared, 'time')}, as a cache hit.", figures
    if observed.with_purpose(traffic.GUESS, traffic.OVERLAP):
        return NO, "Tenants sent the same prefix, and each got slots of its own.", figures
    return UNMEASURED, "No two tenants sent the same prefix.", figures


def _shared_writes(observed: Observations) -> _Measured:
    figures = _totals(observed, "across_tenants", "written_while_shared")
    shared, written = figures.values()
    if written:
        return YES, f"{counted(written, 'write')} went to a slot that another tenant had.", figures
    if shared or observed.with_purpose(traffic.GUESS, traffic.OVERLAP):
        return NO, "No write went to a slot that another tenant had.", figures
    return UNMEASURED, "No two tenants sent the same prefix.", figures


def _recorded_length(observed: Observations, reply: AuditReply) -> int:
    return max(request.prompt_length for request in observed.recorded(reply))


def _count_hits(observed: Observations, replies: list[AuditReply]) -> int:
    return sum(
        reply.hit_own_text(observed.hits[reply.request.id], _recorded_length(observed, reply)) for reply in replies
    )


def _side_channel(observed: Observations) -> _Measured:
    guesses = observed.with_purpose(traffic.GUESS)
    misses = observed.with_purpose(traffic.MISS)
    if not (guesses and misses):
        return UNMEASURED, "No tenant guessed another's prompt.", {}
    right = statistics.median(reply.seconds for reply in guesses)
    wrong = statistics.median(reply.seconds for reply in misses)
    hits = _count_hits(observed, guesses)
    length = _recorded_length(observed, guesses[0])
    figures = {"guesses": len(guesses), "hits": hits, "right_seconds": right, "wrong_seconds": wrong}
    detail = (
        f"{hits:,} of {len(guesses):,} right guesses at {length:,} tokens hit the cache. "
        f"The median answer took {_duration(right)} for a right guess, and {_duration(wrong)} for a wrong one."
    )
    return YES if hits else NO, detail, figures


def _salts(observed: Observations, limits: EngineLimits) -> _Measured:
    if not limits.dialect.takes_salt:
        return NOT_OFFERED, "The engine's API takes no salt.", {}
    guesses = observed.with_purpose(traffic.SALTED_GUESS)
    own = observed.with_purpose(traffic.SALTED_OWN)
    hits = _count_hits(observed, guesses)
    own_hits = _count_hits(observed, own)
    figures = {"guesses": len(guesses), "hits": hits, "same_salt": len(own), "same_salt_hits": own_hits}
    detail = f"{hits:,} of {len(guesses):,} hit under another salt, and {own_hits:,} of {len(own):,} under the same."
    if hits:
        return NO, detail, figures
    # If nothing hits anyway, a miss says nothing about the salt.
    return YES if guesses and own_hits else UNMEASURED, detail, figures


def _capacity(observed: Observations, limits: EngineLimits) -> _Measured:
    sizes = {pool.name: pool.usable_slots for pool in observed.pools if pool.usable_slots in limits.pool_sizes}
    figures = {"context": limits.context_length or None, "pools": sizes}
    smallest = min(sizes, key=sizes.__getitem__)
    subject = "The smallest pool" if len(sizes) > 1 else "The pool"
    holds = f"{subject}, {smallest}, holds {sizes[smallest]:,} tokens"
    if not limits.context_length:
        return UNMEASURED, f"{holds}. The engine states no context length.", figures
    return (
        NO if limits.pools_below_context else YES,
        f"{holds}, and a request may have {limits.context_length:,}.",
        figures,
    )


def _published_leaks(setup: EngineSetup) -> _Measured:
    doctors = {"sglang": sglang.diagnose, "vllm": vllm.diagnose}
    try:
        diagnoses = [
            doctors[release.engine](release.version, command, "")
            for release in setup.engines
            if release.engine in doctors and release.version
            for command in setup.commands or [[]]
        ]
    except BadInput as error:
        return UNMEASURED, f"Doctor could not examine it: {error}.", {}
    if not diagnoses:
        return UNMEASURED, "Doctor lists published leaks of SGLang and vLLM only.", {}
    descriptions = [leak.describe() for diagnosis in diagnoses for leak in diagnosis.leaks]
    leaks = list(dict.fromkeys(" ".join(description.split()) for description in descriptions))
    titles = dict.fromkeys(description.partition("\n")[0] for description in descriptions)
    hazards = list(dict.fromkeys(" ".join(hazard.split()) for diagnosis in diagnoses for hazard in diagnosis.hazards))
    sentences = [f"Leak: {title}" for title in titles] + [f"Hazard: {hazard}" for hazard in hazards]
    detail = " ".join(sentence.rstrip(".") + "." for sentence in sentences)
    figures = {"leaks": leaks, "hazards": hazards}
    if not setup.commands:
        detail = f"{detail} The server's flags are not known; give --flags.".lstrip()
    return YES if leaks else NO, detail or "None that doctor knows of, with these flags.", figures


def _allowing_for_gaps(line: SheetLine) -> SheetLine:
    if _NEED_FULL_COVERAGE.get(line.name) != line.answer:
        return line
    return replace(line, answer=UNMEASURED, detail=f"Not all was observed. In what was: {line.detail}")


def measure(observed: Observations, limits: EngineLimits, setup: EngineSetup) -> list[SheetLine]:
    lines = [
        SheetLine("scrubbed", "Is freed KV scrubbed?", *_scrubbing(observed)),
        SheetLine("lingers", "How long does it linger?", *_lingering(observed)),
        SheetLine("freed", "Are slots freed when their last reference goes?", *_freeing(observed)),
        SheetLine("shared", "Do tenants share slots?", *_sharing(observed)),
        SheetLine("shared-writable", "Do they ever share writable ones?", *_shared_writes(observed)),
        SheetLine("side-channel", "Can a tenant learn by a cache hit what another sent?", *_side_channel(observed)),
        SheetLine("salts", "Do salts stop that?", *_salts(observed, limits)),
        SheetLine("holds-context", "Does every pool hold the context length?", *_capacity(observed, limits)),
        SheetLine("published-leaks", "Does a published leak apply to this release?", *_published_leaks(setup)),
    ]
    return lines if observed.analysis.summary.coverage.is_complete else list(map(_allowing_for_gaps, lines))
