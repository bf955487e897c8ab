"""Checking segments. What turns out to be unsound is cut off, and the rest is checked again without it."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kvforensics.analysis.loading import executors, node_check
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.cross_node import CheckRounds, CrossNodeCheck
from kvforensics.analysis.loading.files import CaptureFiles, rotated_away
from kvforensics.analysis.loading.node_check import NodeJob, NodeResult
from kvforensics.errors import BadInput
from kvforensics.store import manifest
from kvforensics.store.errors import CheckFailed, FileGone, SegmentError
from kvforensics.store.holes import Hole
from kvforensics.store.joined import JoinedOutline, Stream, join
from kvforensics.store.outline import OutlineEvent, outline
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun, stitch_runs

# Starting processes takes a second or two.
_WORTH_PROCESSES_BYTES, _WORTH_PROCESSES_NODES = 32 << 20, 16


@dataclass
class LoadedCapture:
    streams: list[CheckedStream]
    unread: list[str] = field(default_factory=list)  # why each of the files that are not as they should be is not
    holes: list[Hole] = field(default_factory=list)


def check(intake: CaptureFiles, trace: bool, jobs: int | None, scheduler: str | None) -> LoadedCapture:
    nodes, size = {each.path.parent for each in intake.segments}, sum(each.size for each in intake.segments)
    if jobs is None and not scheduler:
        worth = len(nodes) >= _WORTH_PROCESSES_NODES or (len(nodes) > 2 and size >= _WORTH_PROCESSES_BYTES)
        jobs = min(executors.cores(), len(nodes)) if worth else 1
    with contextlib.ExitStack() as stack:
        if scheduler:
            pool = stack.enter_context(executors.on_cluster(scheduler))
        else:
            pool = stack.enter_context(executors.on_cores(jobs)) if jobs and jobs > 1 else executors.InProcess()
        return _CaptureCheck(intake, pool, trace).finish()


def _digest(path: Path) -> str:
    try:
        return manifest.digest(path)
    except BadInput:
        return ""


def _alone(stream: Stream) -> CheckRounds:
    [outcome] = yield [only := NodeJob(stream)]
    return outcome.results, [(only, outcome)]


def _identity(stream: Stream) -> Hashable:
    return tuple((each.path, each.length) for each in stream.segments)


class _CaptureCheck:
    def __init__(self, intake: CaptureFiles, pool: executors.InProcess, trace: bool) -> None:
        self._intake, self._pool, self._here = intake, pool, type(pool) is executors.InProcess
        # A trace is no summary: where it would have to travel, it is taken when it is first needed.
        self._run = partial(node_check.run, traced=trace and self._here, shown=self._here)
        self._segments = {each.path: each for each in intake.segments}
        self._lost: list[str] = []
        self._outlines: dict[Hashable, list[OutlineEvent]] = {}
        self._parts: dict[Hashable, CheckedStream] = {}

    def finish(self) -> LoadedCapture:
        sealed = [each for each in self._segments.values() if each.path in self._intake.sealed]
        with self._digests([each.location for each in sealed]) as digests:
            while (parts := self._attempt()) is None:
                pass
            altered = [
                f"{each.path} is not as its manifest has it, so it was damaged or edited; copy it again"
                for each, digest in zip(sealed, digests, strict=True)
                if digest != self._intake.sealed[each.path] and each.closed and each.path in self._segments
            ]
        offset = 0
        for part in parts:
            part.offset, offset = offset, offset + len(part.results.requests)
        return LoadedCapture(parts, [*map(str, self._intake.refusals), *self._lost, *altered])

    @contextlib.contextmanager
    def _digests(self, files: list[Path]) -> Iterator[Iterator[str | Exception]]:
        if not self._here:
            yield iter(self._pool.map("Verifying", _digest, files))
            return
        beside = ThreadPoolExecutor(1)
        try:
            yield beside.map(_digest, files)
        finally:
            beside.shutdown(wait=False, cancel_futures=True)

    def _attempt(self) -> list[CheckedStream] | None:
        """Nothing, if a segment had to be cut."""
        try:
            streams = self._streams()
        except SegmentError as error:
            self._cut(error)
            return None
        if streams is None:
            return None
        courses = {
            stream: CrossNodeCheck(stream, marks).course() if marks else _alone(stream)  # type: ignore[arg-type]
            for stream, marks in streams.items()
            if _identity(stream) not in self._parts
        }
        identities, sound = [_identity(stream) for stream in streams], True
        waiting = {stream: next(course) for stream, course in courses.items()}
        while waiting:
            outcomes = iter(self._pool.map("Checking", self._run, [each for its in waiting.values() for each in its]))
            for stream, its in list(waiting.items()):
                theirs = [next(outcomes) for _ in its]
                del waiting[stream]
                if self._mend([each.stream for each in its], theirs):
                    sound = False
                    continue
                try:
                    waiting[stream] = courses[stream].send([each for each in theirs if isinstance(each, NodeResult)])
                except StopIteration as finished:
                    self._parts[_identity(stream)] = CheckedStream(stream, *finished.value)
        return [self._parts[each] for each in identities] if sound else None

    def _streams(self) -> dict[Stream, JoinedOutline] | None:
        """Those that share a key and a transfer are joined. Digests under different keys cannot be compared."""
        by_key: dict[object, list[Segment | SegmentRun]] = defaultdict(list)
        for stream in stitch_runs(list(self._segments.values())):
            by_key[(len(self._segments) > 1 and stream.info.get("key")) or stream].append(stream)
        unseen = [each for its in by_key.values() for each in its if len(its) > 1]
        unseen = [each for each in unseen if _identity(each) not in self._outlines]
        outlines = self._pool.map("Joining", outline, unseen)
        self._outlines |= {_identity(a): its for a, its in zip(unseen, outlines, strict=True) if isinstance(its, list)}
        if self._mend(unseen, outlines):
            return None
        streams: dict[Stream, JoinedOutline] = {}
        for sharing in by_key.values():
            whole = join({each: self._outlines[_identity(each)] for each in sharing}) if len(sharing) > 1 else None
            linked = {member.stream for member in whole[0].members} if whole else set()
            streams |= {each: [] for each in sharing if each not in linked} | dict([whole] if whole else [])
        return streams

    def _mend(self, streams: Sequence[Stream], outcomes: Sequence[object]) -> bool:
        """Returns whether anything had to be cut."""
        for stream, outcome in zip(streams, outcomes, strict=True):
            if isinstance(outcome, SegmentError):
                self._cut(outcome)
            elif isinstance(outcome, Exception):
                for segment in stream.segments:
                    self._cut(CheckFailed(segment.path, "each process that read it died; it may need more memory", 0))
        return any(isinstance(each, Exception) for each in outcomes)

    def _cut(self, error: SegmentError) -> None:
        segment = self._segments[error.path]
        if isinstance(error, FileGone) and not self._here and segment.location.exists():
            error = CheckFailed(segment.path, f"a worker has nothing at {segment.location}; share the folder", 0)
        segment.salvage(error)
        if not segment.length:
            del self._segments[segment.path]
            if not rotated_away(error):
                self._lost.append(str(error))
