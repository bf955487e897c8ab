"""`Analysis`: a checked capture as typed data. Every question about a capture is asked of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvforensics.analysis.coverage.clearing import Clearing
from kvforensics.analysis.coverage.doubts import Doubts
from kvforensics.analysis.coverage.observation import Coverage
from kvforensics.analysis.findings.devices import GpuHistory, gpu_histories
from kvforensics.analysis.findings.summary import summarize
from kvforensics.analysis.loading.attribution import Attribution, check_log
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.garbage import rare_collections
from kvforensics.analysis.loading.loader import load
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.analysis.results import EngineRelease, Finding, Request, Summary
from kvforensics.errors import BadInput
from kvforensics.gateway.log import ID_COLUMNS, GatewayLog
from kvforensics.gateway.reading import read_log
from kvforensics.store.folder import each_capture


@dataclass(frozen=True, eq=False)
class Analysis:
    paths: list[Path]  # as they were given, but for a folder of captures, which gives those
    options: LoadOptions
    streams: list[CheckedStream]
    log: GatewayLog | None
    attribution: Attribution | None  # from the log, if it has ids
    index: RequestIndex
    requests: list[Request]
    coverage: Coverage
    doubts: Doubts
    clearing: Clearing
    gpus: list[GpuHistory]
    summary: Summary

    @property
    def recorded_streams(self) -> list[CheckedStream]:
        """All but the files of findings that outlived their segments."""
        return self.coverage.recorded_streams

    @property
    def files(self) -> list[Path]:
        return [segment.path for stream in self.streams for segment in stream.stored.segments]

    @property
    def releases(self) -> list[EngineRelease]:
        sources = (source for stream in self.streams for source in stream.results.sources.values())
        found = (EngineRelease(source["engine"], source.get("version")) for source in sources if source.get("engine"))
        return list(dict.fromkeys(found))

    @property
    def log_notes(self) -> list[str]:
        """What was assumed in taking tenants from the gateway's log, or why none were taken."""
        if self.attribution:
            return self.attribution.notes
        if self.log:
            return [f"the log gives only an estimate, and no tenant of the capture: {self.log.lack_of(*ID_COLUMNS)}"]
        return []

    @cached_property
    def _findings_by_id(self) -> dict[str, Finding]:
        return {finding.id: finding for finding in self.summary.findings}

    def finding(self, finding_id: str) -> Finding:
        if finding_id not in self._findings_by_id:
            raise BadInput(f"there is no finding {finding_id!r}; `.findings` lists them")
        return self._findings_by_id[finding_id]

    def pool(self, name: str | None) -> tuple[CheckedStream, int]:
        """The stream that has this pool, and its number there. The name may be left out if there is only one."""
        pools = {
            pool_name: (stream, number)
            for stream in self.recorded_streams
            for number, pool_name in stream.pool_names.items()
        }
        if not pools:
            raise BadInput("this capture has no pool")
        if name is None and len(pools) == 1:
            return next(iter(pools.values()))
        if name is None or name not in pools:
            raise BadInput(f"give one of these as the pool: {list(pools)}")
        return pools[name]


def gateway_log(options: LoadOptions) -> GatewayLog | None:
    if options.log is None:
        return None
    log = read_log(options.log, options.columns, time_zone=options.time_zone, date_order=options.date_order)
    check_log(log, options.log_needs_ids)
    return log


@rare_collections()
def analyze(paths: Sequence[Path], options: LoadOptions) -> Analysis:
    """Check these captures, each a folder, a folder of such folders, or one .h5 file."""
    log = gateway_log(options)
    paths = each_capture(paths)
    loaded = load(paths, options)
    attribution = Attribution(log, loaded.streams) if log and log.has_ids else None
    index = RequestIndex(loaded.streams, attribution)
    coverage = Coverage(loaded, index)
    doubts = Doubts(coverage)
    gpus = gpu_histories(loaded.streams)
    return Analysis(
        paths=list(paths),
        options=options,
        streams=loaded.streams,
        log=log,
        attribution=attribution,
        index=index,
        requests=list(index.requests.values()),
        coverage=coverage,
        doubts=doubts,
        clearing=Clearing(coverage, doubts),
        gpus=gpus,
        summary=summarize(coverage, doubts, gpus),
    )
