"""Serve the plan in a JSON file on the real engine, and print what the engine itself says happened.

Requests arrive and are cancelled at given turns of the engine's own loop, so that a run can be repeated exactly.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import faults
import models
import rounds
import stand_ins
import torch
import transformers
from transformers.generation import continuous_batching as engine

MAX_TURNS = 20_000  # an engine that goes round in circles fails the test instead of hanging it


def _tally(counts, name, owner, method, amount):
    original = getattr(owner, method)

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        counts[name] += int(amount(result, *args))
        return result

    setattr(owner, method, counted)


def count_features():
    counts = Counter()
    allocators = engine.cache_allocators
    offloader = engine.offloading_manager.OffloadingManager
    ledger = allocators.cache_allocator.BlockLedger
    io = engine.input_outputs
    _tally(counts, "prefix hit", allocators.CacheAllocator, "acquire_prefix_blocks", lambda _, *args: args[2] > 0)
    _tally(counts, "de-duplication", ledger, "register_new_hash", lambda same, *_: same is not None)
    _tally(counts, "eviction", ledger, "evict_cached_blocks", lambda blocks, *_: len(blocks))
    _tally(counts, "fork", allocators.CacheAllocator, "fork_blocks", lambda *_: 1)
    _tally(counts, "cancellation", engine.Scheduler, "clear_cancelled_requests", lambda states, *_: len(states))
    _tally(counts, "preemption", offloader, "_offload_to_cpu", lambda _, self, victims, tables: len(victims))
    _tally(counts, "offload", offloader, "_offload_to_cpu", lambda moved, *_: len(moved))
    _tally(counts, "async step", io.ContinuousBatchingAsyncIOs, "retrieve_device_outputs", lambda *_: 1)
    _tally(counts, "graph replay", torch.cuda.CUDAGraph, "replay", lambda *_: 1)
    _tally(counts, "block table", io.ContinuousBatchingIOs, "get_model_kwargs", lambda _, self: self.use_block_table)

    def chunks(_, self):
        return sum(not each.has_new_token for each in self.requests_in_batch)

    _tally(counts, "chunked prefill", io.ContinuousBatchingIOs, "prepare_batch_update", chunks)
    return counts


def note_tables(manager):
    """By step and request, the pages in the scheduler's table."""
    steps = []
    generation_step = manager._generation_step

    def stepping():
        allocator = next(iter(manager.batch_processor.cache.cache_allocators.values()))
        steps.append({name: list(pages) for name, pages in allocator.block_table.items()})
        generation_step()

    manager._generation_step = stepping
    return steps


def follow(manager, requests):
    arrivals = defaultdict(list)
    cancellations = defaultdict(list)
    loop_body = manager._generation_loop_body
    for request in requests:
        arrivals[request.get("turn", 0)].append(request)
        if "cancel" in request:
            cancellations[request["cancel"]].append(request["id"])
    turns = iter(range(MAX_TURNS))

    def turn(processor, bootstrapping):
        number = next(turns)
        for request in arrivals.pop(number, ()):
            manager.add_request(request["tokens"], request["id"], request["new"])
        for name in cancellations.pop(number, ()):
            manager.cancel_request(name)
        if not arrivals and not cancellations:
            manager.background_thread_status.request_stop(manager.background_thread_status.FLUSH_AND_STOP, 0)
        manager._wake_up_loop.set()
        return loop_body(processor, bootstrapping)

    manager._generation_loop_body = turn


def dump_kv(manager, path):
    """The first pool's final KV, by slot, read through the views that the model uses."""
    allocator = next(iter(manager.batch_processor.cache.cache_allocators.values()))
    slots = torch.arange(len(allocator._copy_view) * allocator.tokens_per_page)
    indices = slots // allocator.tokens_per_page * allocator.block_physical_stride + slots % allocator.tokens_per_page
    layers = [torch.stack([view[indices] for view in pair], 1) for pair in allocator._kv_token_views.values()]
    Path(path).write_bytes(torch.stack(layers, 1).view(torch.uint8).numpy().tobytes())


def build_manager(plan):
    torch.set_num_threads(1)
    for name in plan.get("stand_ins", ()):
        getattr(stand_ins, name)()
    model = models.build(**plan.get("model", {}))
    generation = transformers.GenerationConfig(**{"do_sample": False, "eos_token_id": -1, **plan.get("generation", {})})
    sizes = {"page_size": 8, "num_blocks": 32, "max_batch_tokens": 32, "return_logprobs": True, "seed": 0}
    return model.init_continuous_batching(
        generation, transformers.ContinuousBatchingConfig(**sizes | plan.get("batching", {}))
    )


def main(plan):
    manager = build_manager(plan)
    counts = count_features()
    tables = note_tables(manager) if plan.get("tables") else None
    for name, arguments in plan.get("faults", {}).items():
        getattr(faults, name)(manager, **arguments)
    account = rounds.keep_account() if "rounds" in plan else None
    if account:
        rounds.follow(manager, plan["rounds"], account, MAX_TURNS)
    else:
        follow(manager, plan["requests"])
    manager.warmup()
    manager.start()
    manager._generation_thread.join()
    if "dump_kv" in plan:
        dump_kv(manager, plan["dump_kv"])
    results = [
        [each.request_id, each.generated_tokens, each.logprobs, each.error]
        for each in manager.output_router.output_queue.queue
    ]
    print(json.dumps({"results": results, "counts": counts, "tables": tables, "account": account}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
