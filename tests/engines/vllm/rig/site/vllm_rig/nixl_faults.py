"""Faults in NIXL's transfers. They tell the recorder nothing."""

from vllm_rig.account import around


def stale_push(reader):
    """For this request, prefill pushes the blocks of the request that it finished before."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_scheduler import NixlPushConnectorScheduler

    earlier = []

    @around(NixlPushConnectorScheduler, "build_connector_meta")
    def build(original, self, output):
        metadata = original(self, output)
        for request_id, block_ids in metadata.push_finished_blocks.items():
            if request_id.startswith(reader):
                metadata.push_finished_blocks[request_id] = earlier[-1]
            earlier.append(block_ids)
        return metadata
