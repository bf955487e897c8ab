"""Splits one thread's CPU time among accounts. Time goes to the innermost metered call."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

ENGINE = "engine"
PROBE = "probe"
TENSORS = "tensors"
# Parts of the probe, while they are metered apart.
LAUNCHING = "launching"
ENCODING = "encoding"
UNCOUNTED = "uncounted"  # what stands in for the engine's GPU, and the benchmark itself
_BLANK = "blank"  # a metered call around nothing
_LONG_NANOSECONDS = 20_000


class Meter:
    """The thread's clock costs a system call. So the wall clock is read, and corrected after each long interval."""

    def __init__(self) -> None:
        self.account = UNCOUNTED
        self.on_switch: Callable[[str], None] | None = None
        self._spent = Counter[str]()
        self._since = time.perf_counter_ns()
        self._off_cpu = self._since - time.thread_time_ns()

    def switch(self, account: str) -> str:
        now = time.perf_counter_ns()
        before = self.account
        spent = now - self._since
        if spent > _LONG_NANOSECONDS:
            # The CPU clock first, and the wall clock after it: the system call is charged to no account.
            used = time.thread_time_ns()
            later = time.perf_counter_ns()
            spent = max(0, min(spent, later - self._since - (later - used - self._off_cpu)))
            now = later
            self._off_cpu = later - used
        self._spent[before] += spent
        self.account = account
        self._since = now
        if self.on_switch:
            self.on_switch(account)
        return before

    def metered(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def metering(*args: Any, **kwargs: Any) -> Any:
            before = self.switch(account)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(before)

        return functools.update_wrapper(metering, function)

    def patch(self, account: str, owner: Any, name: str) -> None:
        setattr(owner, name, self.metered(account, getattr(owner, name)))

    def take(self) -> dict[str, float]:
        """Microseconds since the last call, less what the metering of hooks added."""
        spent = self._spent
        self._spent = Counter()
        spent.subtract(dict.fromkeys((ENGINE, PROBE), spent[_BLANK]))
        return {name: spent[name] / 1000 for name in (ENGINE, PROBE, TENSORS, LAUNCHING, ENCODING)}

    def meter_hooks(self) -> None:
        """Every hook is a closure made with `functools.wraps`, so none is missed, whenever it is attached."""
        wraps = functools.wraps

        def metering_wraps(original: Any, *args: Any, **kwargs: Any) -> Any:
            def decorate(hook: Any) -> Any:
                ours = str(getattr(hook, "__module__", "")).startswith("kvforensics.")
                hook = wraps(original, *args, **kwargs)(hook)
                if not ours:
                    return hook
                for cell in hook.__closure__:
                    if cell != type(cell)() and cell.cell_contents is original:
                        cell.cell_contents = self.metered(ENGINE, original)
                # The outermost layer takes the cache misses, so that the blank one is no slower than the others.
                return self.metered(UNCOUNTED, self.metered(_BLANK, self.metered(PROBE, hook)))

            return decorate

        functools.wraps = metering_wraps


meter = Meter()
