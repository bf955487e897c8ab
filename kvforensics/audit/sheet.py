"""The isolation sheet. Each line rests on what the capture showed, and says so where it showed too little."""

import statistics
from dataclasses import asdict
from typing import NamedTuple

import pandas as pd

from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.audit import traffic
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import AuditReply
from kvforensics.doctor import sglang, vllm
from kvforensics.errors import BadInput
from kvforensics.events.model import Record

YES, NO, PARTLY, UNMEASURED, NOT_OFFERED = "yes", "no", "partly", "not measured", "not offered"
_BY_ABSENCE = {"freed": YES, "shared": NO, "shared-writable": NO, "side-channel": NO, "salts": YES}


class Line(NamedTuple):
    name: str
    question: str
    answer: str
    detail: str
    figures: Record


Answer = tuple[str, str, Record]


def _totals(survey: Observations, *names: str) -> Record:
    return {name: sum(asdict(pool.tally)[name] for pool in survey.pools) for name in names}


def _seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:,.1f} s"


def _scrubbing(survey: Observations) -> Answer:
    figures = _totals(survey, "released", "seen_intact", "seen_zeroed", "scrubbed_free", "scrubbed_on_allocation")
    released, intact, zeroed, when_free, when_allocated = figures.values()
    seen = f"Of {counted(intact + zeroed, 'slot')} fingerprinted after their release, {intact:,} still held KV."
    sentences = [seen if intact + zeroed else "No slot was fingerprinted while it lay free."]
    sentences += [f"The engine cleared {when_free:,} of {counted(released, 'released slot')}."] * bool(when_free)
    sentences += [f"It cleared {counted(when_allocated, 'slot')} as it handed them out."] * bool(when_allocated)
    if not (zeroed or when_free):
        return NO if intact else UNMEASURED, " ".join(sentences), figures
    return PARTLY if intact or (when_free < released and not zeroed) else YES, " ".join(sentences), figures


def _lingering(survey: Observations) -> Answer:
    if _scrubbing(survey)[0] == YES:
        return "not at all", "It is scrubbed.", {}
    health = survey.capture.health
    median, longest = (health[f"{name}_seconds_to_reuse"].max() for name in ("median", "max"))
    left, oldest = int(health["final_unscrubbed"].sum()), max(pool.tally.oldest_intact for pool in survey.pools)
    if pd.isna(median):
        return UNMEASURED, "No released slot was allocated again.", {}
    figures = {"median_seconds": float(median), "max_seconds": float(longest), "oldest_seen": oldest, "at_end": left}
    detail = (
        f"That is the median from release to reuse under this traffic; the longest was {_seconds(longest)}. "
        f"At the end, {counted(left, 'slot')} that no request held had KV in them."
    )
    return _seconds(median), detail, figures


def _freeing(survey: Observations) -> Answer:
    figures = _totals(survey, "released", "claimed_again", "kept_past_end")
    released, again, kept = figures.values()
    if not released + kept:
        return UNMEASURED, "No claim on a slot was recorded.", figures
    past_end = (
        f"Requests that had ended still held {counted(kept, 'slot')}." if kept else "No request kept one past its end."
    )
    if again:
        cache = f"The prefix cache keeps them: of {counted(released, 'release')}, {again:,} were followed by a hit."
    else:
        cache = f"None of {counted(released, 'released slot')} was handed out again with its KV."
    tried = survey.with_purpose(traffic.GUESS, traffic.SALTED_OWN)
    return NO if again or kept else YES if tried else UNMEASURED, f"{cache} {past_end}", figures


def _sharing(survey: Observations) -> Answer:
    figures = _totals(survey, "across_tenants")
    if shared := figures["across_tenants"]:
        return YES, f"A tenant was given a slot with another's KV {counted(shared, 'time')}, as a cache hit.", figures
    if survey.with_purpose(traffic.GUESS, traffic.OVERLAP):
        return NO, "Tenants sent the same prefix, and each got slots of its own.", figures
    return UNMEASURED, "No two tenants sent the same prefix.", figures


def _writing(survey: Observations) -> Answer:
    figures = _totals(survey, "across_tenants", "written_while_shared")
    shared, written = figures.values()
    if written:
        return YES, f"{counted(written, 'write')} went to a slot that another tenant had.", figures
    if shared or survey.with_purpose(traffic.GUESS, traffic.OVERLAP):
        return NO, "No write went to a slot that another tenant had.", figures
    return UNMEASURED, "No two tenants sent the same prefix.", figures


def _hit(survey: Observations, replies: list[AuditReply]) -> int:
    """A few tokens match by chance."""
    return sum(survey.hits[each.ask.id] >= each.ask.length / 4 for each in replies)


