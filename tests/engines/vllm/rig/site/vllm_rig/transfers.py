"""Mooncake's real transfer engine on a CPU, over TCP."""

import torch

from vllm_rig.account import around, client, note


def mooncake():
    """Its worker asks for the current GPU. Notes each request for which prefill's worker is given blocks to send."""
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnectorWorker

    torch.accelerator.current_device_index = lambda: 0

    @around(MooncakeConnectorWorker, "start_load_kv")
    def start_load_kv(original, self, metadata):
        for request_id, (_, block_ids) in metadata.reqs_to_send.items():
            if any(block_ids):
                note("offered", request=client(request_id))
        return original(self, metadata)
