"""Faults in what the kernels of a cache that pools tokens are given. Each acts on one request, which runs alone."""

import json
from pathlib import Path

import torch
from sglang.srt.managers.scheduler import Scheduler

_running = []
_slots = {}  # by request, its row of `req_to_token` as of its last step
_last_occupants = {}  # by request, who had its row before it


def _follow_requests():
    run_batch = Scheduler.run_batch
    occupants = {}

    def following(self, batch, *rest):
        _running[:] = [request.rid for request in batch.reqs]
        for request in batch.reqs:
            row = request.kv.req_pool_idx
            _last_occupants.setdefault(request.rid, occupants.get(row))
            occupants[row] = request.rid
            _slots[request.rid] = self.req_to_token_pool.req_to_token[row].clone()
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = following


def _after(owner, method, change):
    original = getattr(owner, method)

    def changed(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        change(self, *args)
        return result

    setattr(owner, method, changed)


def compressed(path):
    """Readers get something of a-other's. b-tail leaves tokens out of its ring, and `path` says whose that was."""
    from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

    def change(backend, batch):
        if backend.is_draft_runner or len(_running) != 1 or "a-other" not in _slots:
            return
        metadata = backend.forward_metadata
        core = metadata.core_attn_metadata
        cache = backend.token_to_kv_pool
        other = _slots["a-other"]
        is_prefill = batch.forward_mode.is_extend_without_speculative()
        match _running[0]:
            case "b-keys" if not is_prefill:
                metadata.indexer_metadata.page_table[:, 0] = other[0] // 256
            case "b-entry" if is_prefill:
                core.c128_page_indices[:, 1] = other[128] // 128
            case "b-window" if not is_prefill:
                columns = (core.positions_casual - 250).clamp(0, 127).long()
                slot = int(cache.full_to_swa_index_mapping[other[250]])
                core.swa_page_indices[torch.arange(len(columns)), columns] = slot
            case "b-overlap" if is_prefill:
                ring = cache.get_ring_size(4)
                swa_page = cache.full_to_swa_index_mapping[other[0]] // 256
                metadata.c4_compress_metadata.plan_c.view(torch.int32)[0, 2] = (swa_page + 1) * ring // 4 - 1
            case "b-tail" if is_prefill:
                metadata.c128_compress_metadata.plan_w.view(torch.int32)[1:4] = -1
                Path(path).write_text(json.dumps(_last_occupants["b-tail"]))
            case "b-stray" if is_prefill:
                core.c4_out_loc[3] = other[7] // 4

    _follow_requests()
    _after(DeepseekV4AttnBackend, "init_forward_metadata_in_graph", change)


def pooled(path):
    """The same faults, where a pooled indexer has them."""
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

    def change(backend, layer_id, batch):
        if not backend.is_target or len(_running) != 1 or "a-other" not in _slots:
            return
        metadata = backend.forward_metadata
        plan = metadata.kpool_extend_plan
        other = _slots["a-other"]
        match _running[0]:
            case "b-keys" if not plan:
                metadata.pooled_real_page_table[:, 0] = other[0] // 256
            case "b-entry" if plan:
                plan.ragged_concat_page_table[0] = other[0] // 256
            case "b-tail" if plan:
                plan.tails.n_write.zero_()
                Path(path).write_text(json.dumps(_last_occupants["b-tail"]))
            case "b-stray" if plan:
                plan.writes.write_loc[0] = other[7] // 4

    _follow_requests()
    _after(DeepseekSparseAttnBackend, "get_indexer_metadata", change)
