"""For several stores under a MultiConnector."""

import atexit
import os
import subprocess
from unittest import mock

import torch

from vllm_rig import faults, stand_ins
from vllm_rig.account import around, client, note


def lookups():
    """Notes each store's own answer, which the guard may yet decline. A request named after a store loads from it."""
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    def watch(connector):
        @around(connector, "get_num_new_matched_tokens")
        def look_up(original, request, num_computed_tokens):
            name = client(request.request_id)
            store = type(connector).__name__
            is_passed_over = "Connector" in name and name.partition("-")[0] != store
            if is_passed_over and store == "MooncakeStoreConnector":
                return 0, False  # on 0.29.0, it fails if it has a hit and another store loads asynchronously
            count, is_async = original(request, num_computed_tokens)
            if count and count > 0:  # ExampleConnector's is negative if the prefix cache has more
                note("stored", request=name, store=store, tokens=count)
            return (0, False) if count and is_passed_over else (count, is_async)

    @around(MultiConnector, "__init__")
    def init(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        for connector in self._connectors:
            watch(connector)


def wrong_hits(readers, writer):
    for reader in readers:
        faults.wrong_hit(reader, writer)


def tiers():
    """Offloading with further tiers. They are real."""
    stand_ins.offloading()

    def change():
        from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

        def get_worker(self, kv_caches):
            with mock.patch.object(torch.Tensor, "is_xpu", True):  # 0.29.0 asserts that the cache is on a device
                return self.create_worker(kv_caches)

        TieringOffloadingSpec.get_worker = get_worker
        torch.accelerator.current_device_index = lambda: 0

    stand_ins._in_workers(change)


def mooncake_master(program):
    if os.environ.setdefault("RIG_MOONCAKE_PARENT", str(os.getpid())) == str(os.getpid()):
        atexit.register(subprocess.Popen([program]).kill)
