"""One scheduler's recording. Its public methods are hooks (see `hooks`)."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.disaggregation.utils import _is_fake_transfer
from torch import Tensor

from kvforensics.engines.sglang import frozen_kv, runners
from kvforensics.engines.sglang.claims import ClaimRecorder
from kvforensics.engines.sglang.hicache import HiCacheRecorder
from kvforensics.engines.sglang.layout import DevicePools
from kvforensics.engines.sglang.media import MediaTracker
from kvforensics.engines.sglang.requests import NumberedBatch, RequestTracker, finished_normally
from kvforensics.engines.sglang.speculative import VerifiedTrees
from kvforensics.engines.sglang.steps import ForwardRecorder, ForwardStream
from kvforensics.engines.sglang.stores import StoreRecorder, store_shard
from kvforensics.engines.sglang.transfers import TransferRecorder
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hooks import HookGenerator, after
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource

_UNKNOWN_COMMIT = GapReason.MODE_UNMODELLED.message(engine="SGLang", mode="another way to commit drafts' states")


class Session:
    def __init__(self, source: EventSource, scheduler: Any, rank: Rank, reqs_by_room: Mapping[int, Any]) -> None:
        self.source = source
        self._runner = scheduler.tp_worker.model_runner
        self._role = rank.role
        self._reqs_by_room = reqs_by_room
        device = scheduler.req_to_token_pool.req_to_token.device
        self._stream = ForwardStream(device)
        self._probe = Probe(source, self._stream.context)
        self._probe.store_shard = store_shard(scheduler, rank)
        self._pools = DevicePools(self._probe, scheduler, rank)
        self._hicache = None
        if scheduler.enable_hierarchical_cache:
            self._hicache = HiCacheRecorder(self._probe, scheduler.tree_cache.cache_controller, self._pools.by_cache_id)
        self._stores = (
            StoreRecorder(self._probe, self._pools, scheduler.tree_cache) if self._probe.store_shard else None
        )
        self._media = MediaTracker(self._probe, rank.pool_name("media"))
        self._requests = RequestTracker(self._probe, self._runner, self._media)
        self._claims = ClaimRecorder(self._probe, self._pools)
        table_buffer = device_buffers(device).claim_table_buffer(source.link, staging=True)
        self._forward = ForwardRecorder(self._probe, self._runner, self._pools, table_buffer)
        self._forward.assistant = frozen_kv.assistant_tables(scheduler)
        self._graph_inputs = runners.DecodeGraphInputs()
        self._transfers = TransferRecorder(self._probe, self._pools, scheduler)
        self._running_batch: NumberedBatch | None = None
        self._trees: VerifiedTrees | None = None
        self._state_loads: list[tuple[list[Any], Any]] = []  # transfers and their finish event, not yet recorded
        self._warming_up = rank.role == "decode" and not source.warm
        self._warm_ups: set[int] = set()
        # Requests in other queues are added when a hook next sees them.
        for req in (*scheduler.running_batch.reqs, *scheduler.waiting_queue):
            self._requests.number(req)

    # Requests

    @after
    def process_input_requests(self, scheduler: Any, _: Any) -> None:
        self._poll(scheduler)

    def on_idle(self, scheduler: Any) -> None:
        """Sends all that is pending first, as the engine may now sleep, and be killed before it wakes."""
        self._requests.forget_batch()
        self._forward.forget_batch()
        self._poll(scheduler)

    def _poll(self, scheduler: Any) -> None:
        self._claims.record_deferred()
        self._requests.end_collected()
        if self._requests.live and not self._claims.holders and scheduler.is_fully_idle():
            for number in list(self._requests.live):
                self._requests.end(number)
        if self._hicache:
            self._hicache.poll()
        self._probe.poll()

    def add_request_to_queue(self, scheduler: Any, req: Any) -> HookGenerator:
        number = self._requests.number_on_arrival(req)
        # A decode server warms up on pages that nothing has filled. A client can ask for the same, but until the
        # first real transfer there is no KV of anyone's for it to read.
        self._warming_up = self._warming_up and _is_fake_transfer(req)
        if self._warming_up:
            self._warm_ups.add(number)
        yield

    def set_finish_with_abort(self, req: Any) -> HookGenerator:
        if not self._requests.knows(req):
            number = self._requests.number_on_arrival(req)
            self._requests.live[number] = "rejected"
            self._probe.reject(number)
        yield

    # Allocation

    def alloc_for_extend(self, batch: Any) -> HookGenerator:
        result = yield
        new_slots = result[0].split(list(batch.extend_lens))
        self._requests.forget_batch()
        for req, prefix_len, slots in zip(batch.reqs, batch.prefix_lens, new_slots, strict=True):
            number = self._requests.number(req)
            if self._stores and number not in self._claims.holders:
                self._stores.note_hit(number, prefix_len)
            self._claims.extend(number, req, prefix_len, slots)

    def alloc_for_decode(self, batch: Any) -> HookGenerator:
        if self._pools.swa:
            yield from self.alloc_for_spec_decode(None, None, batch.reqs)
            return
        out_cache_loc = yield
        numbers = self._requests.batch(batch.reqs).numbers
        # A graph works on a copy of the tensor. Without one, the pass might change it before we read it.
        if self._forward.replays_graph:
            self._claims.defer_decode(numbers, out_cache_loc)
        else:
            self._claims.decode(numbers, out_cache_loc)

    def alloc_for_spec_decode(self, tree_cache: Any, req_to_token_pool: Any, reqs: list[Any]) -> HookGenerator:
        old_lens = [req.kv.kv_allocated_len for req in reqs]
        yield
        self._claims.grow(self._requests.batch(reqs).numbers, reqs, old_lens)

    def pre_alloc(self, queue: Any, req: Any, prefix_indices: Any, prefix_len: int | None) -> HookGenerator:
        new_slots = yield
        self._requests.forget_batch()
        self._claims.extend(self._requests.number(req), req, prefix_len or 0, new_slots)
        self._assume_backup_if_late(req)

    def promise_prefix(
        self, queue: Any, req: Any, prefix_indices: Any, prefix_len: int | None, total_prefix_len: int | None
    ) -> None:
        if promised := range(prefix_len or 0, total_prefix_len or 0):
            self._claims.promise(self._requests.number(req), promised)

    @after
    def commit_local_restore(self, queue: Any, decode_req: Any, _: Any) -> None:
        """A decode server's host tier has loaded the rest of the prefix, which prefill does not send."""
        req = decode_req.req
        number = self._requests.number(req)
        self._claims.share_promised(number, req)
        if self._stores and decode_req.prefix_match and (prefix_len := decode_req.prefix_match.decode_prefix_len):
            self._stores.identify(self._stores.hit(number, req, prefix_len))

    @after
    def alloc_slots(self, allocator: Any, slots: Tensor | None) -> None:
        """Hooked only with an external cache."""
        if self._stores:
            self._stores.note_allocation(slots)

    def cache_unfinished_req(self, req: Any) -> HookGenerator:
        before = self._claims.page_starts(req)
        yield
        self._claims.deduplicate(self._requests.number(req), before, self._claims.page_starts(req))

    def release_kv_cache(self, req: Any) -> HookGenerator:
        number = self._requests.number(req)
        self._requests.forget_batch()
        if req.kv.holds_kv:
            self._claims.release(number, req)
        self._transfers.abandon(number)
        if self._stores:
            self._stores.forget(number)
        # A retracted request goes on. A prefill server is done with one that has its first token.
        if req.finished_reason is not None:
            self._requests.end(number, finished=finished_normally(req))
        elif req.output_ids and self._role == "prefill":
            self._requests.end(number, finished=True)
        self.source.flush()
        yield

    # PD disaggregation, and backups of retracted requests

    def prepare_send_indices(self, sender: Any, kv_indices: Any, state_indices: Any) -> HookGenerator:
        pages, index_slice, is_last, skipped = yield
        if not skipped:
            req = self._reqs_by_room[sender.bootstrap_room]
            number = self._requests.number(req)
            self._transfers.send(number, sender, pages, int(index_slice.start), bool(is_last), state_indices, req)

    def send_metadata(self, receiver: Any, kv_indices: Any, aux_index: Any, state_indices: Any) -> HookGenerator:
        req = self._reqs_by_room[receiver.bootstrap_room]
        self._transfers.reserve(self._requests.number(req), req, receiver, kv_indices, state_indices, aux_index)
        yield

    def commit_transfer_to_req(self, queue: Any, decode_req: Any) -> HookGenerator:
        yield
        self._transfers.receive(self._requests.number(decode_req.req), decode_req.req)

    def defer_release(self, queue: Any, decode_req: Any) -> HookGenerator:
        """The request has ended for its client, but keeps its slots until the sender is known to be done."""
        self._requests.end(self._requests.number(decode_req.req))
        yield

    def do_release(self, queue: Any, decode_req: Any) -> HookGenerator:
        """The engine has waited for the sender, so the transfer is over before its slots are released."""
        self._transfers.abandon(self._requests.number(decode_req.req))
        yield

    def backup_kv_cache(self, req: Any) -> HookGenerator:
        self._transfers.back_up(self._requests.number(req), req)
        yield

    def restore_kv_cache(self, req: Any) -> HookGenerator:
        yield
        number = self._requests.number(req)
        self._assume_backup_if_late(req)
        self._transfers.restore(number, req)

    def _assume_backup_if_late(self, req: Any) -> None:
        """A request that we first saw mid-generation may have been retracted, and backed up, unrecorded."""
        if req in self._requests.seen_late and req.output_ids:
            self._transfers.backed_up.add(req)

    # Steps

    def run_batch(self, scheduler: Any, batch: Any) -> HookGenerator:
        self._probe.engine_step = scheduler.forward_ct + 1
        self._running_batch = self._requests.batch(batch.reqs)
        if self._state_loads:
            self._record_state_loads()
        if self._pools.rank.stages > 1:
            self._forward.note_microbatch(scheduler, batch)
        try:
            yield
        finally:
            self._running_batch = None
            self._trees = None
        if self._forward.uncommitted:
            self._forward.uncommitted = None
            self.source.fail(_UNKNOWN_COMMIT)

    def forward(self, runner: Any, forward_batch: Any) -> HookGenerator:
        running = self._running_batch
        assistant = self._forward.assistant
        if assistant and runner is assistant.runner:
            yield
            assistant.note_forward(forward_batch)
            return
        if runner is not self._runner or running is None:
            return
        self._stream.note_current()
        self._forward.inputs = None
        if not running.reqs:
            yield
            self._forward.record_idle()
            return
        if forward_batch.seq_lens.numel() != len(running.reqs):
            yield
            self.source.skip(GapReason.BEAM_SEARCH.message())
            return
        if self._transfers.backed_up:
            # A backed-up request that runs must have been restored without a hook. Its fingerprints check that.
            for number, req in zip(running.numbers, running.reqs, strict=True):
                self._transfers.restore(number, req)
        if self._hicache:
            self._hicache.poll()
        swa = self._pools.swa
        allocated = self._claims.take_deferred(running.numbers)
        scheduled = self._forward.schedule(forward_batch, running)
        hits = self._stores.take_hits(running.numbers, running.reqs) if self._stores else ()
        yield
        for hit in hits:
            if self._stores and not self._stores.identify(hit):
                self._requests.end(hit.number)
                running = self._requests.batch(running.reqs)
        warm_ups = self._warm_ups and self._warm_ups.intersection(running.numbers)
        step, inputs = self._forward.record(forward_batch, scheduled, running, warm_ups, allocated)
        if not scheduled.is_decode:
            self._media.record(step, running.numbers, running.reqs, forward_batch)
        if scheduled.num_drafts and getattr(forward_batch.spec_info, "topk", None) != 1:
            self._trees = VerifiedTrees(self._probe, step, inputs)
        elif swa and not scheduled.is_decode:
            swa.advance(dict(zip(running.numbers, forward_batch.seq_lens_cpu.tolist(), strict=False)))

    @after
    def execute_graph(self, runner: Any, forward_batch: Any, _: Any) -> None:
        if runner.model_runner is self._runner:
            self._forward.inputs = self._graph_inputs.after_replay(runner, forward_batch)

    @after
    def execute_assistant_graph(self, runner: Any, _: Any) -> None:
        if self._forward.assistant:
            self._forward.assistant.note_replay(runner)

    @after
    def load_batch(self, runner: Any, result: Any) -> None:
        if runner.model_runner is self._runner:
            self._forward.inputs = runners.from_load_batch(runner, result)

    def eagle_sample(self, verify_input: Any) -> HookGenerator:
        _, accept_lens, accept_index = yield
        if self._trees:
            self._trees.accept(accept_lens, accept_index)

    def move_kv_cache(self, cache: Any, tgt_loc: Tensor, src_loc: Tensor) -> HookGenerator:
        trees = self._trees
        self._trees = None  # the DSA pool calls its base class's method, and that must not count as a second move
        yield
        self._trees = trees
        if trees and (pool := self._pools.by_cache_id.get(id(cache))):
            trees.move(pool, src_loc, tgt_loc)

    def clear_c128_drafts(
        self, cache: Any, req_pool_indices: Tensor, seq_lens: Tensor, accept_lens: Tensor, num_draft_tokens: int
    ) -> HookGenerator:
        yield
        if self._pools.pooled and id(cache) in self._pools.by_cache_id:
            self._pools.pooled.clear_rejected_drafts(req_pool_indices, seq_lens, accept_lens, num_draft_tokens)

    # The cache of the multimodal encoder's outputs

    def get_embedding(self, cache: Any, mm_hash: Any) -> None:
        self._media.note_lookup(cache, mm_hash)

    def get_embeddings(self, cache: Any, mm_hashes: list[Any]) -> None:
        self._media.note_lookup(cache, cache.combine_hashes(mm_hashes))

    def set_embedding(self, cache: Any, mm_hash: Any) -> None:
        self._media.note_store(mm_hash)

    def clear_embeddings(self, cache: Any) -> None:
        self._media.note_clear()

    # Mamba state

    def clear_mamba_slots(self, cache: Any, indices: Tensor) -> HookGenerator:
        yield
        if self._pools.mamba and id(cache) in self._pools.by_cache_id:
            self._pools.mamba.clear(indices)

    def copy_mamba_slots(self, cache: Any, src_indices: Tensor, dst_indices: Tensor) -> HookGenerator:
        yield
        mamba = self._pools.mamba
        if mamba and id(cache) in self._pools.by_cache_id:
            self._probe.copies.record_move(mamba.pool, src_indices, dst_indices, self._claims.mamba_holder)
            self.source.d2h_queue.submit([dst_indices], mamba.mark_overwritten)

    def commit_mamba_states(
        self, caches: Any, slots: Tensor, drafts: Tensor, track_slots: Tensor | None, track_drafts: Tensor | None
    ) -> HookGenerator:
        yield
        if verified := self._forward.uncommitted:
            self._forward.uncommitted = None
            verified.commit(slots, drafts, track_slots, track_drafts, self._trees)

    # HiCache

    def alloc_on_host(self, host_cache: Any) -> HookGenerator:
        host_indices = yield
        if self._hicache:
            self._hicache.note_allocation(host_cache, host_indices)

    def load_from_host(self, controller: Any) -> HookGenerator:
        device_indices = yield
        if self._hicache and device_indices is not None:
            self._claims.allocate_for_cache(device_indices)

    def submit_device_to_host(self, engine: Any, transfers: list[Any]) -> HookGenerator:
        completion = yield
        if self._hicache:
            self._hicache.copy(transfers, completion.finish_event, to_host=True)

    def submit_host_to_device(self, engine: Any, transfers: list[Any]) -> HookGenerator:
        completion = yield
        if not self._hicache:
            return
        # A state may be loaded straight into a request's slot, whose allocation is recorded only with its batch.
        if states := [transfer for transfer in transfers if self._is_state_pool(transfer.device_pool)]:
            self._state_loads.append((states, completion.finish_event))
            transfers = [transfer for transfer in transfers if not self._is_state_pool(transfer.device_pool)]
        self._hicache.copy(transfers, completion.finish_event, to_host=False)

    def _is_state_pool(self, cache: Any) -> bool:
        pool = self._pools.by_cache_id.get(id(cache))
        return pool is not None and pool.recurrent

    def _record_state_loads(self) -> None:
        assert self._hicache is not None and self._pools.mamba is not None
        while self._state_loads:
            transfers, finish_event = self._state_loads.pop(0)
            self._hicache.copy(transfers, finish_event, to_host=False)
            for transfer in transfers:
                self.source.d2h_queue.submit([transfer.device_indices], self._pools.mamba.mark_overwritten)

    # The cache as a whole

    def update_weights(self, manager: Any, recv_req: Any) -> HookGenerator:
        result = yield
        if not getattr(result, "success", True):
            return
        if not getattr(recv_req, "flush_cache", True):
            self._probe.hazard("kv-kept-across-weight-update")
        elif self._role == "kv" and not self._requests.live:
            # A request that waits through an update, and the two sides of a transfer, must keep their context.
            self._requests.num_weight_updates += 1

    def release_memory_occupation(self, manager: Any, recv_req: Any) -> HookGenerator:
        if not recv_req.tags or "kv_cache" in recv_req.tags:
            for pool in self._pools.by_cache_id.values():
                self._probe.sleep(pool)
            if self._pools.pooled:
                self._pools.pooled.sleep()
        yield
