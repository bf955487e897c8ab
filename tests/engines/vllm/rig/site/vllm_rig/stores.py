"""The real LMCache on a CPU, and faults in its loads. Only its copy kernel and its CUDA streams are replaced."""

import atexit
import contextlib
import importlib.util
import os
import subprocess
import sys

import torch

from vllm_rig.account import around, client, note


def lmcache(heads_first=False):
    """`heads_first` is for the cache layout that some other connectors ask for."""
    from lmcache import device_ops
    from lmcache.lmcache_native import TransferDirection
    from lmcache.v1.platform.devices.cpu.stub_cpu_device import StubStream

    home = "lmcache.inprocess" if importlib.util.find_spec("lmcache.inprocess") else "lmcache"  # 0.5.7 moved them
    gpu_connector = importlib.import_module(f"{home}.v1.gpu_connector")
    gpu_connectors = importlib.import_module(f"{home}.v1.gpu_connector.gpu_connectors")

    class CpuConnector(gpu_connectors.VLLMPagedMemGPUConnectorV2):
        def _initialize_pointers(self, layers):
            layers = [layer.transpose(1, 2) if heads_first else layer for layer in layers]
            self.device = layers[0].device
            self.engine_kv_format = self.page_buffer_size = self.head_size = self.block_stride_elems = None
            self.block_size = layers[0].shape[1]
            return layers

    def copy(chunk, layers, slots, device, size, direction, layout, block_size, skip_prefix_n_tokens=0, **_):
        """`chunk` is [2, layer, token, bytes], and a layer is [block, token, head, key and value]."""
        slots = slots[skip_prefix_n_tokens:]
        rows = slots // block_size, slots % block_size
        for stored, layer in zip(chunk[:, :, skip_prefix_n_tokens:].permute(1, 2, 0, 3), layers, strict=True):
            if direction == TransferDirection.H2D:
                layer[rows] = stored.reshape(layer[rows].shape)
            else:
                stored.copy_(layer[rows].reshape(stored.shape))

    torch.cuda.Stream = StubStream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    device_ops.multi_layer_kv_transfer = copy
    gpu_connector.CreateGPUConnector = lambda config, metadata, *_, **__: CpuConnector.from_metadata(metadata)


def names_for_lmcache():
    """LMCache 0.5.7.post1 uses three names that vLLM dropped after 0.29.0, and does not serve without them."""
    from vllm.v1 import kv_cache_interface
    from vllm.v1.core.sched.output import CachedRequestData

    def kind(spec):
        assert type(spec) is kv_cache_interface.AttentionSpec, spec  # only for models with one kind of layer
        return kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION

    kv_cache_interface.get_kv_cache_spec_kind = kind
    kv_cache_interface.KVCacheGroup.kv_cache_spec = property(lambda self: next(iter(self.kv_cache_specs.values())))
    CachedRequestData.resumed_req_ids = frozenset()  # as on 0.29.0's newer runner, which resumes a request as a new one


def lmcache_server(chunk):
    """LMCache as a process of its own, as it is: it has a CPU mode."""
    if os.environ.setdefault("RIG_LMCACHE_PARENT", str(os.getpid())) != str(os.getpid()):
        return
    options = f"--host 127.0.0.1 --chunk-size {chunk} --l1-size-gb 0.05 --eviction-policy LRU --disable-observability"
    options += " --supported-transfer-mode engine_driven"
    server = subprocess.Popen([sys.executable, "-m", "lmcache.v1.multiprocess.server", *options.split()])
    atexit.register(server.kill)


def bad_loads(short=(), late=(), wrong_entry=(), failed=()):
    """Each names the requests whose load has that fault in its last chunk. Only a `failed` load says so."""
    from lmcache.v1.cache_engine import LMCacheEngine
    from lmcache.v1.gpu_connector.gpu_connectors import VLLMPagedMemGPUConnectorV2

    from vllm_rig.worker import RigWorker

    loading = []
    delayed = []
    first_chunk = []

    @around(LMCacheEngine, "retrieve")
    def retrieve(original, self, *args, **kwargs):
        loading[:] = [client(kwargs["req_id"])]
        loaded = original(self, *args, **kwargs)
        if loading[0] in failed:
            loaded[-self.config.chunk_size :] = False
        return loaded

    @around(VLLMPagedMemGPUConnectorV2, "batched_to_gpu")
    def batched_to_gpu(original, self, chunks, starts, ends, **kwargs):
        [name] = loading
        chunks = list(chunks)
        first_chunk[:] = first_chunk or [chunks[-1]]
        note("last chunk", request=name, positions=[starts[-1], ends[-1]])
        if name in late:
            delayed.append(lambda: self.to_gpu(chunks[-1], starts[-1], ends[-1], **kwargs))
        if name in wrong_entry:
            chunks[-1] = first_chunk[0]
        count = len(chunks) - (name in (*short, *late, *failed))
        original(self, chunks[:count], starts[:count], ends[:count], **kwargs)

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        with torch.inference_mode():
            while delayed:
                delayed.pop()()
        return original(self, output)


def mooncake():
    """Its store is real, over TCP."""

    class Event:
        def record(self):
            pass

        def synchronize(self):
            pass

    torch.cuda.Event = Event


def swapped_pages(reader):
    """Mooncake's store loads the reader's first two pages into each other's place."""
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import KVCacheStoreRecvingThread

    @around(KVCacheStoreRecvingThread, "_load_request")
    def load_request(original, self, load):
        if client(load.req_id) == reader:
            [(first, second, *rest)] = load.block_ids
            load.block_ids = ([second, first, *rest],)
        return original(self, load)
