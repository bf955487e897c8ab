"""Each changes what the engine does, and tells the recorder nothing."""

import runpy

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_rig.account import around, client
from vllm_rig.worker import RigWorker

PAGE = 16


def _while_decoding(reader, change, after=0):
    """Call `change(worker, engine's id, tables by client's id)` before one step, once so many tokens are generated."""
    tables = {}
    pending = [change]

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        tables.update({client(each.req_id): each.block_ids for each in output.scheduled_new_reqs})
        running = output.scheduled_cached_reqs
        for name, generated in zip(running.req_ids, running.num_output_tokens, strict=True):
            if client(name) == reader and generated > after and pending:
                with torch.inference_mode():
                    pending.pop()(self, name, tables)
        return original(self, output)


def _start_row_with(worker, name, blocks, group=0):
    """In the worker's own table. The scheduler's is right."""
    runner = worker.model_runner
    stale = torch.tensor(blocks)
    pages = len(blocks)
    if hasattr(runner, "req_states"):
        runner.block_tables.block_tables[group].gpu[runner.req_states.req_id_to_index[name], :pages] = stale
    else:
        row = runner.input_batch.req_id_to_index[name]
        runner.input_batch.block_table[group].block_table.cpu[row, :pages] = stale


def _write_astray(worker, blocks, position):
    """A dummy run whose slot mapping has a live slot left in it."""

    def leave_slot(*inputs):
        for slots in get_forward_context().slot_mapping.values():
            slots[0] = blocks[position // PAGE] * PAGE + position % PAGE

    with worker.get_model().register_forward_pre_hook(leave_slot):
        worker.model_runner._dummy_run(1, uniform_decode=True, force_attention=True)


def _spoil(worker, blocks, position):
    worker.model_runner.kv_caches[-1][blocks[position // PAGE], 0, position % PAGE, 0] += 1


def _free_in_use(manager, name, page):
    block = manager.get_blocks(name).blocks[0][page]
    manager.block_pool._maybe_evict_cached_block(block)  # or it would wait its turn at the tail
    manager.block_pool.free_blocks([block])


def stale_row(reader, writer, pages, group=0):
    _while_decoding(
        reader, lambda worker, name, tables: _start_row_with(worker, name, tables[writer][group][:pages], group)
    )


def stray_write(reader, position):
    _while_decoding(reader, lambda worker, name, tables: _write_astray(worker, tables[reader][0], position), after=2)


def stray_state(reader):
    """A dummy run whose block table has a live request's recurrent state left in it."""

    def change(worker, name, tables):
        def leave_slot(*inputs):
            for metadata in get_forward_context().attn_metadata.values():
                if hasattr(metadata, "state_indices_tensor_d"):
                    metadata.state_indices_tensor_d[0] = tables[reader][0][0]

        with worker.get_model().register_forward_pre_hook(leave_slot):
            worker.execute_dummy_batch()

    _while_decoding(reader, change, after=2)


def corrupt_bytes(reader, position):
    _while_decoding(reader, lambda worker, name, tables: _spoil(worker, tables[reader][0], position), after=2)


def wrong_hit(reader, writer):
    """The reader's first key is entered for the writer's first block."""
    firsts = {}

    @around(KVCacheManager, "free")
    def free(original, self, request):
        if client(request.request_id) == writer:  # another may have no block
            firsts[writer] = self.get_blocks(request.request_id).blocks[0][0]
        return original(self, request)

    @around(KVCacheManager, "get_computed_blocks")
    def look_up(original, self, request, *args, **kwargs):
        if client(request.request_id) == reader and firsts:  # another replica has not served the writer
            key = make_block_hash_with_group_id(request.block_hashes[0], 0)
            self.block_pool.cached_block_hash_to_block.insert(key, firsts[writer])
        return original(self, request, *args, **kwargs)


def seed_changes_kv():
    """Like a new feature whose field is missing from the cache key: a request's `seed` reverses its embeddings."""

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        if all(each.sampling_params.seed is None for each in output.scheduled_new_reqs):
            return original(self, output)
        with self.get_model().model.embed_tokens.register_forward_hook(lambda module, inputs, rows: rows.flip(-1)):
            return original(self, output)


def entries_outlive_blocks():
    """A block that is allocated anew forgets its key, but the cache keeps its entry."""
    BlockPool._maybe_evict_cached_block = lambda self, block: block.reset_hash()


def double_free(reader, writer, page):
    """A reference is dropped once too often, so a block that is in use heads the free list."""

    @around(Scheduler, "add_request")
    def add_request(original, self, request):
        if client(request.request_id) == writer:
            [name] = [name for name in self.requests if client(name) == reader]
            _free_in_use(self.kv_cache_manager, name, page)
        return original(self, request)


def moved_hook():
    """As in a later release, a parameter has another name."""
    original = BlockPool.touch
    BlockPool.touch = lambda self, hits: original(self, hits)


def short_transfer():
    """A decode instance fetches only its first block of each request, and is told that all is well."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata

    @around(NixlConnectorMetadata, "add_new_req_to_recv")
    def add(original, self, request_id, local_block_ids, kv_transfer_params, *args, **kwargs):
        if "short" in request_id:
            local_block_ids = [group[:1] for group in local_block_ids]
            remote = [group[:1] for group in kv_transfer_params["remote_block_ids"]]
            kv_transfer_params = kv_transfer_params | {"remote_block_ids": remote}
        return original(self, request_id, local_block_ids, kv_transfer_params, *args, **kwargs)


def operator(source, **plan):
    """For a worker in the scheduler's process."""
    acting = runpy.run_path(source)["Operator"](**plan)
    blocks = {}

    @around(Scheduler, "schedule")
    def schedule(original, self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        blocks.update(
            {client(name): self.kv_cache_manager.get_block_ids(name)[0] for name in output.num_scheduled_tokens}
        )
        return output

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        def view(name):
            slots = (torch.tensor(blocks[name])[:, None] * PAGE + torch.arange(PAGE)).flatten()
            layers = [cache[slots // PAGE, :, slots % PAGE].flatten(1) for cache in self.model_runner.kv_caches]
            return slots, torch.cat(layers, 1)

        result = original(self, output)
        acting.stepped([client(name) for name in output.num_scheduled_tokens], view)
        return result


def saboteur(source, folder):
    """For a worker in the scheduler's process."""
    rules = runpy.run_path(source)
    sabotage = rules["Saboteur"](folder)
    position = rules["POSITION"]
    known = {}
    hashes = {}

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        known.update({each.req_id: (each.prompt_token_ids, each.block_ids[0]) for each in output.scheduled_new_reqs})
        running = output.scheduled_cached_reqs
        for name, generated in zip(running.req_ids, running.num_output_tokens, strict=True):
            prompt, blocks = known[name]
            with torch.inference_mode():
                if generated and (left := sabotage.stale_page(name, prompt)):
                    _start_row_with(self, name, left)
                if generated:
                    sabotage.running(name, blocks[0])
                if generated and sabotage.strays(name, prompt):
                    _write_astray(self, blocks, position)
                if generated and sabotage.corrupts(name, prompt):
                    _spoil(self, blocks, position)
        return original(self, output)

    @around(Scheduler, "finish_requests")
    def finish_requests(original, self, request_ids, *args, **kwargs):
        for name in request_ids or ():
            sabotage.aborted(name)
        return original(self, request_ids, *args, **kwargs)

    @around(KVCacheManager, "get_computed_blocks")
    def look_up(original, self, request, *args, **kwargs):
        own = request.block_hashes
        hashes[request.request_id] = own
        if other := sabotage.mistaken_for(request.request_id, request.prompt_token_ids):
            pages = len(other[1]) // PAGE
            request.block_hashes = hashes[other[0]][:pages] + own[pages:]
        try:
            return original(self, request, *args, **kwargs)
        finally:
            request.block_hashes = own

    @around(Scheduler, "add_request")
    def add_request(original, self, request):
        for each in (each for each in self.running if each.num_output_tokens):
            if sabotage.frees(each.request_id, each.prompt_token_ids, each.max_tokens - each.num_output_tokens):
                _free_in_use(self.kv_cache_manager, each.request_id, 1)
        return original(self, request)
