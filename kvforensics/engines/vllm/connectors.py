"""Chooses how a worker's KV connector is recorded, and divides the work of a MultiConnector."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvforensics.engines.modes import Setup
from kvforensics.engines.vllm.blocks import BlockTracker
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, KVLoad, num_kv_heads
from kvforensics.engines.vllm.nixl import NixlRecorder
from kvforensics.engines.vllm.offloading import OffloadingRecorder, SimpleCPUOffloadRecorder
from kvforensics.engines.vllm.stores import StoreRecorder
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank

_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")


def _name(connector: Any) -> str | None:
    """Only vLLM's own classes count: a subclass, or a plug-in of the same name, may move other bytes."""
    return type(connector).__name__ if type(connector).__module__.startswith("vllm.") else None


def parts_of(connector: Any) -> list[Any]:
    return list(connector._connectors) if _name(connector) == "MultiConnector" else [connector]


def setup_of(connector: Any) -> Setup:
    """Of one connector, by the class that runs: vLLM may choose among several for a name."""
    config = connector._kv_transfer_config
    lmcache_config = getattr(getattr(connector, "_lmcache_engine", None), "config", None)
    own = {
        "kv_connector": type(connector).__name__,
        "kv_connector_module_path": type(connector).__module__,
        "kv_role": config.kv_role,
        "enable_pd": getattr(lmcache_config, "enable_pd", False),
    }
    return Setup((config.kv_connector_extra_config | own).get)


def is_nixl(connector: Any) -> bool:
    return _name(connector) in _NIXL


def _is_store(connector: Any) -> bool:
    """Whether only the bytes can tell what it loads. Of the others, we follow each copy."""
    name = _name(connector)
    if name == "SimpleCPUOffloadConnector":
        return connector.worker_handler is None
    if name == "OffloadingConnector":  # its other tiers fill host memory where no hook sees it
        return type(connector.connector_worker.spec).__name__ != "CPUOffloadingSpec"
    return not is_nixl(connector)


def store_shard(vllm_config: Any, rank: Rank) -> str | None:
    """For `Probe.store_shard`: the rank's pipeline stage and its first KV head."""
    if vllm_config.kv_transfer_config is None or not any(map(_is_store, parts_of(get_kv_transfer_group()))):
        return None
    heads = num_kv_heads(vllm_config.model_config)
    tp = get_tp_group()
    return f"{rank.stage} {tp.rank_in_group * heads // tp.world_size}"


def connector_recorder(probe: Probe, blocks: BlockTracker, vllm_config: Any, rank: Rank) -> ConnectorRecorder:
    if vllm_config.kv_transfer_config is None:
        return ConnectorRecorder(probe, blocks, rank.shard)
    connector = get_kv_transfer_group()
    recorders = [_recorder(part, probe, blocks, vllm_config, rank) for part in parts_of(connector)]
    return MultiRecorder(probe, blocks, rank.shard, recorders) if _name(connector) == "MultiConnector" else recorders[0]


def _recorder(connector: Any, probe: Probe, blocks: BlockTracker, vllm_config: Any, rank: Rank) -> ConnectorRecorder:
    common = probe, blocks, rank.shard
    if _is_store(connector):
        return StoreRecorder(*common, connector)
    if is_nixl(connector):
        return NixlRecorder(probe, blocks, rank, connector, vllm_config)
    if _name(connector) == "SimpleCPUOffloadConnector":
        return SimpleCPUOffloadRecorder(*common, connector.worker_handler.num_cpu_blocks)
    return OffloadingRecorder(*common, connector.connector_worker.spec)


class MultiRecorder(ConnectorRecorder):
    """All of a MultiConnector's connectors save. The first that has a request's KV loads it."""

    def __init__(self, probe: Probe, blocks: BlockTracker, shard: str, recorders: list[ConnectorRecorder]) -> None:
        super().__init__(probe, blocks, shard)
        self._recorders = recorders

    def before_step(self, metadata: Any) -> None:
        for recorder, own in zip(self._recorders, metadata.metadata, strict=True):
            recorder.before_step(own)

    def record_loads(self, metadata: Any) -> None:
        for recorder, own in zip(self._recorders, metadata.metadata, strict=True):
            recorder.record_loads(own)

    def record_saves(self, metadata: Any) -> None:
        for recorder, own in zip(self._recorders, metadata.metadata, strict=True):
            recorder.record_saves(own)

    def offer(self, *arguments: Any) -> None:
        for recorder in self._recorders:
            recorder.offer(*arguments)

    def expect_load(self, load: KVLoad) -> None:
        self._recorders[load.connector].expect_load(load)

    def record_unknown_loads(self) -> None:
        for recorder in self._recorders:
            recorder.record_unknown_loads()

    def finish_load(self, request: int, succeeded: bool) -> None:
        for recorder in self._recorders:
            recorder.finish_load(request, succeeded)

    def cancel_load(self, request: int) -> None:
        for recorder in self._recorders:
            recorder.cancel_load(request)
