"""One audit of an API, from the first request to the result."""

import random

from kvforensics import progress
from kvforensics.api_audit import evidence
from kvforensics.api_audit.budget import Clock, Stop
from kvforensics.api_audit.client import Client
from kvforensics.api_audit.negotiation import negotiate
from kvforensics.api_audit.options import ApiAuditOptions
from kvforensics.api_audit.requests import Attempt
from kvforensics.api_audit.results import ApiAuditResult, LoggedRequest
from kvforensics.api_audit.rounds import plan_round, worst_case_tokens
from kvforensics.errors import BadInput, warn


def _logged(attempt: Attempt) -> LoggedRequest:
    request = attempt.request
    response = attempt.response
    return LoggedRequest(
        id=attempt.id,
        sent_at=attempt.sent_at,
        round=request.round,
        role=request.role,
        tenant=request.tenant.name,
        status=response.status,
        served=response.served,
        seconds=response.seconds,
        prompt_tokens=response.usage.prompt_tokens,
        cached_tokens=response.usage.cached_tokens,
        completion_tokens=response.usage.completion_tokens,
    )


def audit(options: ApiAuditOptions, clock: Clock) -> ApiAuditResult:
    # There is no seed: a marker that an earlier run had sent would look like a leak, and its prompts would be warm.
    rng = random.SystemRandom()
    client = Client(options, clock)
    server = None
    stopped = None
    rounds = 0
    try:
        server = negotiate(client, options, rng)
        if not server.counts_tokens and (needed := worst_case_tokens(options, server)) > options.limits.tokens:
            warn(
                "the server counts no tokens, so each request is charged its worst case; "
                f"all rounds need --max-tokens {needed}"
            )
        with progress.bar("Auditing", options.rounds, "round") as bar:
            while rounds < options.rounds and not evidence.sightings(client.attempts)[0]:
                for request in plan_round(rounds, options, server, rng):
                    client.send(request, server.request_format)
                rounds += 1
                bar.update()
    except Stop as stop:
        stopped = str(stop)
    except KeyboardInterrupt:
        clock.interrupted.set()
        stopped = "it was interrupted"
    leaks, own_sightings = evidence.sightings(client.attempts)
    if server is None and not leaks and not clock.interrupted.is_set():
        raise BadInput(f"cannot audit {options.address}: {stopped}")
    measurements = evidence.measure(client.attempts)
    return ApiAuditResult(
        url=str(options.address),
        model=options.model,
        two_keys=options.has_two_keys,
        server=server,
        limits=options.limits,
        requests=client.budget.requests,
        tokens=client.budget.tokens,
        rounds=rounds,
        planned_rounds=options.rounds,
        stopped=stopped,
        leaks=leaks,
        own_sightings=own_sightings,
        measurements=measurements,
        hazards=evidence.hazards(measurements, own_sightings),
        log=list(map(_logged, client.attempts)),
    )
