"""Wrapping an engine's methods. A wrapper never changes a call's arguments, result or exception, even if we fail."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.transport.client import report_gap
from kvforensics.probe.transport.link import open_links
from kvforensics.probe.transport.source import EventSource

# A hook is called before the engine's method, unless it is marked with `after`. One that must run on both sides is a
# generator, or returns one: the method runs at its `yield`, which gives it the result.
HookGenerator = Generator[None, Any, None]
Watch = Callable[..., HookGenerator | None]
_Function = TypeVar("_Function", bound=Callable[..., None])
_INTERRUPTS = KeyboardInterrupt, SystemExit  # a signal handler can raise these anywhere, in the engine's code or ours


class HookSession(Protocol):
    """An adapter's state for one recording. It is a hook's first argument."""

    source: EventSource


class Hook(NamedTuple):
    owner: str  # names the class or module
    method: str
    parameters: tuple[str, ...]  # the ones that the method must have, after `self`
    watch: Watch | None  # None if the signature is only to be checked


def after(watch: _Function) -> _Function:
    """Mark a hook to be called once the method has returned, with the result as its last argument."""
    vars(watch)["runs_after"] = True
    return watch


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
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def _report_gap(why: str) -> None:
    report_gap("", why)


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

    def report(error: Exception) -> None:
        nonlocal failed
        if not failed:
            failed = True
            on_failure(GapReason.HOOK_FAILED.message(method=method, error=describe_error(error)))

    def call_first(*args: Any, **kwargs: Any) -> Any:
        try:
            call(*args, **kwargs)
        except Exception as error:
            report(error)
        return original(*args, **kwargs)

    def call_last(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            call(result)
        except Exception as error:
            report(error)
        return result

    setattr(owner, method, functools.wraps(original)(call_last if after else call_first))


def _hook_failed(source: EventSource, hook: Hook, error: Exception) -> None:
    source.fail(GapReason.HOOK_FAILED.message(method=hook.method, error=describe_error(error)))


def _engine_raised(source: EventSource, hook: Hook, error: BaseException) -> None:
    why = GapReason.ENGINE_RAISED.message(error=describe_error(error), method=hook.method)
    if isinstance(error, _INTERRUPTS):
        source.interrupt(why)
    else:
        source.fail(why)


def _positional(parameters: list[inspect.Parameter], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A call's value for each of the parameters."""
    values = list(args[: len(parameters)])
    for missing in parameters[len(args) :]:
        values.append(kwargs.get(missing.name, missing.default))
    return values


def attach(owner: Any, hook: Hook, find_session: Callable[[Any], HookSession | None]) -> None:
    """Run `hook.watch(session, self, *arguments)` with the method, whenever `find_session(self)` is recording."""
    setattr(owner, hook.method, hooked(getattr(owner, hook.method), hook, find_session))


def hooked(
    original: Callable[..., Any], hook: Hook, find_session: Callable[[Any], HookSession | None]
) -> Callable[..., Any]:
    """The wrapper that `attach` puts in the method's place."""
    watch = hook.watch
    assert watch is not None
    runs_after = hasattr(watch, "runs_after")
    parameters = list(inspect.signature(original).parameters.values())[: 1 + len(hook.parameters)]
    num_parameters = len(parameters)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not open_links:
            return original(*args, **kwargs)
        session = find_session(args[0] if args else None)
        if session is None or not session.source.link.open:
            return original(*args, **kwargs)

        arguments = args if len(args) == num_parameters else _positional(parameters, args, kwargs)
        suspended = None  # the hook, once it has reached its `yield`
        try:
            if not runs_after and (generator := watch(session, *arguments)) is not None:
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
            if runs_after:
                watch(session, *arguments, result)
            elif suspended is not None:
                suspended.send(result)
        except StopIteration:
            pass
        except Exception as error:
            _hook_failed(session.source, hook, error)
        except _INTERRUPTS as error:
            _engine_raised(session.source, hook, error)
            raise
        return result

    return wrapper
