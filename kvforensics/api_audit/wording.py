"""The plan and the results in sentences, for every format."""

import math
from typing import NamedTuple

from kvforensics.api_audit import results, rounds
from kvforensics.api_audit.markers import MARKER_WORDS
from kvforensics.api_audit.options import SECOND_KEY_VARIABLE, ApiAuditOptions
from kvforensics.api_audit.results import Answer, AnswerTest, ApiAuditResult, CacheTest, SentPrompt, Sighting
from kvforensics.api_audit.significance import MIN_PAIRS
from kvforensics.text import counted, first_few, format_time

NEVER_CLEAN = "An API shows too little to rule a leak out."
_SETUP_REQUESTS = 4
_ONE_KEY = (
    "Both tenants use one key, so a shared cache is no evidence about other customers. "
    f"Put another account's key in {SECOND_KEY_VARIABLE}."
)
_HAZARDS = {
    results.CROSS_TENANT_HIT: "One key's prompt was cached for the other, so a customer can test guesses at what "
    "another sent. If both keys are one organisation's, that may be intended.",
    results.CROSS_SALT_HIT: "A prompt was cached across values of cache_salt, which the server did not refuse. It may "
    "just ignore the field. Do not rely on salts.",
    results.UNEXPLAINED_HIT: "Text that nobody had sent after that prefix was counted as cached. The cache gave wrong "
    "hits, or reuses chunks out of place, or the counts are wrong.",
    results.WARM_ANSWER_DIFFERS: "A cached prompt gets another answer than a cold one, more often than repeats differ. "
    "Wrong KV does that, but so does rounding: it is no proof of a leak.",
    results.CROSS_REQUEST_TEXT: "A response had the marker of another request of the same tenant. That is a fault, "
    "unless the service keeps a memory or caches answers to similar prompts.",
}


class SheetLine(NamedTuple):
    question: str
    answer: str
    detail: str


def plan(options: ApiAuditOptions) -> list[str]:
    limits = options.limits
    wanted = _SETUP_REQUESTS + options.rounds * rounds.MAX_REQUESTS
    minutes = math.ceil(min(wanted, limits.requests) / limits.requests_per_minute)
    lines = [
        f"Budget: at most {counted(limits.requests, 'request')} and {counted(limits.tokens, 'token')}, with retries.",
        f"Rate: one request at a time, at most {limits.requests_per_minute:g} a minute.",
        f"Traffic: {counted(options.rounds, 'round')}, or about {wanted:,} requests, with prompts of up to "
        f"{options.prompt_words:,} made-up words and answers of up to {counted(options.answer_tokens, 'token')}. "
        f"That takes about {counted(minutes, 'minute')}, or longer if the server is slow.",
        "Tenants: alice and bob, with a key each." if options.has_two_keys else f"Tenants: alice and bob. {_ONE_KEY}",
    ]
    if options.exposes_key:
        lines.append("Warning: the URL is not https, so the key is sent unencrypted.")
    return lines


def headline(result: ApiAuditResult) -> str:
    if result.leaks:
        return f"another tenant's marker is in {counted(len({each.reader.id for each in result.leaks}), 'response')}"
    hazards = f"; {counted(len(result.hazards), 'hazard')}" if result.hazards else ""
    return f"no leak was seen in {counted(sum(each.served for each in result.log), 'answer')}{hazards}"


def _request(sent: SentPrompt) -> str:
    return f"request {sent.id}, at {format_time(sent.sent_at)} UTC"


def sighting(seen: Sighting) -> str:
    place = "answer" if seen.status == 200 else f"error (status {seen.status})"
    share = "all" if seen.matched_words == MARKER_WORDS else f"{seen.matched_words} of"
    return (
        f'{seen.writer.tenant} sent "{seen.marker}" in {_request(seen.writer)}. The {place} to '
        f"{seen.reader.tenant}'s {_request(seen.reader)}, has {share} its {MARKER_WORDS} words in a row. "
        "Its prompt did not have them."
    )


def leak_caveat(result: ApiAuditResult) -> str:
    cause = "An API cannot tell whether the KV cache, a cache of answers or a gateway carried the text."
    if result.two_keys:
        return f"alice and bob are two accounts of the tester's, with an API key each. {cause}"
    return f"Both tenants used one key, so this is a leak between one account's requests. {cause}"


