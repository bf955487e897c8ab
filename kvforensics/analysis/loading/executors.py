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

Given = TypeVar("Given")
Result = TypeVar("Result")
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60
_NEVER_RECYCLED = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}  # it would take the compiled loops for a leak, and warn


class WorkerDied(Exception):
    """Each process that was given the job ended before it did."""


def _attempt(function: Callable[[Given], Result], given: Given) -> Result | SegmentError:
    try:
        return function(given)
    except SegmentError as error:
        return error


class InProcess:
    """In this process, one after another."""

    def map(self, what: str, function: Callable[[Given], Result], each: Sequence[Given]) -> list[Result | Exception]:
        results: list[Result | Exception] = []
        with progress.bar(what, len(each), " nodes", shown=len(each) > 1) as bar:
            for given in each:
                results.append(_attempt(function, given))
                bar.update()
        return results


@dataclass
class _WorkerPool(InProcess):
    submit: Callable[..., Any]  # given what the work is, a function and its argument, it returns a future
    as_completed: Callable[[Any], Iterator[Any]]
    death: type[Exception]

    def map(self, what: str, function: Callable[[Given], Result], each: Sequence[Given]) -> list[Result | Exception]:
        results: dict[int, Result | Exception] = {}
        with progress.bar(what, len(each), " nodes") as bar, contextlib.suppress(self.death):
            futures = {self.submit(what, function, given): index for index, given in enumerate(each)}
            for future in self.as_completed(list(futures)):
                with contextlib.suppress(self.death):
                    results[futures[future]] = future.result()
                    bar.update()
        # A death may have taken others' jobs with it. Each gets one more try, by itself.
        for index in sorted(set(range(len(each))) - set(results)):
            try:
                results[index] = self.submit(what, function, each[index]).result()
            except self.death:
                results[index] = WorkerDied()
        return [results[index] for index in range(len(each))]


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
        for each in started:
            each.shutdown(kill_workers=True)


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

        def submit(what: str, function: Callable[[Any], object], given: object) -> Any:
            # Dask would search a bare argument for tasks. Its dashboard groups them by how their keys start.
            return client.submit(partial(_attempt, function, given), key=f"{what}-{uuid.uuid4().hex}")

        yield _WorkerPool(submit, partial(distributed.as_completed, loop=client.loop), distributed.KilledWorker)
