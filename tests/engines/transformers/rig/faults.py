"""Faults planted in the engine. Each changes what the engine does, and tells nobody."""

import os
import runpy
import signal
import time
from functools import partial

import torch
from transformers.generation.continuous_batching import PagedAttentionCache, model_runner
from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator as Allocator
from transformers.generation.continuous_batching.cache_allocators import cache_allocator


def _allocator(manager):
    return manager.batch_processor.cache.cache_allocators["full_attention"]


def _at_step(manager, step, action):
    """Act once, between two steps."""
    generation_step = manager._generation_step

    def stepping():
        if manager.current_batch == step:
            action()
        generation_step()

    manager._generation_step = stepping


def _while_decoding(manager, request, action):
    """Act once, before the step that feeds back the request's second token."""
    generation_step = manager._generation_step

    def stepping():
        state = manager.batch_processor.scheduler.active_requests.get(request)
        if state is not None and len(state.generated_tokens) == 2:
            action()
        generation_step()

    manager._generation_step = stepping


def stale_row(manager, writer, reader, pages, from_position=0):
    """The kernel's table for the reader starts with the writer's pages. The scheduler's table is right."""
    left = []

    def with_stale_pages(method):
        def stale(self, request_id, past_length, *args):
            own = self.block_table[request_id]
            if request_id == writer:
                left[:] = own[:pages]
            if request_id == reader and past_length >= from_position:
                self.block_table[request_id] = left + own[pages:]
            try:
                return method(self, request_id, past_length, *args)
            finally:
                self.block_table[request_id] = own

        return stale

    Allocator.get_read_indices = with_stale_pages(Allocator.get_read_indices)
    Allocator.fill_block_table = with_stale_pages(Allocator.fill_block_table)


def other_table(manager, reader):
    """For one step, the kernel gets another tensor, in which the second row starts with the first row's page."""

    def arm():
        inputs = manager.batch_processor.inputs_and_outputs

        def once(**options):
            del inputs.get_model_kwargs
            batch_data = inputs.get_model_kwargs(**options)
            table = batch_data["block_table"].clone()
            table[0, 1, 0] = table[0, 0, 0]
            batch_data["block_table"] = table
            return batch_data

        inputs.get_model_kwargs = once

    _while_decoding(manager, reader, arm)


def unfilled(manager, reader, start, stop):
    """Some of the reader's writes never land."""
    write_indices = Allocator.get_write_indices

    def lossy(self, request_id, past_length, query_length):
        indices = enumerate(write_indices(self, request_id, past_length, query_length), past_length)
        return [self.write_trash_index if request_id == reader and start <= at < stop else each for at, each in indices]

    Allocator.get_write_indices = lossy


def short_key(manager, tokens):
    """The prefix cache's key covers only the first few tokens of a page."""
    block_hash = cache_allocator.compute_block_hash
    cache_allocator.compute_block_hash = lambda parent, page: block_hash(parent, page[:tokens])


def wrong_hit(manager, reader, tokens):
    """The prefix cache is asked about other tokens than the reader's."""
    search = PagedAttentionCache.search_prefix_match

    def mistaken(self, request_id, prompt_ids):
        return search(self, request_id, tokens + prompt_ids[len(tokens) :] if request_id == reader else prompt_ids)

    PagedAttentionCache.search_prefix_match = mistaken


def point_padding(manager, reader, position):
    """A token of padding has one of the reader's slots in place of the trash."""
    inputs = manager.batch_processor.inputs_and_outputs
    [index] = _allocator(manager).get_write_indices(reader, position, 1)
    inputs.write_index_storage[0, inputs.true_write_sizes[0]] = index


def stray_write(manager, reader, position):
    # A batch of one would otherwise get no padding.
    model_runner.pad_to_pow2 = partial(model_runner.pad_to_pow2, min_value=2)
    _while_decoding(manager, reader, lambda: point_padding(manager, reader, position))


def free_in_use(allocator, reader, page):
    free = allocator.pool._free_blocks[allocator.index]
    others = free.pop_leaves(len(free))
    allocator.pool.free_blocks(allocator.index, [allocator.block_table[reader][page]])
    free.add_leaves(others)