def _side_channel(survey: Observations) -> Answer:
    guesses, misses = survey.with_purpose(traffic.GUESS), survey.with_purpose(traffic.MISS)
    if not (guesses and misses):
        return UNMEASURED, "No tenant guessed another's prompt.", {}
    right, wrong = (statistics.median(each.seconds for each in replies) for replies in (guesses, misses))
    hits = _hit(survey, guesses)
    figures = {"guesses": len(guesses), "hits": hits, "right_seconds": right, "wrong_seconds": wrong}
    detail = (
        f"{hits:,} of {len(guesses):,} right guesses at {guesses[0].ask.length:,} tokens hit the cache. "
        f"The median answer took {_seconds(right)} for a right guess, and {_seconds(wrong)} for a wrong one."
    )
    return YES if hits else NO, detail, figures


def _salts(survey: Observations, limits: EngineLimits) -> Answer:
    guesses, own = survey.with_purpose(traffic.SALTED_GUESS), survey.with_purpose(traffic.SALTED_OWN)
    if not limits.salts:
        return NOT_OFFERED, "The engine's API takes no salt.", {}
    hits, own_hits = _hit(survey, guesses), _hit(survey, own)
    figures = {"guesses": len(guesses), "hits": hits, "same_salt": len(own), "same_salt_hits": own_hits}
    detail = f"{hits:,} of {len(guesses):,} hit under another salt, and {own_hits:,} of {len(own):,} under the same."
    # Where nothing hits anyway, a miss says nothing of the salt.
    return NO if hits else YES if guesses and own_hits else UNMEASURED, detail, figures


def _capacity(survey: Observations, limits: EngineLimits) -> Answer:
    sizes = {pool.name: pool.usable for pool in survey.pools if pool.usable in limits.pools}
    figures = {"context": limits.context or None, "pools": sizes}
    smallest = min(sizes, key=sizes.__getitem__)
    held = f"The {'smallest ' * (len(sizes) > 1)}pool, {smallest}, holds {sizes[smallest]:,} tokens"
    if not limits.context:
        return UNMEASURED, f"{held}. The engine states no context length.", figures
    return NO if limits.reachable_pools else YES, f"{held}, and a request may have {limits.context:,}.", figures


def _published(setting: EngineSetup) -> Answer:
    doctors = {"sglang": sglang.diagnose, "vllm": vllm.diagnose}
    try:
        diagnoses = [
            doctors[each["engine"]](each["version"], command, "")
            for each in setting.engines
            if each["engine"] in doctors and each["version"]
            for command in setting.commands or [[]]
        ]
    except BadInput as error:
        return UNMEASURED, f"Doctor could not examine it: {error}.", {}
    if not diagnoses:
        return UNMEASURED, "Doctor lists published leaks of SGLang and vLLM only.", {}
    leaks = list(dict.fromkeys(" ".join(each.split()) for one in diagnoses for each in one.leaks))
    hazards = list(dict.fromkeys(each for one in diagnoses for each in one.hazards))
    # Only the first line of a leak, so that the sheet stays a sheet.
    titles = dict.fromkeys(each.partition("\n")[0] for one in diagnoses for each in one.leaks)
    parts = [f"Leak: {each}" for each in titles] + [f"Hazard: {each}" for each in hazards]
    detail = " ".join(each.rstrip(".") + "." for each in parts) or "None that doctor knows of, with these flags."
    return YES if leaks else NO, detail, {"leaks": leaks, "hazards": hazards}


def _qualified(line: Line, observed: bool) -> Line:
    """That something never happened cannot be told from a capture with gaps."""
    if observed or _BY_ABSENCE.get(line.name) != line.answer:
        return line
    return line._replace(answer=UNMEASURED, detail=f"Not all was observed. In what was: {line.detail}")


def measure(survey: Observations, limits: EngineLimits, setting: EngineSetup) -> list[Line]:
    lines = [
        Line("scrubbed", "Is freed KV scrubbed?", *_scrubbing(survey)),
        Line("lingers", "How long does it linger?", *_lingering(survey)),
        Line("freed", "Are slots freed when their last reference goes?", *_freeing(survey)),
        Line("shared", "Do tenants share slots?", *_sharing(survey)),
        Line("shared-writable", "Do they ever share writable ones?", *_writing(survey)),
        Line("side-channel", "Can a tenant learn by a cache hit what another sent?", *_side_channel(survey)),
        Line("salts", "Do salts stop that?", *_salts(survey, limits)),
        Line("holds-context", "Does every pool hold the context length?", *_capacity(survey, limits)),
        Line("published-leaks", "Does a published leak apply to this release?", *_published(setting)),
    ]
    return [_qualified(each, observed=not wording.why_not_clean(survey.capture._summary)) for each in lines]
