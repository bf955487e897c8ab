"""Checks all streams of a capture. A segment that turns out damaged is cut short, and its stream checked again."""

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
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.errors import BadInput
from kvforensics.store import manifest
from kvforensics.store.errors import CheckFailed, FileGone, SegmentError
from kvforensics.store.holes import Hole
from kvforensics.store.joined import JoinedOutline, JoinedStream, Stream, join
from kvforensics.store.outline import OutlineEvent, outline
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun, stitch_runs

# Starting processes takes a second or two, which smaller captures would not win back.
_WORTH_PROCESSES_BYTES = 32 << 20
_WORTH_PROCESSES_NODES = 16


@dataclass
class LoadedCapture:
    streams: list[CheckedStream]
    unread: list[str]  # a sentence for each file that is missing, unreadable or altered
    holes: list[Hole] = field(default_factory=list)


def check(files: CaptureFiles, options: LoadOptions) -> LoadedCapture:
    with _executor(files.segments, options) as executor:
        return _CaptureCheck(files, executor, options.trace).run()


def _executor(segments: list[Segment], options: LoadOptions) -> contextlib.AbstractContextManager[executors.InProcess]:
    if options.scheduler:
        return executors.on_cluster(options.scheduler)
    nodes = len({segment.path.parent for segment in segments})
    is_large = nodes > 2 and sum(segment.size for segment in segments) >= _WORTH_PROCESSES_BYTES
    jobs = options.jobs
    if jobs is None and (is_large or nodes >= _WORTH_PROCESSES_NODES):
        jobs = min(executors.cores(), nodes)
    if jobs and jobs > 1:
        return executors.on_cores(jobs)
    return contextlib.nullcontext(executors.InProcess())


def _digest(path: Path) -> str:
    try:
        return manifest.digest(path)
    except BadInput:
        return ""


def _rounds(stream: Stream, joined_outline: JoinedOutline) -> CheckRounds:
    if isinstance(stream, JoinedStream):
        return (yield from CrossNodeCheck(stream, joined_outline).rounds())
    job = NodeJob(stream)
    [result] = yield [job]
    if result.results.has_unmatched_loads:  # a collector remembers only so many writes
        job = NodeJob(stream, indexes_saves=True)
        [result] = yield [job]
    return result.results, [(job, result)]


def _identity(stream: Stream) -> Hashable:
    """It changes when one of the stream's segments is cut."""
    return tuple((segment.path, segment.length) for segment in stream.segments)


