"""Faults that change what the engine does and tell nobody, and the tests' own view of the KV."""

import hashlib
import json
import os
import time

import torch
from sglang.srt.managers.scheduler import Req, Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner


def _around_forward(wrapper):
    original = ModelRunner._forward_raw
    ModelRunner._forward_raw = lambda self, batch, *rest: wrapper(self, batch, lambda: original(self, batch, *rest))


def log_bytes(path):
    """For each step and request, a hash of the KV at every position of its table, and which it has just written."""

    def forward(runner, batch, run):
        result, cache = run(), runner.token_to_kv_pool
        counts = [1] * batch.batch_size if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        with open(path, "a") as log:
            for name, row, length, count in zip(
                batch.rids, batch.req_pool_indices, batch.seq_lens, counts, strict=True
            ):
                slots = runner.req_to_token_pool.req_to_token[row, :length].long()
                kv = torch.cat([part[slots].flatten(1) for part in cache.k_buffer + cache.v_buffer], 1).numpy()
                hashes = [hashlib.md5(each.tobytes()).hexdigest() if each.any() else None for each in kv]
                print(json.dumps({"request": name, "table": hashes, "written": count}), file=log)
        return result

    _around_forward(forward)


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
    rows, run_batch = {}, Scheduler.run_batch

    def stale(self, batch, *rest):
        table, repairs = self.req_to_token_pool.req_to_token, []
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
    """One of a running request's slots is freed, and is the next to be handed out. It is freed again at its end."""
    run_batch, done = Scheduler.run_batch, []

    def freeing(self, batch, *rest):
        for each in batch.reqs:
            if each.rid == request and batch.forward_mode.is_decode() and not done:
                done.append(self.req_to_token_pool.req_to_token[each.kv.req_pool_idx, position : position + 1].long())
        return run_batch(self, batch, *rest)

    admit = Scheduler._add_request_to_queue

    def admitting(self, req, *rest, **options):
        if len(done) == 1:
            allocator = self.token_to_kv_pool_allocator
            allocator.free_pages = torch.cat([done[0], allocator.free_pages])
            done.append(None)
        return admit(self, req, *rest, **options)

    Scheduler.run_batch, Scheduler._add_request_to_queue = freeing, admitting
    # The engine would otherwise stop at its next idle moment, with one slot too many.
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
