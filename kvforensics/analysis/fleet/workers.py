"""Where jobs run. A failure comes back as a value, so that one node's does not end the others'."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from typing import Any, TypeVar

import kvforensics
from kvforensics import progress
from kvforensics.errors import BadInput
from kvforensics.store.damage import Unsound

Given = TypeVar("Given")
Result = TypeVar("Result")
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60


class Died(Exception):
    """Each process that was given the job ended before it did."""


def _attempt(function: Callable[[Given], Result], given: Given) -> Result | Unsound:
    try:
        return function(given)
    except Unsound as error:
        return error


class Here:
    """In this process, one after another."""

    def map(self, what: str, function: Callable[[Given], Result], each: Sequence[Given]) -> list[Result | Exception]:
        results: list[Result | Exception] = []
        with progress.bar(what, len(each), " nodes", shown=len(each) > 1) as bar:
            for given in each:
                results.append(_attempt(function, given))
                bar.update()
        return results


class _Pool(Here):
    def __init__(self, executor: Callable[[], Executor], deaths: tuple[type[Exception], ...]) -> None:
        self._executor, self._deaths = executor, deaths

    def map(self, what: str, function: Callable[[Given], Result], each: Sequence[Given]) -> list[Result | Exception]:
        results: dict[int, Result | Exception] = {}
        with progress.bar(what, len(each), " nodes") as bar:
            futures = {self._submit(function, given): index for index, given in enumerate(each)}
            for future in as_completed(futures):
                with contextlib.suppress(*self._deaths):
                    results[futures[future]] = future.result()
                    bar.update()
            # A death may have taken others' jobs with it. Each gets one more try, by itself.
            for index in sorted(set(futures.values()) - set(results)):
                try:
                    results[index] = self._submit(function, each[index]).result()
                except self._deaths:
                    results[index] = Died()
                bar.update()
        return [results[index] for index in range(len(each))]

    def _submit(self, function: Callable[[Given], Result], given: Given) -> "Future[Result | Unsound]":
        try:
            return self._executor().submit(_attempt, function, given)
        except BrokenExecutor as error:
            failed: Future[Result | Unsound] = Future()
            failed.set_exception(error)
            return failed


def cores() -> int:
    import loky

    return int(loky.cpu_count())


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextlib.contextmanager
def on_cores(jobs: int) -> Iterator[Here]:
    # Unlike the standard library's, these processes do not run the user's script again.
    import loky

    started: list[Any] = []

    def executor() -> Executor:
        started[:] = [loky.get_reusable_executor(jobs, timeout=60, initializer=_leave_interrupts_to_the_parent)]
        return started[0]  # type: ignore[no-any-return]

    try:
        yield _Pool(executor, (BrokenExecutor,))
    finally:
        for each in started:
            each.shutdown(kill_workers=True)


def _release() -> str:
    return kvforensics.__version__


@contextlib.contextmanager
def on_cluster(address: str) -> Iterator[Here]:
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
        executor = client.get_executor(pure=False)
        yield _Pool(lambda: executor, (distributed.KilledWorker,))
