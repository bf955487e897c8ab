"""What an engine answers after a round."""

from typing import NamedTuple

EXTRA_TURNOVERS = 2  # in each round: one to fill the pipeline again, and one for the last first token to arrive


class Round(NamedTuple):
    """Times are seconds. All but the first tokens' are means for a step."""

    step: float
    engine: float  # CPU time of the engine's thread, in its own code
    hooks: float  # and in ours
    other_threads: float
    slots: float  # fingerprinted
    first_tokens: list[float]  # from each request's arrival
