"""From paths to checked streams."""

from collections.abc import Sequence
from pathlib import Path

from kvforensics.analysis.loading import checking, late_labels, results_cache
from kvforensics.analysis.loading.checking import LoadedCapture
from kvforensics.analysis.loading.files import CaptureFiles
from kvforensics.analysis.loading.options import LoadOptions, window
from kvforensics.analysis.loading.pool_names import name_pools
from kvforensics.store.inventory import take_inventory


def load(paths: Sequence[Path], options: LoadOptions) -> LoadedCapture:
    wanted = window(options.since, options.until)
    inventory = take_inventory(paths, wanted.stop)
    files = CaptureFiles(inventory, wanted)
    loaded = _check_or_recall(files, options)
    loaded.holes = files.holes
    name_pools(loaded.streams)
    late_labels.apply(loaded.streams)
    return loaded


def _check_or_recall(files: CaptureFiles, options: LoadOptions) -> LoadedCapture:
    cache_file = results_cache.file_for(files) if options.cache else None
    if cache_file and options.cache == "recall" and (recalled := results_cache.recall(cache_file)):
        return recalled
    loaded = checking.check(files, options)
    if files.add_findings_of_damaged_segments():
        return checking.check(files, options)
    damage = next((segment.damage for segment in files.segments if segment.damage), None)
    if damage and not _has_reads_or_findings(loaded):
        raise damage
    if cache_file:
        results_cache.keep(cache_file, loaded)
    return loaded


def _has_reads_or_findings(loaded: LoadedCapture) -> bool:
    return any(
        stream.results.findings or any(request.reads for request in stream.results.requests.values())
        for stream in loaded.streams
    )
