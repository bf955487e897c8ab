"""Faults that change what the engine does and tell nobody, and the tests' own view of the KV."""

import hashlib
import json
import os
import runpy
import time
from collections import Counter

import torch
from sglang.srt.managers.scheduler import Req, Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner

_decode_steps = Counter()


def _around_forward(wrapper):
    original = ModelRunner._forward_raw
    ModelRunner._forward_raw = lambda self, batch, *rest: wrapper(self, batch, lambda: original(self, batch, *rest))


def log_bytes(path):
    """For each step and request, a hash of the KV at every position of its table, and which it has just written."""

    def forward(runner, batch, run):
        result = run()
        cache = runner.token_to_kv_pool
        counts = [1] * batch.batch_size if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        with open(path, "a") as log:
            for name, row, length, count in zip(
                batch.rids, batch.req_pool_indices, batch.seq_lens, counts, strict=True
            ):
                slots = runner.req_to_token_pool.req_to_token[row, :length].long()
                parts = getattr(cache, "kv_buffer", None) or cache.k_buffer + cache.v_buffer
                kv = torch.cat([part[slots].flatten(1).view(torch.uint8) for part in parts], 1).numpy()
                hashes = [hashlib.md5(each.tobytes()).hexdigest() if each.any() else None for each in kv]
                print(json.dumps({"request": name, "table": hashes, "written": count}), file=log)
        return result

    _around_forward(forward)


def log_prefills(path):
    """For each prefill step and request, the positions computed, and how many there are to compute in all."""
    run_batch = Scheduler.run_batch

    def logging(self, batch, *rest):
        with open(path, "a") as log:
            for each in batch.reqs if batch.forward_mode.is_extend() else ():
                span = {
                    "start": each.prefix_len,
                    "stop": each.extend_end,
                    "length": len(each.full_untruncated_fill_ids),
                }
                print(json.dumps({"request": each.rid, **span}), file=log)
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = logging


def slow_steps(seconds):
    _around_forward(lambda runner, batch, run: time.sleep(seconds) or run())


def held_transfers(flag):
    """Create a file before each copy, and wait until the test removes it."""
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager

    send = MooncakeKVManager.send_kvcache

    def held(*args, **kwargs):
        with open(flag, "w"):
            pass
        while os.path.exists(flag):
            time.sleep(0.01)
        return send(*args, **kwargs)

    MooncakeKVManager.send_kvcache = held


def stale_entries(pairs):
    """Each pair is a reader, a writer and positions. In decode steps the reader's row has the writer's slots there."""
    rows = {}
    run_batch = Scheduler.run_batch

    def stale(self, batch, *rest):
        table = self.req_to_token_pool.req_to_token
        repairs = []
        for request in batch.reqs:
            row = table[request.kv.req_pool_idx]
            rows[request.rid] = row.clone()
            for reader, writer, start, stop in pairs:
                if request.rid == reader and batch.forward_mode.is_decode():
                    repairs.append((row[start:stop], row[start:stop].clone()))
                    row[start:stop] = rows[writer][start:stop]
        result = run_batch(self, batch, *rest)
        for entries, own in repairs:
            entries.copy_(own)
        return result

    Scheduler.run_batch = stale