def double_free(manager, reader, writer, page):
    """A page that the reader holds is freed, and is the next to be handed out, to the writer."""
    allocate = Allocator.allocate_cache_to_request

    def allocating(self, request_id, past_length, query_length):
        if request_id == writer and not past_length:
            free_in_use(self, reader, page)
        allocate(self, request_id, past_length, query_length)

    Allocator.allocate_cache_to_request = allocating


def freed_twice(manager, request):
    free_blocks = Allocator.free_blocks

    def twice(self, request_id, no_cache=False):
        blocks = list(self.block_table.get(request_id, ()))
        free_blocks(self, request_id, no_cache)
        if request_id == request:
            self.pool.free_blocks(self.index, blocks)

    Allocator.free_blocks = twice


def copied_page(manager, step, writer, writer_page, reader, reader_page):
    def copy():
        tables = _allocator(manager).block_table
        pages = _allocator(manager)._copy_view
        pages[tables[reader][reader_page]] = pages[tables[writer][writer_page]].clone()

    _at_step(manager, step, copy)


def _spoil(manager, reader, position):
    allocator = _allocator(manager)
    [index] = allocator.get_write_indices(reader, position, 1)
    _, values = allocator._kv_token_views[allocator.layer_indices[-1]]
    values[index, -1, -1] = 1234.5


def corrupt_bytes(manager, reader, position):
    _while_decoding(manager, reader, lambda: _spoil(manager, reader, position))


def corrupt_bytes_at_step(manager, step, reader, position):
    _at_step(manager, step, lambda: _spoil(manager, reader, position))


def killed(manager, step):
    _at_step(manager, step, lambda: os.kill(os.getpid(), signal.SIGKILL))


def held_up(manager, step, flag):
    """Create a file, and wait until the test removes it."""

    def wait():
        with open(flag, "w"):
            pass
        while os.path.exists(flag):
            time.sleep(0.02)

    _at_step(manager, step, wait)


def crashing_step(manager, step):
    def fail(*args, **kwargs):
        raise RuntimeError("a secret in an error message")

    _at_step(manager, step, lambda: setattr(manager.model, "forward", fail))


def weight_update(manager, step):
    """Legal: the weights change during a pause, with the cache's memory released, and the cache is kept."""
    import threading

    import torch

    def update():
        with manager.pause(release_memory=True), torch.no_grad():
            manager.model.lm_head.weight.mul_(1.01)

    def start():
        threading.Thread(target=update).start()
        while not manager.background_thread_status.is_pause_requested():
            time.sleep(0.001)

    _at_step(manager, step, start)


def unreadable_inputs(manager, step):
    """Harmless to the engine: after one forward pass, its inputs are gone."""

    def arm():
        runner = manager.batch_processor.model_runner
        forward = runner._forward_process_and_sample

        def once(model, batch_data, *args, **kwargs):
            del runner._forward_process_and_sample
            forward(model, batch_data, *args, **kwargs)
            batch_data.clear()

        runner._forward_process_and_sample = once

    _at_step(manager, step, arm)


def operator(manager, source, **plan):
    acting = runpy.run_path(source)["Operator"](**plan)
    generation_step = manager._generation_step

    def view(name):
        allocator = _allocator(manager)
        page = _allocator(manager).tokens_per_page
        blocks = torch.tensor(allocator.block_table[name])[:, None]
        indices = (blocks * allocator.block_physical_stride + torch.arange(page)).flatten()
        kv = [part[indices].flatten(1) for pair in allocator._kv_token_views.values() for part in pair]
        return (blocks * page + torch.arange(page)).flatten(), torch.cat(kv, 1)

    def stepping():
        generation_step()
        acting.stepped(
            [each.state.request_id for each in manager.batch_processor.inputs_and_outputs.requests_in_batch], view
        )

    manager._generation_step = stepping


def broken_hooks(manager, source, path):
    _at_step(manager, 1, partial(runpy.run_path(source)["break_hooks"], path))
