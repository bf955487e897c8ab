"""For several stores under a MultiConnector."""

import atexit
import os
import subprocess
import threading
import time
from unittest import mock

import psutil
import torch
from vllm.v1.core.sched.scheduler import Scheduler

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


def slow_collector(reader):
    """It is suspended from the reader's arrival until a second after its end, and then runs in short turns."""
    children = psutil.Process().parent().children()
    [collector] = [child for child in children if "kvforensics.collector" in child.cmdline()]

    def catch_up():
        time.sleep(1)
        for _ in range(40):
            collector.resume()
            time.sleep(0.001)
            collector.suspend()
            time.sleep(0.05)
        collector.resume()

    @around(Scheduler, "add_request")
    def add_request(original, self, request):
        if client(request.request_id) == reader:
            collector.suspend()
        return original(self, request)

    @around(Scheduler, "_free_request")
    def free_request(original, self, request, *args, **kwargs):
        if client(request.request_id) == reader:
            threading.Thread(target=catch_up).start()
        return original(self, request, *args, **kwargs)
