"""A made-up engine whose tables the test knows, and a reader that rebuilds them from the probe's events."""

import itertools
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from kvforensics.collector.steps.decoder import StepDecoder
from kvforensics.events import wire
from kvforensics.events.model import Kind, split_decode
from kvforensics.events.runs import expand
from kvforensics.events.settings import Settings
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.transport import source

SLOTS = 4096
PAGE = 4
LOOKBACK = 9
SHAPES = ("packed", "pages", "window", "overlay", "appended")


class Link:
    """Keeps what a collector would get."""

    def __init__(self, settings, info):
        self.settings = settings
        self.open = True
        self.events = []
        self.drops = False
        self._steps = StepDecoder()
        self.ring = SimpleNamespace(lost=False, backlog=0, capacity=1 << 30, write=self._write)

    def _write(self, frame):
        if not self.drops:
            self.events += self._steps.events(wire.decode(frame))
        return not self.drops

    def listen(self):
        pass


class Engine:
    def __init__(self, device, shape, seed=0, slot_bytes=32, **settings):
        self.device = device
        self.shape = shape
        self.rng = random.Random(seed)
        with mock.patch.object(source, "CollectorLink", Link):
            self.probe = Probe(source.EventSource(Settings(**settings), {}))
        self.kv = torch.ones(SLOTS, slot_bytes // 4, device=device)
        self.pool = self.probe.add_pool(KVPool("kv", SLOTS, PAGE, PAGE, self.kv))
        self.events = self.probe.source.link.events
        self._names = itertools.count(1)
        self.pages = {}
        self.lengths = {}
        self.truth = {}

    def tensor(self, values):
        dtype = self.rng.choice([torch.int32, torch.int64])
        pinned = torch.device(self.device).type == "cuda"
        return torch.tensor(values, dtype=dtype, pin_memory=pinned).to(self.device, non_blocking=True)

    def slots(self, request):
        return [page * PAGE + offset for page in self.pages[request] for offset in range(PAGE)][: self.lengths[request]]

    def admit(self):
        name = next(self._names)
        self.pages[name] = []
        self.lengths[name] = 0
        return name

    def edit(self, request):
        self.pages[request][self.rng.randrange(len(self.pages[request]))] = self.rng.randrange(SLOTS // PAGE)

    def batch(self, counts):
        """Each request computes so many tokens."""
        for request, count in counts.items():
            self.lengths[request] += count
            while len(self.pages[request]) * PAGE < self.lengths[request]:
                self.pages[request].append(self.rng.randrange(SLOTS // PAGE))
        lengths = [self.lengths[request] for request in counts]
        positions = [
            at for stop, count in zip(lengths, counts.values(), strict=True) for at in range(stop - count, stop)
        ]
        bounds = self.tensor([0, *itertools.accumulate(counts.values())])
        given = self.tensor(positions), self.tensor(positions), bounds, [self._tables(counts, lengths, bounds)]
        return StepInputs(list(counts), *given, lambda: np.array(lengths), None)

    def _tables(self, counts, lengths, bounds):
        rows = [self.slots(request) for request in counts]
        ends = self.tensor([0, *itertools.accumulate(lengths)])
        writes = self.tensor([slot for row, count in zip(rows, counts.values(), strict=True) for slot in row[-count:]])
        width = max(lengths) // PAGE + 2
        pages = PagedBlockTable(self.tensor([(self.pages[request] + [-1] * width)[:width] for request in counts]), PAGE)
        packed = RaggedBlockTable(ends, self.tensor([slot for row in rows for slot in row]))
        if self.shape == "packed":
            return AttentionMetadata(self.pool, writes, packed, ends, bounds, True)
        if self.shape == "overlay":  # the scheduler's own table is wrong throughout
            wrong = packed._replace(entries=packed.entries * 0)
            return AttentionMetadata(
                self.pool, writes, wrong, self.tensor(lengths), bounds, backend_tables=[pages, wrong]
            )
        if self.shape == "appended":
            return AttentionMetadata(
                self.pool, None if set(counts.values()) == {1} else writes, pages, ends, bounds, True
            )
        window_left = LOOKBACK if self.shape == "window" else -1
        return AttentionMetadata(
            self.pool, writes, pages, self.tensor(lengths), bounds, window_left=window_left, tokens_per_entry=PAGE
        )

    def step(self, counts):
        batch = self.batch(counts)
        self.note(self.probe.step(batch), counts)
        for tensor in (
            batch.input_ids,
            batch.positions,
            batch.query_start_loc,
            batch.attn_metadata[0].block_table.entries,
        ):
            tensor.fill_(-7)  # an engine uses its buffers again

    def graph(self, requests):
        """Returns a function that runs one decode step in buffers that never move, as a CUDA graph does."""
        size = len(requests)
        table = torch.zeros(size, SLOTS // PAGE, dtype=torch.int32, device=self.device)
        input_ids, seq_lens, writes = torch.zeros(3, size, dtype=torch.int64, device=self.device)
        bounds = self.tensor(range(size + 1))
        slot_mapping = None if self.shape == "appended" else writes
        metadata = AttentionMetadata(self.pool, slot_mapping, PagedBlockTable(table, PAGE), seq_lens, bounds)
        if self.shape == "pages":
            metadata = metadata._replace(tokens_per_entry=PAGE)

        def max_seq_lens():
            return np.array([self.lengths[request] for request in requests])

        inputs = StepInputs(requests, input_ids, input_ids, bounds, [metadata], max_seq_lens, None, reusable=True)

        def replay(step=self.probe.step):
            counts = dict.fromkeys(requests, 1)
            positions = self.batch(counts).positions.long()
            input_ids.copy_(positions)
            seq_lens.copy_(positions + 1)
            writes.copy_(self.tensor([self.slots(request)[-1] for request in requests]))
            for row, request in enumerate(requests):
                table[row, : len(self.pages[request])] = self.tensor(self.pages[request])
            self.note(step(inputs._replace(positions=positions, allocated=writes.clone())), counts)

        return replay

    def note(self, number, counts):
        for request, count in counts.items():
            first = max(0, self.lengths[request] - count - LOOKBACK) if self.shape == "window" else 0
            self.truth[number, request] = dict(list(enumerate(self.slots(request)))[first:])

    def churn(self, steps):
        """Requests come, go, swap rows, sit a step out, and have entries changed under them."""
        rng = self.rng
        live = []
        for _ in range(steps):
            if not live or rng.random() < 0.4:
                live = [each for each in live if rng.random() < 0.8] + [self.admit()]
                rng.shuffle(live)
            for request in live:
                if self.pages[request] and rng.random() < 0.15:
                    self.edit(request)
            running = [each for each in live if rng.random() < 0.97] or live
            self.step(
                {each: 1 if self.lengths[each] and rng.random() < 0.9 else rng.randint(1, 30) for each in running}
            )

    def drain(self):
        while self.probe.source.d2h_queue.waiting:
            self.probe.source.flush()
        self.probe.source.flush()

    def recorded(self):
        """By step and request: what the events say that it read, and which entries they gave in that step."""
        self.drain()
        tables = {}
        reads = {}
        told = {}
        for whole in self.events:
            for event in split_decode(whole, False) if whole.kind == Kind.DECODE else [whole]:
                key = event.step, event.request
                if event.kind == Kind.GAP:
                    tables.clear()
                elif event.kind == Kind.TABLE:
                    entries = dict(enumerate(expand(event.runs).tolist(), event.at))
                    tables.setdefault(event.request, {}).update(entries)
                    told.setdefault(key, {}).update(entries)
                elif event.kind == Kind.READ:
                    reads[key] = {at: tables[event.request][at] for at in range(event.at, event.stop)}
        return reads, told

    def gaps(self):
        return [event.info["why"] for event in self.events if event.kind == Kind.GAP]
