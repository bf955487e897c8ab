"""From the attempts to sightings, measurements and hazards."""

import math
from collections import defaultdict
from statistics import median

from kvforensics.api_audit import results
from kvforensics.api_audit.prompts import MIN_WORDS
from kvforensics.api_audit.requests import Attempt, Role
from kvforensics.api_audit.results import Answer, AnswerTest, CacheTest, Measurements, SentPrompt, Sighting
from kvforensics.api_audit.significance import ALPHA, MIN_PAIRS, fisher_p, signed_rank_p

_NEW_UNSALTED = (Role.COLD, Role.WARM_CONTROL, Role.GUESS_CONTROL)
_NEW_SALTED = (Role.SALTED_COLD, Role.SALT_CONTROL)
_MIN_HIT_TOKENS = MIN_WORDS // 2
_UNCLEAR_P = 0.05
# A word is at least a token, so a server that computed fewer tokens than this share of the words had the rest cached.
_COMPUTED_SHARE = 0.75
_MIN_UNEXPLAINED_HITS = 2  # one may be the provider's own retry

Round = dict[Role, Attempt]


def _sent(attempt: Attempt) -> SentPrompt:
    return SentPrompt(attempt.id, attempt.request.tenant.name, attempt.sent_at, attempt.prompt_text)


def sightings(attempts: list[Attempt]) -> tuple[list[Sighting], list[Sighting]]:
    """Markers that the reader's tenant had never sent, which are leaks; and those from its own other requests."""
    leaks: list[Sighting] = []
    own: list[Sighting] = []
    first_senders: defaultdict[str | None, dict[str, Attempt]] = defaultdict(dict)
    for attempt in attempts:
        tenant = attempt.request.tenant.name
        own_marker = attempt.request.prompt.marker
        first_senders[own_marker].setdefault(tenant, attempt)
        for match in attempt.response.matches:
            if match.marker != own_marker:
                senders = first_senders[match.marker]
                writer = senders.get(tenant) or next(iter(senders.values()))
                sighting = Sighting(match.marker, match.words, attempt.response.status, _sent(writer), _sent(attempt))
                (own if tenant in senders else leaks).append(sighting)
    return leaks, own


def _cached_tokens(attempt: Attempt) -> int:
    return attempt.response.usage.cached_tokens or 0


def _has_new_text_cached(attempt: Attempt, added_tokens: int) -> bool:
    """`added_tokens` is the most that the server adds to a prompt."""
    prompt = attempt.request.prompt
    tokens = attempt.response.usage.prompt_tokens or 0
    if tokens < prompt.words:  # it was truncated, perhaps before its new text
        return False
    cached = _cached_tokens(attempt)
    old_tokens = added_tokens + prompt.words - prompt.new_words
    return cached > old_tokens and tokens - cached < _COMPUTED_SHARE * prompt.new_words


def _with_roles(rounds: list[Round], *roles: Role) -> list[Attempt]:
    return [each[role] for each in rounds for role in roles if role in each]


def _unexplained_hits(served: list[Attempt], rounds: list[Round]) -> list[str]:
    # A gateway's prompt_tokens may or may not include the cached ones, so this is an upper bound.
    added_tokens = [
        tokens + _cached_tokens(each) - each.request.prompt.words
        for each in served
        if each.request.role == Role.SETUP and (tokens := each.response.usage.prompt_tokens)
    ]
    new_prompts = _with_roles(rounds, *_NEW_UNSALTED, *_NEW_SALTED, Role.DIVERGING)
    return [each.id for each in new_prompts if _has_new_text_cached(each, max(added_tokens, default=0))]


def _answer(p: float, pairs: int, is_suspect: bool = False, is_sensitive: bool = True) -> Answer:
    if p <= ALPHA:
        return Answer.YES
    if is_suspect or p <= _UNCLEAR_P:
        return Answer.UNCLEAR
    return Answer.NOT_SEEN if is_sensitive and pairs >= MIN_PAIRS else Answer.NOT_MEASURED


