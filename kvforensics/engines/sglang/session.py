"""One scheduler, watched. Each generator below runs around the engine's function of a like name."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.disaggregation.utils import _is_fake_transfer
from torch import Tensor

from kvforensics.engines.sglang import layout, runners
from kvforensics.engines.sglang.claims import Claims
from kvforensics.engines.sglang.drafts import Tree
from kvforensics.engines.sglang.host import HostTier
from kvforensics.engines.sglang.requests import Requests, Roster, has_finished
from kvforensics.engines.sglang.steps import Scheduled, Steps
from kvforensics.engines.sglang.stream import PassStream
from kvforensics.engines.sglang.transfers import Transfers
from kvforensics.engines.sglang.weights import Weights
from kvforensics.engines.sglang.window import Window
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.hooks import HookGenerator
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource


class Session:
    def __init__(self, source: EventSource, scheduler: Any, rank: Rank, by_room: Mapping[int, Any]) -> None:
        self.source, self._runner, self._role = source, scheduler.tp_worker.model_runner, rank.role
        table, caches = scheduler.req_to_token_pool.req_to_token, layout.caches(scheduler)
        self._stream = PassStream(table.device)
        probe = self._probe = Probe(source, self._stream.entered)
        self._pools: dict[int, KVPool] = {}  # by the id of the engine's

        def add(cache: Any, pool: KVPool) -> KVPool:
            return self._pools.setdefault(id(cache), probe.add_pool(pool))

        pool = add(caches.full, layout.device_pool(rank.pool_name(), caches.full, scheduler.model_config.context_len))
        self._window = self._state = self._host = None
        if caches.window is not None:
            size = self._runner.sliding_window_size
            window = add(caches.window, layout.device_pool(rank.pool_name("window"), caches.window, size))
            self._window = Window(probe, window, scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping, size)
        if caches.state is not None:
            self._state = probe.recurrence(add(caches.state, layout.state_pool(rank.pool_name("state"), caches.state)))
        if scheduler.enable_hierarchical_cache:
            self._host = HostTier(probe, scheduler.tree_cache.cache_controller, self._pools)

        self._weights = Weights(self._runner)
        self._requests = Requests(probe, self._weights)
        self._claims = Claims(probe, pool, table, self._window, self._state.pool if self._state else None)
        self._steps = Steps(probe, self._runner, pool, self._window, self._state)
        self._replays = runners.Replays()
        self._transfers = Transfers(probe, pool, table, self._window, self._state, rank.share)
        self._staging = device_buffers(table.device).table(source.link, staging=True)
        self._by_room = by_room
        self._running: Roster | None = None
        self._tree: Tree | None = None
        self._warming_up, self._warm_ups = rank.role == "decode" and not source.warm, set[int]()
        # The others that it has by now are met when they are next touched.
        for request in (*scheduler.running_batch.reqs, *scheduler.waiting_queue):
            self._requests.number(request)

    # Requests

    def process_input_requests(self, scheduler: Any) -> HookGenerator:
        yield
        self._catch_up(scheduler)

    def on_idle(self, scheduler: Any) -> HookGenerator:
        """The engine may now sleep, and be killed before it wakes."""
        self._requests.drop_roster()
        self._catch_up(scheduler)
        yield

    def _catch_up(self, scheduler: Any) -> None:
        self._requests.end_dropped()
        if self._requests.live and not self._claims.holders and scheduler.is_fully_idle():
            for number in list(self._requests.live):
                self._requests.end(number)
        if self._host:
            self._host.poll()
        self._probe.poll()

    def add_request_to_queue(self, scheduler: Any, request: Any) -> HookGenerator:
        number = self._requests.arriving(request)
        # A decode server warms up on pages that nothing has filled. A client can ask for the same, but until the
        # first real transfer there is no KV of anyone's for it to read.
        self._warming_up = self._warming_up and _is_fake_transfer(request)
        if self._warming_up:
            self._warm_ups.add(number)
        yield

    def set_finish_with_abort(self, request: Any) -> HookGenerator:
        if not self._requests.knows(request):
            number = self._requests.arriving(request)
            self._requests.live[number] = "rejected"
            self._probe.reject(number)
        yield

    # Claims

    def alloc_for_extend(self, batch: Any) -> HookGenerator:
        fresh = (yield)[0].split(list(batch.extend_lens))
        self._requests.drop_roster()
        for request, prefix, slots in zip(batch.reqs, batch.prefix_lens, fresh, strict=True):
            self._claims.extend(self._requests.number(request), request, prefix, slots)

    def alloc_for_decode(self, batch: Any) -> HookGenerator:
        if self._window:
            yield from self.alloc_for_spec_decode(None, None, batch.reqs)
        else:
            fresh = yield
            self._claims.decode(self._requests.roster(batch.reqs).array, fresh)

    def alloc_for_spec_decode(self, tree: Any, rows: Any, requests: list[Any]) -> HookGenerator:
        lengths = [request.kv.kv_allocated_len for request in requests]
        yield
        self._claims.grow(self._requests.roster(requests).numbers, requests, lengths)

    def pre_alloc(self, queue: Any, request: Any, prefix_indices: Any, prefix_len: int | None) -> HookGenerator:
        fresh = yield
        self._requests.drop_roster()
        self._claims.extend(self._requests.number(request), request, prefix_len or 0, fresh)
        self._expect_backup(request)

    def cache_unfinished(self, request: Any) -> HookGenerator:
        before = self._claims.row(request)
        yield
        self._claims.repoint(self._requests.number(request), before, self._claims.row(request))

    def release_kv_cache(self, request: Any) -> HookGenerator:
        number = self._requests.number(request)
        self._requests.drop_roster()
        if request.kv.holds_kv:
            self._claims.release(number, request)
        self._transfers.abandon(number)
        # A retracted request goes on. A prefill server is done with one that has its first token.
        if request.finished_reason is not None:
            self._requests.end(number, finished=has_finished(request))
        elif request.output_ids and self._role == "prefill":
            self._requests.end(number, finished=True)
        self.source.flush()
        yield

    # Transfers

    def prepare_send_indices(self, sender: Any, indices: Any, extras: Any) -> HookGenerator:
        pages, place, last, skipped = yield
        if not skipped:
            number = self._requests.number(self._by_room[sender.bootstrap_room])
            self._transfers.send(number, sender, pages, int(place.start), bool(last), extras)

    def send_metadata(self, receiver: Any, pages: Any, index: Any, extras: Any) -> HookGenerator:
        request = self._by_room[receiver.bootstrap_room]
        self._transfers.reserve(self._requests.number(request), request, receiver, pages, extras)
        yield

    def commit_transfer(self, queue: Any, pending: Any) -> HookGenerator:
        yield
        self._transfers.receive(self._requests.number(pending.req), pending.req)

    def defer_release(self, queue: Any, pending: Any) -> HookGenerator:
        """Its client has been answered. It keeps its slots until the sender is known to be done."""
        self._requests.end(self._requests.number(pending.req))
        yield

    def release_drained(self, queue: Any, pending: Any) -> HookGenerator:
        """The engine has waited for the sender, so the transfer is over before its slots are released."""
        self._transfers.abandon(self._requests.number(pending.req))
        yield

    def back_up(self, request: Any) -> HookGenerator:
        self._transfers.back_up(self._requests.number(request), request)
        yield

    def _expect_backup(self, request: Any) -> None:
        """It may have been retracted before this session began."""
        if request in self._requests.late and request.output_ids:
            self._transfers.backed_up.add(request)

    def restore(self, request: Any) -> HookGenerator:
        yield
        self._requests.number(request)
        self._expect_backup(request)
        self._transfers.restore(self._requests.number(request), request)

    # Steps

    def run_batch(self, scheduler: Any, batch: Any) -> HookGenerator:
        self._running, self._probe.turn = self._requests.roster(batch.reqs), scheduler.forward_ct + 1
        try:
            yield
        finally:
            self._running, self._tree = None, None

    def forward(self, runner: Any, batch: Any) -> HookGenerator:
        roster = self._running
        if runner is not self._runner or roster is None:
            return
        requests, numbers = roster.requests, roster.numbers
        self._stream.note()
        self._steps.inputs = None
        if not requests:
            yield
            self._steps.record_idle()
            return
        if batch.seq_lens.numel() != len(requests):
            yield
            self.source.skip("a step had several sequences for one request, as in a beam search")
            return
        for number, request in zip(numbers, requests, strict=True) if self._transfers.backed_up else ():
            # Restored on a path that we do not watch. Its bytes will say whether it really was.
            self._transfers.restore(number, request)
        if self._host:
            self._host.poll()
        scheduled = Scheduled(runner, batch, requests, self._window, self._staging)
        yield
        step = self._steps.record(batch, scheduled, roster, self._warm_ups and self._warm_ups.intersection(numbers))
        if scheduled.drafts and getattr(batch.spec_info, "topk", None) != 1:
            self._tree = Tree(self._probe, *step)
        elif self._window and not (scheduled.drafts or scheduled.mode.is_decode()):
            self._window.advance(dict(zip(numbers, batch.seq_lens_cpu.tolist(), strict=False)))

    def execute_graph(self, runner: Any, batch: Any) -> HookGenerator:
        yield
        if runner.model_runner is self._runner:
            self._steps.inputs = self._replays.inputs(runner, batch)

    def load_batch(self, runner: Any) -> HookGenerator:
        result = yield
        if runner.model_runner is self._runner:
            self._steps.inputs = runners.loaded(runner, result)

    def eagle_sample(self, drafts: Any) -> HookGenerator:
        _, counts, paths = yield
        if self._tree:
            self._tree.accept(counts, paths)

    def move_kv_cache(self, cache: Any, targets: Tensor, origins: Tensor) -> HookGenerator:
        """A sparse cache moves its latents through its base class, and then its indexer. That is one move."""
        tree, self._tree = self._tree, None
        yield
        self._tree = tree
        if tree and (pool := self._pools.get(id(cache))):
            tree.move(pool, origins, targets)

    # Recurrent state

    def clear_states(self, cache: Any, slots: Tensor) -> HookGenerator:
        yield
        if self._state and id(cache) in self._pools:
            self._state.clear(slots)

    def copy_states(self, cache: Any, origins: Tensor, targets: Tensor) -> HookGenerator:
        yield
        if self._state and id(cache) in self._pools:
            holders = self._claims.state_holders
            self._probe.copies.moved(self._state.pool, origins, targets, lambda slot: holders.get(slot, 0))
            self.source.d2h_queue.submit([targets], self._state.filled)

    # The host tier

    def alloc_on_host(self, host: Any) -> HookGenerator:
        slots = yield
        if self._host:
            self._host.allocated(host, slots)

    def load(self, controller: Any) -> HookGenerator:
        slots = yield
        if self._host and slots is not None:
            self._claims.for_cache(slots)

    def submit_to_host(self, engine: Any, transfers: list[Any]) -> HookGenerator:
        completion = yield
        if self._host:
            self._host.copy(transfers, completion.finish_event, to_host=True)

    def submit_to_device(self, engine: Any, transfers: list[Any]) -> HookGenerator:
        completion = yield
        if self._host:
            self._host.copy(transfers, completion.finish_event, to_host=False)

    # The cache as a whole

    def update_weights(self, manager: Any, update: Any) -> HookGenerator:
        if not getattr((yield), "success", True):
            return
        if not getattr(update, "flush_cache", True):
            self._probe.hazard("kv-kept-across-weight-update")
        elif self._role == "kv" and not self._requests.live:
            # A request that waits through an update, and the two sides of a transfer, must go on matching.
            self._weights.updates += 1

    def release_memory(self, manager: Any, release: Any) -> HookGenerator:
        for pool in self._pools.values() if not release.tags or "kv_cache" in release.tags else ():
            self._probe.sleep(pool)
        yield
