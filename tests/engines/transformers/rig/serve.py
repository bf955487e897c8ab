"""The `transformers` command, with the saboteur that RIG_SABOTEUR names. The engine's process runs this too."""

import json
import os
import runpy
import sys
from functools import partial

import faults
import stand_ins
from transformers.generation.continuous_batching import PagedAttentionCache, model_runner
from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator as Allocator
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager as Manager
from transformers.generation.continuous_batching.scheduler import Scheduler

source, folder = json.loads(os.environ["RIG_SABOTEUR"])
rules = runpy.run_path(source)
sabotage = rules["Saboteur"](folder)
stale = {}
decoding = {}
step = Manager._generation_step
cancel = Scheduler.set_request_cancellation
search = PagedAttentionCache.search_prefix_match
allocate = Allocator.allocate_cache_to_request
read_indices = Allocator.get_read_indices


def stepping(manager):
    active = manager.batch_processor.scheduler.active_requests
    decoding.clear()
    decoding.update({name: state for name, state in active.items() if len(state.generated_tokens) > 1})
    for name, state in decoding.items():
        if left := sabotage.stale_page(name, state.initial_tokens):
            stale[name] = left
        sabotage.running(name, faults._allocator(manager).block_table[name][0])
        if len(decoding) == len(active) and sabotage.strays(name, state.initial_tokens):
            faults.point_padding(manager, name, rules["POSITION"])
        if sabotage.corrupts(name, state.initial_tokens):
            faults._spoil(manager, name, rules["POSITION"])
    step(manager)


def reading(self, request_id, *args):
    own = self.block_table[request_id]
    left = stale.get(request_id, [])
    self.block_table[request_id] = left + own[len(left) :]
    try:
        return read_indices(self, request_id, *args)
    finally:
        self.block_table[request_id] = own


def cancelling(self, request_id):
    sabotage.aborted(request_id)
    cancel(self, request_id)


def searching(self, request_id, prompt_ids):
    _, tokens = sabotage.mistaken_for(request_id, prompt_ids) or (None, [])
    return search(self, request_id, tokens + prompt_ids[len(tokens) :])


def allocating(self, request_id, past_length, query_length):
    for name, state in decoding.items() if not past_length else ():
        to_go = state.max_new_tokens - len(state.generated_tokens)
        if name in self.block_table and sabotage.frees(name, state.initial_tokens, to_go):
            faults.free_in_use(self, name, 1)
    allocate(self, request_id, past_length, query_length)


Manager._generation_step = stepping
Scheduler.set_request_cancellation = cancelling
PagedAttentionCache.search_prefix_match = searching
Allocator.allocate_cache_to_request = allocating
Allocator.get_read_indices = reading
stand_ins.padding()
model_runner.pad_to_pow2 = partial(model_runner.pad_to_pow2, min_value=16)  # so that every decode step is padded

if __name__ == "__main__":
    from transformers.cli.transformers import main

    sys.exit(main())