class _CaptureCheck:
    def __init__(self, files: CaptureFiles, executor: executors.InProcess, trace: bool) -> None:
        self._files = files
        self._executor = executor
        self._is_local = type(executor) is executors.InProcess
        # A trace is too large to send back from a worker, so there it is taken later, when it is first needed.
        self._check_node = partial(node_check.run, traced=trace and self._is_local, show_progress=self._is_local)
        self._segments = {segment.path: segment for segment in files.segments}
        self._unreadable: list[str] = []
        self._outlines: dict[Hashable, list[OutlineEvent]] = {}
        self._checked: dict[Hashable, CheckedStream] = {}

    def run(self) -> LoadedCapture:
        expected = self._files.sealed
        sealed = [segment for segment in self._segments.values() if segment.path in expected]
        with self._digests([segment.file.location for segment in sealed]) as digests:
            streams = None
            while streams is None:
                streams = self._attempt()
            altered = [
                f"{segment.path} is not as its manifest has it, so it was damaged or edited; copy it again"
                for segment, digest in zip(sealed, digests, strict=True)
                if digest != expected[segment.path] and segment.closed and segment.path in self._segments
            ]
        offset = 0
        for stream in streams:
            stream.offset = offset
            offset += len(stream.results.requests)
        return LoadedCapture(streams, unread=[*map(str, self._files.refusals), *self._unreadable, *altered])

    @contextlib.contextmanager
    def _digests(self, files: list[Path]) -> Iterator[Iterator[str | Exception]]:
        """Without workers, a thread hashes the files while they are being checked."""
        if not self._is_local:
            yield iter(self._executor.map("Verifying", _digest, files))
            return
        thread = ThreadPoolExecutor(1)
        try:
            yield thread.map(_digest, files)
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _attempt(self) -> list[CheckedStream] | None:
        """None if a segment had to be cut. The streams that were sound are not checked again."""
        try:
            streams = self._join_streams()
        except SegmentError as error:
            self._cut(error)
            return None
        if streams is None:
            return None
        identities = {stream: _identity(stream) for stream in streams}
        unchecked = [stream for stream in streams if identities[stream] not in self._checked]
        rounds = {stream: _rounds(stream, streams[stream]) for stream in unchecked}
        waiting = {stream: next(rounds[stream]) for stream in unchecked}
        while waiting:
            # One round of every stream runs side by side.
            all_jobs = [job for jobs in waiting.values() for job in jobs]
            all_results = iter(self._executor.map("Checking", self._check_node, all_jobs))
            for stream, jobs in list(waiting.items()):
                results = [next(all_results) for _ in jobs]
                del waiting[stream]
                if self._cut_failed([job.stream for job in jobs], results):
                    continue
                try:
                    waiting[stream] = rounds[stream].send([node for node in results if isinstance(node, NodeResult)])
                except StopIteration as finished:
                    self._checked[identities[stream]] = CheckedStream(stream, *finished.value)
        if any(identity not in self._checked for identity in identities.values()):
            return None
        return [self._checked[identity] for identity in identities.values()]

    def _join_streams(self) -> dict[Stream, JoinedOutline] | None:
        """Join the streams that share a transfer or a store. Digests under different keys cannot be compared."""
        by_key: dict[object, list[Segment | SegmentRun]] = defaultdict(list)
        for stream in stitch_runs(list(self._segments.values())):
            key = stream.info.get("key") if len(self._segments) > 1 else None
            by_key[key or stream].append(stream)
        if not self._read_outlines([stream for group in by_key.values() if len(group) > 1 for stream in group]):
            return None
        streams: dict[Stream, JoinedOutline] = {}
        for group in by_key.values():
            joined = join({stream: self._outlines[_identity(stream)] for stream in group}) if len(group) > 1 else None
            linked = {node.stream for node in joined[0].nodes} if joined else set()
            streams |= {stream: [] for stream in group if stream not in linked}
            if joined:
                streams.update([joined])
        return streams

    def _read_outlines(self, streams: Sequence[Segment | SegmentRun]) -> bool:
        """Returns whether all could be read."""
        unread = [stream for stream in streams if _identity(stream) not in self._outlines]
        outlines = self._executor.map("Joining", outline, unread)
        for stream, events in zip(unread, outlines, strict=True):
            if isinstance(events, list):
                self._outlines[_identity(stream)] = events
        return not self._cut_failed(unread, outlines)

    def _cut_failed(self, streams: Sequence[Stream], results: Sequence[object]) -> bool:
        """Cut each stream whose result is an exception. Returns whether there was one."""
        for stream, result in zip(streams, results, strict=True):
            if isinstance(result, SegmentError):
                self._cut(result)
            elif isinstance(result, Exception):
                for segment in stream.segments:
                    self._cut(CheckFailed(segment.path, "each process that read it died; it may need more memory", 0))
        return any(isinstance(result, Exception) for result in results)

    def _cut(self, error: SegmentError) -> None:
        segment = self._segments[error.path]
        if isinstance(error, FileGone) and not self._is_local and segment.file.location.exists():
            error = CheckFailed(segment.path, f"a worker has nothing at {segment.file.location}; share the folder", 0)
        segment.salvage(error)
        if not segment.length:
            del self._segments[segment.path]
            if not rotated_away(error):
                self._unreadable.append(str(error))
