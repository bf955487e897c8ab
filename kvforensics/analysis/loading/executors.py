"""Where jobs run. A failure comes back as a value, so that one node's does not end the others'."""

import contextlib
import signal
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import kvforensics
from kvforensics import progress
from kvforensics.errors import BadInput
from kvforensics.store.errors import SegmentError

Item = TypeVar("Item")
Result = TypeVar("Result")
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60
# loky would take the memory of the compiled loops for a leak, and restart the worker with a warning.
_NEVER_RECYCLED = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


class WorkerDied(Exception):
    """Each process that was given the job ended before it did."""


def _attempt(function: Callable[[Item], Result], item: Item) -> Result | SegmentError:
    try:
        return function(item)
    except SegmentError as error:
        return error


class InProcess:
    """In this process, one after another."""

    def map(self, label: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Exception]:
        results: list[Result | Exception] = []
        with progress.bar(label, len(items), " nodes", shown=len(items) > 1) as bar:
            for item in items:
                results.append(_attempt(function, item))
                bar.update()
        return results


@dataclass
class _WorkerPool(InProcess):
    submit: Callable[..., Any]  # given what the work is, a function and its argument, it returns a future
    as_completed: Callable[[Any], Iterator[Any]]
    died_error: type[Exception]

    def map(self, label: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Exception]:
        results: dict[int, Result | Exception] = {}
        with progress.bar(label, len(items), " nodes") as bar, contextlib.suppress(self.died_error):
            futures = {self.submit(label, function, item): index for index, item in enumerate(items)}
            for future in self.as_completed(list(futures)):
                with contextlib.suppress(self.died_error):
                    results[futures[future]] = future.result()
                    bar.update()
        # A death may have taken others' jobs with it. Each gets one more try, by itself.
        for index in sorted(set(range(len(items))) - set(results)):
            try:
                results[index] = self.submit(label, function, items[index]).result()
            except self.died_error:
                results[index] = WorkerDied()
        return [results[index] for index in range(len(items))]


def cores() -> int:
    import loky

    return int(loky.cpu_count())


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextlib.contextmanager
def on_cores(jobs: int) -> Iterator[InProcess]:
    # Unlike the standard library's, these processes do not run the user's script again.
    import loky

    started: list[Any] = []

    def submit(_: str, *job: object) -> Any:
        options = {"timeout": 60, "initializer": _leave_interrupts_to_the_parent, "env": _NEVER_RECYCLED}
        started[:] = [loky.get_reusable_executor(jobs, **options)]
        return started[0].submit(_attempt, *job)

    try:
        yield _WorkerPool(submit, as_completed, BrokenExecutor)
    finally:
        for executor in started:
            executor.shutdown(kill_workers=True)


def _release() -> str:
    return kvforensics.__version__


@contextlib.contextmanager
def on_cluster(address: str) -> Iterator[InProcess]:
    try:
        import distributed
    except ImportError:
        raise BadInput('--scheduler needs Dask; in a clone, run: pip install ".[fleet]"') from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise BadInput(
            f"no Dask scheduler answers at {address}; give the address that `dask scheduler` printed, such as "
            "tcp://10.0.0.5:8786"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            releases = set(client.run(_release).values())
        except TimeoutError:
            raise BadInput(f"the scheduler at {address} has no worker; start some with `dask worker`") from None
        except ImportError:
            releases = {"none"}
        if others := releases - {_release()}:
            raise BadInput(f"a worker has kvforensics {min(others)}; install {_release()} on each, as here")

        def submit(label: str, function: Callable[[Any], object], item: object) -> Any:
            # Dask would search a bare argument for tasks. Its dashboard groups them by how their keys start.
            return client.submit(partial(_attempt, function, item), key=f"{label}-{uuid.uuid4().hex}")

        yield _WorkerPool(submit, partial(distributed.as_completed, loop=client.loop), distributed.KilledWorker)
