"""Which connector a worker has, and whether we can see into it."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvforensics.engines.vllm.blocks import Blocks
from kvforensics.engines.vllm.host import Offloading, SimpleOffloading
from kvforensics.engines.vllm.transfers import Connector, Nixl, Store
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank


def of(probe: Probe, blocks: Blocks, config: Any, rank: Rank) -> Connector:
    """By its own class: one derived from it, or of the same name from elsewhere, may move other bytes."""
    name = getattr(config.kv_transfer_config, "kv_connector", None)
    connector: Any = get_kv_transfer_group() if name else None
    common = probe, blocks, rank.share
    if not type(connector).__module__.startswith("vllm."):
        return Connector(*common)
    if name == "NixlConnector":
        return Nixl(*common)
    if name == "ExampleConnector" and len(blocks.watched) == 1:
        return Store(*common)
    if name == "SimpleCPUOffloadConnector" and connector.worker_handler is not None:
        return SimpleOffloading(*common, connector.worker_handler.num_cpu_blocks)
    # Its other tiers fill host memory out of our sight.
    if name == "OffloadingConnector" and type(spec := connector.connector_worker.spec).__name__ == "CPUOffloadingSpec":
        return Offloading(*common, spec)
    return Connector(*common)