def double_free(request, position):
    """One of a running request's pages is freed, and is the next to be handed out. It is freed again at its end."""
    run_batch = Scheduler.run_batch
    done = []

    def freeing(self, batch, *rest):
        for each in batch.reqs:
            if each.rid == request and batch.forward_mode.is_decode() and not done:
                done.append(self.req_to_token_pool.req_to_token[each.kv.req_pool_idx, position : position + 1].long())
        return run_batch(self, batch, *rest)

    admit = Scheduler._add_request_to_queue

    def admitting(self, req, *rest, **options):
        if len(done) == 1:
            allocator = self.token_to_kv_pool_allocator
            allocator.free_pages = torch.cat([done[0] // allocator.page_size, allocator.free_pages])
            done.append(None)
        return admit(self, req, *rest, **options)

    Scheduler.run_batch = freeing
    Scheduler._add_request_to_queue = admitting
    # The engine would otherwise stop at its next idle moment, with one page too many.
    Scheduler.on_idle = lambda self: time.sleep(0.005)


def wrong_hit(reader, tokens):
    """The prefix cache is asked about other tokens than the reader's."""
    match = Req.init_next_round_input

    def mistaken(self, *args, **kwargs):
        if self.rid != reader or not (args or kwargs):
            return match(self, *args, **kwargs)
        own = self.origin_input_ids
        self.origin_input_ids = own[:]
        for position, token in enumerate(tokens):
            self.origin_input_ids[position] = token
        match(self, *args, **kwargs)
        self.origin_input_ids = own
        self.full_untruncated_fill_ids[: len(tokens)] = own[: len(tokens)]

    Req.init_next_round_input = mistaken


def _slot_in_second_decode_step(runner, batch, request, position):
    """The slot of the request's position, if this is that step."""
    if batch.rids != [request] or not batch.forward_mode.is_decode():
        return None
    _decode_steps[request] += 1
    row = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[0]]
    return int(row[position]) if _decode_steps[request] == 2 else None


def stray_write(reader, position):
    """A graph's row of padding has one of the reader's slots in place of the null slot."""
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    load_batch = DecodeCudaGraphRunner.load_batch

    def loading(self, batch, *rest):
        load_batch(self, batch, *rest)
        if slot := _slot_in_second_decode_step(self.model_runner, batch, reader, position):
            self.buffers.out_cache_loc[batch.batch_size] = slot

    DecodeCudaGraphRunner.load_batch = loading


def corrupt_bytes(reader, position):
    def forward(runner, batch, run):
        if slot := _slot_in_second_decode_step(runner, batch, reader, position):
            runner.token_to_kv_pool.v_buffer[-1][slot, -1, -1] = 1234.5
        return run()

    _around_forward(forward)


def renamed_parameter():
    """Harmless to the engine, which passes it by position."""
    admit = Scheduler._add_request_to_queue
    Scheduler._add_request_to_queue = lambda self, request, *rest, **options: admit(self, request, *rest, **options)


def stale_window(start, stop):
    """In b-fault's decode steps, some of its slots map to a-fault's slots of the sliding-window pool."""
    left = []
    run_batch = Scheduler.run_batch

    def stale(self, batch, *rest):
        mapping = self.token_to_kv_pool_allocator.full_to_swa_index_mapping
        request = batch.reqs[0]
        if not batch.forward_mode.is_decode() or not request.rid.endswith("-fault"):
            return run_batch(self, batch, *rest)
        slots = self.req_to_token_pool.req_to_token[request.kv.req_pool_idx, start:stop].long()
        own = mapping[slots]
        left[:] = left or [own]
        mapping[slots] = left[0]
        result = run_batch(self, batch, *rest)
        mapping[slots] = own
        return result

    Scheduler.run_batch = stale


def uncleared_state():
    """b-fault is given the slot of a-fault's recurrent state, and that is not cleared."""
    from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator

    left = []
    run_batch = Scheduler.run_batch
    alloc = MambaSlotAllocator._do_alloc

    def running(self, batch, *rest):
        if batch.reqs[0].rid == "a-fault" and batch.reqs[0].kv.holds_mamba:
            left[:] = [batch.reqs[0].kv.mamba_pool_idx.item()]
        if batch.reqs[0].rid == "b-fault":
            batch.mamba_clear_indices = None
        return run_batch(self, batch, *rest)

    def allocating(self, count):
        if left and left[0] in self.free_slots:
            self.free_slots = self.free_slots[(self.free_slots != left[0]).int().argsort(stable=True)]
        return alloc(self, count)

    Scheduler.run_batch = running
    MambaSlotAllocator._do_alloc = allocating


def skipped_move(path):
    """b-fault's accepted drafts stay where the tree had them. Notes the positions that the first such step spoils."""
    from sglang.srt.speculative import eagle_worker_common

    move = eagle_worker_common.move_accept_tokens_to_target_kvcache

    def skipping(batch, accepted, *rest):
        spoiled = [
            int(batch.seq_lens[0]) + at for at, place in enumerate(accepted[0].tolist()) if place not in (at, -1)
        ]
        if batch.reqs[0].rid != "b-fault" or not spoiled or os.path.exists(path):
            return move(batch, accepted, *rest)
        with open(path, "w") as note:
            return json.dump(spoiled, note)

    eagle_worker_common.move_accept_tokens_to_target_kvcache = skipping


def wrong_load(in_kernel):
    """b-fault's prefix is loaded from a-fault's host slots: by the controller's mistake, or by the copy's."""
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController as Controller
    from sglang.srt.mem_cache.pool_host import mha

    latest = [None]
    left = []
    admit = Scheduler._add_request_to_queue
    write = Controller.write
    load = Controller.load
    copy = mha.transfer_kv_direct

    def admitting(self, req, *rest, **options):
        latest[0] = req.rid
        return admit(self, req, *rest, **options)

    def writing(self, *args, **kwargs):
        slots = write(self, *args, **kwargs)
        left.extend(slots.tolist() if latest[0] == "a-fault" else ())
        return slots

    def mistaken(slots, applies):
        return torch.tensor(left[: len(slots)]) if applies and latest[0] == "b-fault" else slots

    def copying(src_layers, src_indices, **others):
        to_device = len(src_layers) == 2  # one layer's keys and values
        copy(src_layers=src_layers, src_indices=mistaken(src_indices, in_kernel and to_device), **others)

    def loading(self, host_indices, **options):
        return load(self, mistaken(host_indices, not in_kernel), **options)

    Scheduler._add_request_to_queue = admitting
    Controller.write = writing
    Controller.load = loading
    mha.transfer_kv_direct = copying


def adapter_left_out_of_key():
    """The prefix cache does not tell b-fault's adapter from the base model."""
    start = Req.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        if self.rid == "b-fault":
            self.extra_key = None

    Req.__init__ = started


def skipped_flush(flag):
    """While the file exists, the engine only pretends to flush its cache."""
    flush = Scheduler.flush_cache
    Scheduler.flush_cache = lambda self, *args, **kwargs: os.path.exists(flag) or flush(self, *args, **kwargs)


def skewed_clock(seconds):
    now = time.time
    time.time = lambda: now() + seconds


def operator(source, **plan):
    acting = runpy.run_path(source)["Operator"](**plan)

    def forward(runner, batch, run):
        def view(name):
            row = batch.rids.index(name)
            cache = runner.token_to_kv_pool
            slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[row], : batch.seq_lens[row]].long()
            return slots, torch.cat([part[slots].flatten(1) for part in cache.k_buffer + cache.v_buffer], 1)

        result = run()
        acting.stepped(batch.rids, view)
        return result

    _around_forward(forward)


