"""What an engine's driver is given, and what it gives back.

A driver is `tests/engines/<engine>/conformance.py`, with:

    MOVED_HOOK: str
        The hook point that it changes for a script with `moved_hook`, as the adapter's refusal names it.
    serve(folder: Path, script: Script) -> Served
        Starts the engine once under `kvforensics capture`, with the prefix cache on, greedy sampling and no stop
        token, plants the script's faults, serves its rounds, and stops the engine.
"""

from dataclasses import dataclass, field
from pathlib import Path

PAGE = 16
VOCABULARY = 2000
CONTEXT = 128  # no prompt and answer together are longer
STEP_TOKENS = 48  # the engine is to prefill no more in one step


@dataclass
class Request:
    name: str  # the id that the client gives it
    prompt: list[int]
    new: int
    joins_after: int = 0  # it is sent once the first of its round has generated at least so many tokens
    aborted_after: int | None = None  # its client aborts it once it has generated at least so many
    continues: str | None = None  # the prompt and answer of that request, of an earlier round, go before its prompt


@dataclass
class Script:
    pages: int  # of the pool, give or take the engine's null page
    rounds: list[list[Request]]  # a round starts when every request of the one before has ended
    faults: dict[str, dict] = field(default_factory=dict)  # by name, the arguments; `cases` says what each means
    moved_hook: bool = False  # as in a later release, one hook point has another name or other parameters
    options: list[str] = field(default_factory=list)  # of `capture`

    def prompt_of(self, name):
        [prompt] = [each.prompt for requests in self.rounds for each in requests if each.name == name]
        return prompt


@dataclass
class Served:
    """All but the capture is the engine's own word, never the recorder's."""

    capture: Path
    errors: str  # standard error
    answers: dict[str, list[int]]  # of the requests that finished, in the order in which they did
    aborted: list[str]
    hits: dict[str, int]  # by request, the tokens that its first prefill took from the prefix cache; 0 may be left out
    chunked: list[str]  # the requests of which a step prefilled a part that was not the last
    preempted: list[str]
