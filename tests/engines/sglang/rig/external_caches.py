"""Stores behind SGLang's own external caches, kept in memory, and the host tier's kernels."""

import functools
import os
import sys
import types

import stand_ins
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker


def host_tier_kernels():
    """The default `kernel` backend, between the device's layers and the host's `page_first` layout."""
    from sglang.srt.mem_cache.pool_host import mha

    layers = {}  # by address, which is how the kernel is given them
    back_up = mha.MHATokenToKVPoolHost.backup_from_device_all_layer

    def backing_up(self, *args, **kwargs):
        layers.update({layer.data_ptr(): layer for layer in self.device_k_buffers + self.device_v_buffers})
        return back_up(self, *args, **kwargs)

    def to_host(src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices, **_):
        for addresses, target in ((src_k_layers, dst_k), (src_v_layers, dst_v)):
            target[dst_indices] = torch.stack([layers[address][src_indices] for address in addresses.tolist()], 1)

    def to_device(src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id, **_):
        dst_k[dst_indices] = src_k[src_indices, layer_id]
        dst_v[dst_indices] = src_v[src_indices, layer_id]

    stand_ins.host_tier()
    mha.MHATokenToKVPoolHost.backup_from_device_all_layer = backing_up
    mha.transfer_kv_all_layer_lf_pf = to_host
    mha.transfer_kv_per_layer_pf_lf = to_device


def _read(cache, slots):
    return torch.stack([layer[slots] for layer in cache.k_buffer + cache.v_buffer])


def _write(cache, slots, kv):
    for layer, values in zip(cache.k_buffer + cache.v_buffer, kv, strict=True):
        layer[slots] = values


def _note_save(rid):
    with open(os.environ["RIG_SAVES"], "a") as note:
        print(rid, file=note)


class Linker(UnifiedCacheLinker):
    """A plug-in for `--unified-cache-external-linker-backend dynamic`. A request's id says how its load goes wrong."""

    def __init__(self, server_args, params, **_):
        self._cache = params.token_to_kv_pool_allocator.get_kvcache()
        self._page_size = params.page_size
        self._pages = {}
        self._queued = []
        self._late = []
        self._offloads = 0
        self._rid = None  # the tests send one request at a time
        self.pools = {PoolName.KV: self._cache}
        self.layer_done_counter = LayerWiseLoadCounter(self._cache.layer_num)

    def lookup(self, rid, transfers):
        self._rid = rid
        keys = transfers[0].keys
        return [count for count in range(1, len(keys) + 1) if self._pages.keys() >= set(keys[:count])]

    def load(self, rid, transfers):
        self._queued.append((rid, transfers[0]))
        return True

    def start_layer_wise_loading(self):
        if not self._queued:
            return -1
        index = self.layer_done_counter.update_producer()
        queued, self._queued = self._queued, []
        for rid, transfer in queued:
            if rid == "b-failed":
                self.layer_done_counter.fail(index, OSError("the store is down"))
                return index
            keys = list(self._pages) if rid == "b-wrong" else transfer.keys  # the oldest are another prompt's
            pages = zip(transfer.device_indices.split(self._page_size), keys, strict=False)
            copies = [functools.partial(_write, self._cache, slots, self._pages[key]) for slots, key in pages]
            if rid == "b-late":
                self._late = copies
                continue
            for copy in copies[:-1] if rid == "b-short" else copies:
                copy()
        for layer in range(self._cache.layer_num):
            self.layer_done_counter.complete(index, layer)
        return index

    def finish_layer_wise_loading(self, counter_index):
        while self._late:
            self._late.pop()()
        return self.layer_done_counter.finish(counter_index)

    def cancel_queued_load(self, rid):
        self._queued = [load for load in self._queued if load[0] != rid]
        return True

    def offload(self, transfers, session_id=None):
        for transfer in transfers:
            for slots, key in zip(transfer.device_indices.split(self._page_size), transfer.keys, strict=True):
                self._pages.setdefault(key, _read(self._cache, slots))
        _note_save(self._rid)
        self._offloads += 1
        return True

    def num_completed_offloads(self):
        return self._offloads

    def pop_completed_offload(self):
        self._offloads -= 1
        return True

    def reset(self):
        self.layer_done_counter.reset()

    def close(self):
        self._pages.clear()


class _FlexKVConnector:
    """Like FlexKV, it is given only token ids as a key."""

    enable_layerwise = False

    def __init__(self, kvcache, **_):
        self._cache = kvcache
        self._slots = {}  # by prefix, the KV of its last token
        self._found = {}

    def lookup_kv(self, token_ids, token_mask, handle):
        prefixes = [tuple(token_ids[: position + 1]) for position in token_mask.nonzero().flatten().tolist()]
        self._found[handle] = [self._slots[prefix] for prefix in prefixes if prefix in self._slots]
        return 0, len(self._found[handle])

    def retrieve_kv(self, handle, slot_mapping):
        _write(self._cache, slot_mapping, torch.stack(self._found.pop(handle)[: len(slot_mapping)], 1))
        return len(slot_mapping)

    def store_kv(self, handle, token_ids, kv_indices):
        for position, kv in enumerate(_read(self._cache, kv_indices.long()).unbind(1)):
            self._slots.setdefault(tuple(token_ids[: position + 1]), kv)
        _note_save(handle.rid)
        return -1  # nothing is left in flight

    def check_completed_stores(self):
        return []

    def check_prefetch_progress(self, handle):
        return True

    def __getattr__(self, name):
        """The other methods wait for, or cancel, what is in flight."""
        return lambda *args, **kwargs: None


def flexkv():
    """SGLang's `FlexKVRadixCache`, with a stand-in for the connector to the FlexKV library."""
    name = "sglang.srt.mem_cache.storage.flexkv.flexkv_connector"
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].FlexKVConnector = _FlexKVConnector
    stand_ins.streams()
    torch.cuda.Stream = lambda: types.SimpleNamespace(synchronize=lambda: None)
    torch.cuda.stream = torch.cpu.stream


def wrong_lookup(reader, tokens):
    """LMCache is asked about other tokens than the reader's."""
    from lmcache.integration.sglang.unified_lmcache_mp_connector import UnifiedLMCacheMPConnector as Connector

    look_up = Connector.submit_lookup

    def mistaken(self, request_id, token_ids, **options):
        return look_up(self, request_id, tokens[: len(token_ids)] if request_id == reader else token_ids, **options)

    Connector.submit_lookup = mistaken
