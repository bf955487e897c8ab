"""Faults for requests whose ids have a certain word, so that one server shows many. They tell the recorder nothing."""

import re

import torch
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_rig.account import around, client, note
from vllm_rig.faults import _start_row_with
from vllm_rig.worker import RigWorker


def wrong_hits(writer="writer", readers="misled"):
    """A reader's first key is entered for the writer's first block, and stays there. Both are patterns of ids."""
    firsts = []

    @around(KVCacheManager, "free")
    def free(original, self, request):
        if re.search(writer, request.request_id):
            firsts.append(self.get_blocks(request.request_id).blocks[0][0])
        return original(self, request)

    @around(KVCacheManager, "get_computed_blocks")
    def look_up(original, self, request, *args, **kwargs):
        if re.search(readers, request.request_id):
            key = make_block_hash_with_group_id(request.block_hashes[0], 0)
            self.block_pool.cached_block_hash_to_block.insert(key, firsts[-1])
        return original(self, request, *args, **kwargs)


def stale_rows(after):
    """Once a "stale" request has so many tokens, its row starts with the first block of the "writer".

    Of several samples, only the first is harmed.
    """
    firsts = []

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        firsts.extend(each.block_ids[0][:1] for each in output.scheduled_new_reqs if "writer" in each.req_id)
        running = output.scheduled_cached_reqs
        for name, generated in zip(running.req_ids, running.num_output_tokens, strict=True):
            if "stale" in name and generated >= after and not name.startswith("1_"):
                with torch.inference_mode():
                    _start_row_with(self, name, firsts[-1])
        return original(self, output)


def endings():
    """Not a fault: notes how the scheduler ended each request."""

    @around(Scheduler, "_free_request")
    def free_request(original, self, request, *args, **kwargs):
        note(request.status.name, request=client(request.request_id))
        return original(self, request, *args, **kwargs)
