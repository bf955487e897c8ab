"""Watching an engine's methods without changing what they do, whatever goes wrong on our side."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

from kvforensics.probe.transport.client import report_unrecorded
from kvforensics.probe.transport.link import open_links
from kvforensics.probe.transport.source import EventSource, describe_error

# Runs up to its `yield` before the engine's method, and is sent the result afterwards.
HookGenerator = Generator[None, Any, None]
_STOPS = KeyboardInterrupt, SystemExit  # a signal's handler raises these, in the engine's code or in ours


class Watcher(Protocol):
    source: EventSource


class Hook(NamedTuple):
    owner: str
    method: str
    parameters: tuple[str, ...]
    watch: Callable[..., HookGenerator] | None


def changed_hooks(classes: dict[str, Any], hooks: list[Hook], more_allowed: bool = False) -> list[str]:
    """The hook points that are missing, or whose parameters are not the ones expected."""

    def fits(hook: Hook) -> bool:
        method = getattr(classes.get(hook.owner), hook.method, None)
        stop = 1 + len(hook.parameters) if more_allowed else None
        return callable(method) and tuple(inspect.signature(method).parameters)[1:stop] == hook.parameters

    return [f"{hook.owner}.{hook.method}" for hook in hooks if not fits(hook)]


def caller_locals(function: str) -> dict[str, Any] | None:
    """The variables of the innermost running function of that name.

    An engine calls some for every request at every step. Asking only when it matters spares a hook on those.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def attach_always(owner: Any, method: str, call: Callable[..., object], after: bool = False) -> None:
    """Also on standby, `call` gets the method's arguments first, or afterwards its result. Use it after `attach`."""
    original, failed = getattr(owner, method), False

    def guarded(args: Any, kwargs: Any) -> None:
        nonlocal failed
        try:
            call(*args, **kwargs)
        except Exception as error:
            if not failed:
                failed = True
                report_unrecorded("", f"the hook on {method} failed ({describe_error(error)})", "the capture has a gap")

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if not after:
            guarded(args, kwargs)
            return original(*args, **kwargs)
        result = original(*args, **kwargs)
        guarded((result,), {})
        return result

    setattr(owner, method, watched)


def attach(owner: Any, hook: Hook, find: Callable[[Any], Watcher | None]) -> None:
    """Call `hook.watch(watcher, self, *arguments)` around the method, for objects that `find` knows."""
    original, watch = getattr(owner, hook.method), hook.watch
    expected = list(inspect.signature(original).parameters.values())[: 1 + len(hook.parameters)]
    assert watch is not None

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher = find(args[0] if args else None) if open_links else None
        if watcher is None or not watcher.source.link.open:
            return original(*args, **kwargs)
        watching = None
        try:
            arguments = args[: len(expected)]
            if len(args) < len(expected):
                arguments += tuple(kwargs.get(each.name, each.default) for each in expected[len(args) :])
            started = watch(watcher, *arguments)
            next(started)
            watching = started
        except StopIteration:
            pass
        except Exception as error:
            watcher.source.fail(f"the hook on {hook.method} failed ({describe_error(error)})")
        except _STOPS as error:
            watcher.source.interrupt(f"the engine raised {describe_error(error)} in {hook.method}")
            raise
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if watching is not None:
                watching.close()
            tell = watcher.source.interrupt if isinstance(error, _STOPS) else watcher.source.fail
            tell(f"the engine raised {describe_error(error)} in {hook.method}")
            raise
        try:
            if watching is not None:
                watching.send(result)
        except StopIteration:
            pass
        except Exception as error:
            watcher.source.fail(f"the hook on {hook.method} failed ({describe_error(error)})")
        except _STOPS as error:
            watcher.source.interrupt(f"the engine raised {describe_error(error)} in {hook.method}")
            raise
        return result

    setattr(owner, hook.method, watched)
