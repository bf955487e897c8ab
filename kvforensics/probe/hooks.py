"""Wrapping an engine's methods. A wrapper never changes a call's arguments, result or exception, even if we fail."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.transport.client import report_unrecorded
from kvforensics.probe.transport.link import open_links
from kvforensics.probe.transport.source import EventSource

# A hook runs up to its `yield` before the engine's method. The `yield` then gives it the method's result.
HookGenerator = Generator[None, Any, None]
_INTERRUPTS = KeyboardInterrupt, SystemExit  # a signal handler can raise these anywhere, in the engine's code or ours


class HookSession(Protocol):
    """An adapter's state for one recording. It is a hook's first argument."""

    source: EventSource


class Hook(NamedTuple):
    owner: str  # names the class or module
    method: str
    parameters: tuple[str, ...]  # the ones that the method must have, after `self`
    watch: Callable[..., HookGenerator] | None  # None if the signature is only to be checked


def changed_hooks(owners: dict[str, Any], hooks: list[Hook], more_allowed: bool = False) -> list[str]:
    """The methods that are missing, or have other parameters than expected. `more_allowed` permits trailing ones."""

    def matches(hook: Hook) -> bool:
        method = getattr(owners.get(hook.owner), hook.method, None)
        stop = 1 + len(hook.parameters) if more_allowed else None
        return callable(method) and tuple(inspect.signature(method).parameters)[1:stop] == hook.parameters

    return [f"{hook.owner}.{hook.method}" for hook in hooks if not matches(hook)]


def caller_locals(function: str) -> dict[str, Any] | None:
    """The local variables of the innermost running function of that name.

    This saves hooking a function that runs for every request at every step, when we need its arguments only rarely.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def _report_gap(why: str) -> None:
    report_unrecorded("", why, "the capture has a gap")


def attach_always(
    owner: Any,
    method: str,
    call: Callable[..., object],
    after: bool = False,
    on_failure: Callable[[str], None] = _report_gap,
) -> None:
    """Run `call` even while nothing is recorded: with the method's arguments before it, or with its result `after`.

    Use this after `attach`, so that it is the outer wrapper. Only the first failure is reported.
    """
    original = getattr(owner, method)
    failed = False

    def call_guarded(args: Any, kwargs: Any) -> None:
        nonlocal failed
        try:
            call(*args, **kwargs)
        except Exception as error:
            if not failed:
                failed = True
                on_failure(GapReason.HOOK_FAILED.message(method=method, error=describe_error(error)))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not after:
            call_guarded(args, kwargs)
            return original(*args, **kwargs)
        result = original(*args, **kwargs)
        call_guarded((result,), {})
        return result

    setattr(owner, method, wrapper)


def _hook_failed(source: EventSource, hook: Hook, error: Exception) -> None:
    source.fail(GapReason.HOOK_FAILED.message(method=hook.method, error=describe_error(error)))


def _engine_raised(source: EventSource, hook: Hook, error: BaseException) -> None:
    why = GapReason.ENGINE_RAISED.message(error=describe_error(error), method=hook.method)
    if isinstance(error, _INTERRUPTS):
        source.interrupt(why)
    else:
        source.fail(why)


def attach(owner: Any, hook: Hook, find_session: Callable[[Any], HookSession | None]) -> None:
    """Run `hook.watch(session, self, *arguments)` around the method, whenever `find_session(self)` is recording."""
    original = getattr(owner, hook.method)
    watch = hook.watch
    assert watch is not None
    parameters = list(inspect.signature(original).parameters.values())[: 1 + len(hook.parameters)]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not open_links:
            return original(*args, **kwargs)
        session = find_session(args[0] if args else None)
        if session is None or not session.source.link.open:
            return original(*args, **kwargs)

        suspended = None  # the hook, once it has reached its `yield`
        try:
            arguments = args[: len(parameters)]
            if len(args) < len(parameters):
                arguments += tuple(kwargs.get(missing.name, missing.default) for missing in parameters[len(args) :])
            generator = watch(session, *arguments)
            next(generator)
            suspended = generator
        except StopIteration:
            pass
        except Exception as error:
            _hook_failed(session.source, hook, error)
        except _INTERRUPTS as error:
            _engine_raised(session.source, hook, error)
            raise

        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if suspended is not None:
                suspended.close()
            _engine_raised(session.source, hook, error)
            raise

        try:
            if suspended is not None:
                suspended.send(result)
        except StopIteration:
            pass
        except Exception as error:
            _hook_failed(session.source, hook, error)
        except _INTERRUPTS as error:
            _engine_raised(session.source, hook, error)
            raise
        return result

    setattr(owner, hook.method, wrapper)