def _cache_test(rounds: list[Round], first: Role, probe: Role, control: Role, is_sensitive: bool = True) -> CacheTest:
    """`is_sensitive` says whether a hit is known to show on this server."""
    primed = [each for each in rounds if first in each]
    probes = _with_roles(primed, probe)
    new_prompts = _with_roles(rounds, *(_NEW_SALTED if control in _NEW_SALTED else _NEW_UNSALTED))
    # What is cached of a new prompt is the provider's template or system prompt.
    usual = median(map(_cached_tokens, new_prompts)) if new_prompts else math.inf
    hits, control_hits = (
        sum(_cached_tokens(each) >= usual + _MIN_HIT_TOKENS for each in group) for group in (probes, new_prompts)
    )
    hits_p = fisher_p(hits, len(probes), control_hits, len(new_prompts))
    # Some servers leave the count out when it is zero.
    has_counts = any(each.response.usage.cached_tokens is not None for each in _with_roles(rounds, *Role))
    paired = [each for each in primed if probe in each and control in each]
    probe_seconds = [each[probe].response.seconds or 0 for each in paired]
    control_seconds = [each[control].response.seconds or 0 for each in paired]
    timing_p = signed_rank_p([slow - fast for slow, fast in zip(control_seconds, probe_seconds, strict=True)])
    return CacheTest(
        answer=_answer(min(hits_p, timing_p), len(paired), hits > 0, is_sensitive),
        probes=len(probes),
        hits=hits if has_counts else None,
        hits_p=hits_p,
        pairs=len(paired),
        probe_seconds=median(probe_seconds) if paired else None,
        control_seconds=median(control_seconds) if paired else None,
        timing_p=timing_p,
    )


def _cold_against_warm(rounds: list[Round], has_cache: bool) -> AnswerTest:
    cold_differs = []
    repeat_differs = []
    for each in rounds:
        digests = [attempt.response.answer_digest for attempt in _with_roles([each], Role.COLD, Role.WARM, Role.REPEAT)]
        if len(digests) == 3 and any(digests):
            cold, warm, repeat = digests
            cold_differs.append(cold != warm)
            repeat_differs.append(repeat != warm)
    p = signed_rank_p([cold - repeat for cold, repeat in zip(cold_differs, repeat_differs, strict=True)])
    # Where repeats differ anyway, a difference that the cache makes cannot show.
    is_suspect = any(cold_differs) and not any(repeat_differs)
    answer = _answer(p, repeat_differs.count(False), is_suspect, has_cache)
    return AnswerTest(answer, len(cold_differs), sum(cold_differs), sum(repeat_differs), p)


def measure(attempts: list[Attempt]) -> Measurements:
    served = [each for each in attempts if each.response.served]
    by_number: defaultdict[int, Round] = defaultdict(dict)
    for each in served:
        if each.request.round is not None and not each.may_hit_itself:
            by_number[each.request.round][each.request.role] = each
    rounds = list(by_number.values())
    own_cache = _cache_test(rounds, Role.COLD, Role.WARM, Role.WARM_CONTROL)
    has_cache = own_cache.answer == Answer.YES
    same_salt = _cache_test(rounds, Role.SALTED_COLD, Role.SAME_SALT, Role.SALT_CONTROL)
    marked = [each for each in served if each.request.prompt.marker]
    return Measurements(
        asked_for_own_marker=len(marked),
        repeated_own_marker=sum(
            any(match.marker == each.request.prompt.marker for match in each.response.matches) for each in marked
        ),
        own_cache=own_cache,
        cross_tenant=_cache_test(rounds, Role.COLD, Role.GUESS, Role.GUESS_CONTROL, has_cache),
        same_salt=same_salt,
        cross_salt=_cache_test(
            rounds, Role.SALTED_COLD, Role.OTHER_SALT, Role.SALT_CONTROL, same_salt.answer == Answer.YES
        ),
        cold_against_warm=_cold_against_warm(rounds, has_cache),
        unexplained_hits=_unexplained_hits(served, rounds),
    )


def hazards(measurements: Measurements, own_sightings: list[Sighting]) -> list[str]:
    occurred = {
        results.CROSS_TENANT_HIT: measurements.cross_tenant.answer == Answer.YES,
        results.CROSS_SALT_HIT: measurements.cross_salt.answer == Answer.YES,
        results.UNEXPLAINED_HIT: len(measurements.unexplained_hits) >= _MIN_UNEXPLAINED_HITS,
        results.WARM_ANSWER_DIFFERS: measurements.cold_against_warm.answer == Answer.YES,
        results.CROSS_REQUEST_TEXT: bool(own_sightings),
    }
    return [kind for kind in results.HAZARDS if occurred[kind]]