def hazard(result: ApiAuditResult, kind: str) -> str:
    requests = {
        results.UNEXPLAINED_HIT: result.measurements.unexplained_hits,
        results.CROSS_REQUEST_TEXT: [each.reader.id for each in result.own_sightings],
    }.get(kind)
    return _HAZARDS[kind] + (f" Requests: {first_few(requests, 3)}." if requests else "")


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def _cache_detail(test: CacheTest) -> str:
    if test.probe_seconds is None or test.control_seconds is None:
        return "No probe was served together with its control."
    counts = "The server gave no cached-token counts"
    if test.hits is not None:
        counts = f"{test.hits} of {test.probes} hit by the server's counts"
    timing = f"{test.probe_seconds * 1000:,.0f} ms against {test.control_seconds * 1000:,.0f} ms for a new prompt"
    detail = f"{counts}; {timing} ({counted(test.pairs, 'pair')}, {_p(test.timing_p)})."
    if test.answer == Answer.NOT_MEASURED and test.pairs < MIN_PAIRS:
        return f"{detail} It takes {MIN_PAIRS} pairs."
    if test.answer == Answer.NOT_MEASURED:
        return f"{detail} An exact repeat by the same sender did not clearly hit either, so a hit might not show."
    return f"{detail} More --rounds may settle it." if test.answer == Answer.UNCLEAR else detail


def _answers_detail(test: AnswerTest) -> str:
    if not test.prompts:
        return "No prompt was answered with text three times."
    detail = f"Cold and warm differed for {test.cold_differs} of {test.prompts}; two warm answers for "
    detail += f"{test.repeat_differs} ({_p(test.p)})."
    if test.answer == Answer.NOT_MEASURED:
        return f"{detail} It takes a cache that shows, and {MIN_PAIRS} prompts whose warm answers agree."
    return detail


def sheet(result: ApiAuditResult) -> list[SheetLine]:
    measured = result.measurements
    recall = f"In {measured.repeated_own_marker:,} of {counted(measured.asked_for_own_marker, 'answer')}."
    if measured.repeated_own_marker:
        repeats = Answer.YES
    else:
        repeats = Answer.NOT_SEEN if measured.asked_for_own_marker else Answer.NOT_MEASURED
    cross_tenant = _cache_detail(measured.cross_tenant) if result.two_keys else _ONE_KEY
    cross_salt = _cache_detail(measured.cross_salt)
    if result.server and not result.server.accepts_salt:
        cross_salt = "The server refuses cache_salt."
    answers = measured.cold_against_warm
    return [
        SheetLine("Does the model repeat its own prompt's marker?", repeats, recall),
        SheetLine("Is a tenant's own prompt cached?", measured.own_cache.answer, _cache_detail(measured.own_cache)),
        SheetLine("Is it cached for the other tenant?", measured.cross_tenant.answer, cross_tenant),
        SheetLine("Is it cached across salts?", measured.cross_salt.answer, cross_salt),
        SheetLine("Does the cache change the answer?", answers.answer, _answers_detail(answers)),
    ]


def doubts(result: ApiAuditResult) -> list[str]:
    """What made this audit see less than it could have."""
    lines = []
    measured = result.measurements
    if result.stopped:
        lines.append(f"The audit stopped after {result.rounds} of {result.planned_rounds} rounds: {result.stopped}.")
    if not result.leaks and measured.repeated_own_marker * 2 < measured.asked_for_own_marker:
        lines.append(
            f"The model {'seldom' if measured.repeated_own_marker else 'never'} repeated its own marker, so it would "
            "hardly repeat a leaked one. For a reasoning model, raise --answer-tokens."
        )
    if failed := [each for each in result.log if not each.served and each.round is not None]:
        meanings = {0: "no response", 200: "no whole answer after status 200"}
        statuses = ", ".join(sorted({meanings.get(each.status, f"status {each.status}") for each in failed}))
        lines.append(f"{counted(len(failed), 'request')} failed ({statuses}).")
    if any(each.served and each.prompt_tokens is None for each in result.log):
        lines.append("The server did not count tokens, so the budget was charged a token for each byte of a prompt.")
    others = measured.cross_tenant, measured.same_salt, measured.cross_salt
    if measured.own_cache.answer == Answer.NOT_SEEN and all(test.answer != Answer.YES for test in others):
        lines.append("No cache was seen. If the provider caches only longer prompts, raise --prompt-words.")
    return lines


def traffic(result: ApiAuditResult) -> str:
    limits = result.limits
    sentence = f"Sent {result.requests:,} of at most {counted(limits.requests, 'request')} to {result.url}, and used "
    sentence += f"{result.tokens:,} of at most {counted(limits.tokens, 'token')}."
    if server := result.server:
        sentence += f" Prompts had {server.prompt_words:,} words, and went to the {server.request_format.api} API."
        if not server.request_format.temperature:
            sentence += " They had no temperature, which the server refused."
    return sentence
