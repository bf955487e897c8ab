"""Chooses how a worker's KV connector is recorded."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvforensics.engines.vllm.blocks import BlockTracker
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, ExampleConnectorRecorder
from kvforensics.engines.vllm.nixl import NixlRecorder
from kvforensics.engines.vllm.offloading import OffloadingRecorder, SimpleCPUOffloadRecorder
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank


def connector_recorder(probe: Probe, blocks: BlockTracker, vllm_config: Any, rank: Rank) -> ConnectorRecorder:
    """Only vLLM's own classes count: a subclass, or a plug-in of the same name, may move other bytes."""
    name = getattr(vllm_config.kv_transfer_config, "kv_connector", None)
    connector: Any = get_kv_transfer_group() if name else None
    common = probe, blocks, rank.shard
    if not type(connector).__module__.startswith("vllm."):
        return ConnectorRecorder(*common)
    if name == "NixlConnector":
        return NixlRecorder(*common)
    if name == "ExampleConnector" and len(blocks.pools) == 1:
        return ExampleConnectorRecorder(*common)
    if name == "SimpleCPUOffloadConnector" and connector.worker_handler is not None:
        return SimpleCPUOffloadRecorder(*common, connector.worker_handler.num_cpu_blocks)
    # Its other tiers fill host memory where no hook sees it.
    if name == "OffloadingConnector" and type(connector.connector_worker.spec).__name__ == "CPUOffloadingSpec":
        return OffloadingRecorder(*common, connector.connector_worker.spec)
    return ConnectorRecorder(*common)
