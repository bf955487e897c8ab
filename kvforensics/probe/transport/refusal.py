"""What `--guard` does about an engine that it cannot guard or verify."""

from kvforensics.errors import warn
from kvforensics.events import guard_notes
from kvforensics.events.guard_notes import GuardNote
from kvforensics.events.settings import STRICT, Settings

NO_FINGERPRINTS = "what a store loads is verified by its fingerprints; leave out --tensors none"
NO_PEER = (
    "a decode server's KV is verified by what its prefill servers sent; add --peer HOST:PORT for each one's --listen, "
    "or start both from one script under one `capture`"
)

# Under `--guard strict`, why this process can no longer be verified. Its guard and its ranks then pass nothing.
lasting_doubts: list[str] = []


class GuardRefused(RuntimeError):
    """Ends the engine's start, as any error of its own would. If the engine catches it, `capture` ends the command."""


def refusal_message(why: str) -> str:
    return (
        f"--guard strict refuses to start: {why}. "
        "Change that (`kvforensics doctor -- COMMAND` says what is verified), or use --guard without `strict`"
    )


def refuse_if_strict(settings: Settings, why: str) -> None:
    if settings.guard != STRICT:
        return
    message = refusal_message(why)
    lasting_doubts.append(why)
    warn(message)
    guard_notes.write(settings, GuardNote(guard_notes.REFUSED, message))
    raise GuardRefused(message)
