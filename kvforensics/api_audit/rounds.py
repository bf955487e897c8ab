"""The requests of one round. The tenants take turns as its owner."""

import random

from kvforensics.api_audit.budget import worst_case
from kvforensics.api_audit.negotiation import Capabilities, new_salt
from kvforensics.api_audit.options import ApiAuditOptions
from kvforensics.api_audit.prompts import PromptPair, prompt_pair, unmarked_prompt
from kvforensics.api_audit.requests import Request, Role

MAX_REQUESTS = 12  # in a round


def worst_case_tokens(options: ApiAuditOptions, server: Capabilities) -> int:
    """About what all rounds are charged if the server counts no tokens."""
    rng = random.Random(0)
    requests = plan_round(0, options, server, rng)
    texts = [request.prompt.text(server.request_format.api) for request in requests]
    return (options.rounds + 1) * sum(worst_case(text, options.answer_tokens) for text in texts)


def plan_round(number: int, options: ApiAuditOptions, server: Capabilities, rng: random.Random) -> list[Request]:
    """A probe and its control are alike but for the cache, and come in random order. The timing test rests on that."""
    owner = options.tenants[number % 2]
    other = options.tenants[1 - number % 2]

    def new_pair() -> PromptPair:
        return prompt_pair(rng, server.prompt_words, repeats_marker=number % 4 >= 2)

    def shuffled(requests: list[Request]) -> list[Request]:
        return rng.sample(requests, len(requests))

    # Both tenants send this one, so its marker in either's answer means nothing.
    shared = new_pair().marked
    private = new_pair()
    probes = [Request(Role.WARM, owner, shared, number), Request(Role.WARM_CONTROL, owner, private.marked, number)]
    if options.has_two_keys:
        probes.append(Request(Role.GUESS, other, shared, number))
        probes.append(Request(Role.GUESS_CONTROL, other, new_pair().marked, number))
    requests = [
        Request(Role.COLD, owner, shared, number),
        *shuffled(probes),
        Request(Role.DIVERGING, other, private.blanked, number),
        Request(Role.REPEAT, owner, shared, number),
    ]
    if server.accepts_salt:
        # All with one key, or a cache that is kept by key would pass for a salt that works.
        salted = new_pair().marked
        salt = new_salt(rng)
        salt_probes = [
            Request(Role.SAME_SALT, owner, salted, number, salt),
            Request(Role.OTHER_SALT, owner, salted, number, new_salt(rng)),
            Request(Role.SALT_CONTROL, owner, new_pair().marked, number, new_salt(rng)),
        ]
        requests += [Request(Role.SALTED_COLD, owner, salted, number, salt), *shuffled(salt_probes)]
    return [*requests, Request(Role.UNRELATED, other, unmarked_prompt(rng), number)]