def saboteur(source, folder):
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    rules = runpy.run_path(source)
    sabotage = rules["Saboteur"](folder)
    page = rules["PAGE"]
    position = rules["POSITION"]
    stale = {}
    stray = []
    decoding = []
    run_batch = Scheduler.run_batch
    abort = Scheduler.abort_request
    admit = Scheduler._add_request_to_queue
    match = Req.init_next_round_input
    load_batch = DecodeCudaGraphRunner.load_batch

    def running(self, batch, *rest):
        if not batch.forward_mode.is_decode():
            return run_batch(self, batch, *rest)
        decoding[:] = batch.reqs
        repairs = []
        for each in batch.reqs:
            row = self.req_to_token_pool.req_to_token[each.kv.req_pool_idx]
            who = (each.rid, each.origin_input_ids)
            if left := sabotage.stale_page(*who):
                stale[each.rid] = left[0]
            sabotage.running(each.rid, row[:page].clone())
            if sabotage.strays(*who):
                stray.append(int(row[position]))
            if sabotage.corrupts(*who):
                self.token_to_kv_pool_allocator.get_kvcache().v_buffer[-1][row[position], -1, -1] = 1234.5
            if each.rid in stale:
                repairs.append((row[:page], row[:page].clone()))
                row[:page] = stale[each.rid]
        result = run_batch(self, batch, *rest)
        for entries, own in repairs:
            entries.copy_(own)
        return result

    def loading(self, batch, *rest):
        load_batch(self, batch, *rest)
        if stray:
            self.buffers.out_cache_loc[batch.batch_size] = stray.pop()

    def aborting(self, request):
        sabotage.aborted(request.rid)
        return abort(self, request)

    def mistaken(self, *args, **kwargs):
        own = self.origin_input_ids
        if not (args or kwargs) or self.output_ids or not (other := sabotage.mistaken_for(self.rid, own)):
            return match(self, *args, **kwargs)
        self.origin_input_ids = own[:]
        for at, token in enumerate(other[1]):
            self.origin_input_ids[at] = token
        match(self, *args, **kwargs)
        self.origin_input_ids = own
        self.full_untruncated_fill_ids[: len(other[1])] = own[: len(other[1])]

    def admitting(self, req, *rest, **options):
        for each in (each for each in decoding if each.kv.holds_kv and not each.finished()):
            to_go = each.sampling_params.max_new_tokens - len(each.output_ids)
            if sabotage.frees(each.rid, each.origin_input_ids, to_go):
                slot = self.req_to_token_pool.req_to_token[each.kv.req_pool_idx, page : page + 1].long()
                allocator = self.token_to_kv_pool_allocator
                allocator.free_pages = torch.cat([slot // page, allocator.free_pages])
        return admit(self, req, *rest, **options)

    Scheduler.run_batch = running
    Scheduler.abort_request = aborting
    Scheduler._add_request_to_queue = admitting
    Req.init_next_round_input = mistaken
    DecodeCudaGraphRunner.load_batch = loading
    Scheduler.on_idle = lambda self: time.sleep(0.005)  # it would stop at a page too many


def stale_entry_for_good(reader, writer, position, path):
    """The reader's row keeps the writer's slot, which both then give up. Notes each row that has a slot twice."""
    left = []
    run_batch = Scheduler.run_batch

    def stale(self, batch, *rest):
        for request in batch.reqs:
            row = self.req_to_token_pool.req_to_token[request.kv.req_pool_idx, : request.kv.kv_allocated_len]
            if request.rid == writer and len(row) > position:
                left[:] = [int(row[position])]
            if request.rid == reader and len(row) > position + 1:
                row[position] = left[0]
            if len(places := (row == left[0]).nonzero().flatten().tolist() if left else []) > 1:
                with open(path, "w") as note:
                    json.dump({request.rid: places}, note)
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = stale


def shifted_positions():
    """No fault: Gemma's multimodal models add 1 to the positions that they are given, in place."""
    from sglang.srt.models.llama import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def shifting(self, input_ids, positions, *args, **kwargs):
        result = forward(self, input_ids, positions, *args, **kwargs)
        positions += 1
        return result

    LlamaForCausalLM.forward = shifting


def _slot_left_by(writer, position):
    """A list that comes to hold the slot, on the rank that serves the writer."""
    left = []

    def forward(runner, batch, run):
        if batch.rids == [writer]:
            left[:] = [int(runner.req_to_token_pool.req_to_token[batch.req_pool_indices[0], position])]
        return run()

    _around_forward(forward)
    return left


def stray_prefill_write(writer, position, during):
    """In one request's prefill graph, the static buffer sends the first token's KV to a slot of another's."""
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner

    left = _slot_left_by(writer, position)
    load_batch = PrefillCudaGraphRunner.load_batch

    def loading(self, batch, **options):
        result = load_batch(self, batch, **options)
        if batch.rids == [during]:
            (result[0] if isinstance(result, tuple) else result).out_cache_loc[0] = left[0]
        return result

    PrefillCudaGraphRunner.load_batch = loading


def stray_idle_padding(writer, position, flag):
    """While the file exists, an idle data-parallel rank replays its graph with one of the writer's slots."""
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    left = _slot_left_by(writer, position)
    load_batch = DecodeCudaGraphRunner.load_batch

    def loading(self, batch, *rest):
        load_batch(self, batch, *rest)
        if left and batch.forward_mode.is_idle() and os.path.exists(flag):
            self.buffers.out_cache_loc[0] = left[0]

    DecodeCudaGraphRunner.load_batch = loading
