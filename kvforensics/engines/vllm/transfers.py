"""Connectors that move KV between instances, and the rule for those that we cannot see into."""

import hashlib
from typing import Any, NamedTuple

import torch

from kvforensics.engines.vllm.blocks import Blocks, Watched
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


class Load(NamedTuple):
    """The scheduler expects a connector to fill a request's positions `start` to `stop`."""

    request: int
    start: int
    stop: int
    tables: list[list[int]]  # by group
    ticket: str
    waits: bool  # the request does not run until the connector says that it is done

    def blocks(self, watched: Watched, start: int) -> list[int]:
        """Those that a window has passed are null, and so are all of a recurrent state's but the last."""
        size = watched.group.block
        return [block for block in self.tables[watched.group.number][start // size : -(-self.stop // size)] if block]


class Opening(NamedTuple):
    transfer: str
    watched: Watched
    blocks: list[int]

    @property
    def runs(self) -> Array:
        return self.watched.runs(self.blocks)


class Connector:
    """Whatever it loads is unknown. It may also load again what the request already had from the prefix cache."""

    def __init__(self, probe: Probe, blocks: Blocks, share: str) -> None:
        self.probe, self.blocks, self._share = probe, blocks, share
        self.opened: dict[int, list[Opening]] = {}  # by request
        self.awaited: dict[int, Load] = {}
        self._unseen: list[int] = []

    def before_step(self, metadata: Any) -> None:
        """The step's claims are yet to be recorded."""

    def after_loads(self, metadata: Any) -> None:
        """The pass is enqueued, and its writes and reads are yet to be recorded."""

    def after_saves(self, metadata: Any) -> None:
        """They have been."""

    def offer(self, request: int, ticket: str, tables: list[list[int]], length: int) -> None:
        """A finished request keeps these blocks for another instance to fetch."""

    def expect(self, load: Load) -> None:
        if load.waits:
            self.awaited[load.request] = load
        self.load(load)

    def load(self, load: Load) -> None:
        for watched in self.blocks.watched.values():
            self._unseen += load.blocks(watched, 0)

    def forget_unseen(self) -> None:
        """After the pass, as the worker may have zeroed those blocks or copied into them before the load."""
        self.blocks.on(Kind.OVERLAY, 0, self._unseen)
        self._unseen = []

    def landed(self, request: int, opening: Opening) -> None:
        self.probe.complete(opening.transfer, opening.watched.pool, opening.runs)

    def loaded(self, request: int, succeeded: bool) -> None:
        for opening in self.opened.pop(request, ()):
            if succeeded:
                self.landed(request, opening)
            else:
                self._abandon(opening)
                self.blocks.on(Kind.OVERLAY, 0, opening.blocks)
        self.awaited.pop(request, None)

    def released(self, request: int) -> None:
        """If its load is still under way, the bytes will show where that lands."""
        self.awaited.pop(request, None)
        for opening in self.opened.pop(request, ()):
            self._abandon(opening)

    def _abandon(self, opening: Opening) -> None:
        self.probe.abandon(opening.transfer)
        self.probe.release_receive_slots(opening.watched.pool, opening.runs)

    def open(self, request: int, opening: Opening) -> None:
        self.opened.setdefault(request, []).append(opening)
        self.probe.reserve(request, opening.transfer, opening.watched.pool, opening.runs)

    def transfer(self, ticket: bytes, watched: Watched) -> str:
        """The same on both sides if they share a key. It is keyed, as a ticket may be made of tokens."""
        place = f"{self._share} {watched.group.number} ".encode()
        return hashlib.blake2b(place + ticket, key=self.probe.source.settings.seed.encode(), digest_size=16).hexdigest()

    def receive(self, request: int, opening: Opening, slots: Array, positions: range, **info: Any) -> None:
        pool = opening.watched.pool
        indices = torch.from_numpy(slots) if pool.kv is None else upload(slots, pool.kv.device)
        self.probe.receive(request, pool, indices, positions, transfer=opening.transfer, **info)
        self.probe.release_receive_slots(pool, opening.runs)


class Nixl(Connector):
    """A decode instance fetches the blocks that it lacks. Recurrent state is not followed."""

    def offer(self, request: int, ticket: str, tables: list[list[int]], length: int) -> None:
        for watched in self.blocks.watched.values():
            if not watched.recurrence and (blocks := [block for block in tables[watched.group.number] if block]):
                transfer, position = (
                    self.transfer(ticket.encode(errors="replace"), watched),
                    _first(watched, blocks, length),
                )
                self.probe.send(request, transfer, watched.pool, watched.runs(blocks), position=position)

    def load(self, load: Load) -> None:
        for watched in self.blocks.watched.values():
            if watched.recurrence or not load.waits:
                self._unseen += load.blocks(watched, load.start)
            elif blocks := load.blocks(watched, load.start):
                self.open(
                    load.request, Opening(self.transfer(load.ticket.encode(errors="replace"), watched), watched, blocks)
                )

    def landed(self, request: int, opening: Opening) -> None:
        stop = self.awaited[request].stop
        first = _first(opening.watched, opening.blocks, stop)
        self.receive(request, opening, expand(opening.runs), range(first, stop), position=first)


def _first(watched: Watched, blocks: list[int], length: int) -> int:
    """The position at which the last blocks of a request of this length begin."""
    return (-(-length // watched.group.block) - len(blocks)) * watched.group.block


class Store(Connector):
    """`ExampleConnector`: one instance saves a prompt's KV to files, and any other loads them within a step."""

    def __init__(self, probe: Probe, blocks: Blocks, share: str) -> None:
        super().__init__(probe, blocks, share)
        [self._watched] = blocks.watched.values()
        self._loaders: list[int] = []

    def _key(self, entry: Any) -> str:
        return self.transfer(entry.token_ids.numpy().tobytes() + repr(entry.mm_hashes).encode(), self._watched)

    def load(self, load: Load) -> None:
        self._loaders.append(load.request)

    def after_loads(self, metadata: Any) -> None:
        loaders, self._loaders = self._loaders, []
        for request, entry in zip(loaders, (each for each in metadata.requests if not each.is_store), strict=True):
            slots, size = entry.slot_mapping.numpy(), self._watched.group.block
            opening = Opening(self._key(entry), self._watched, (slots[::size] // size).tolist())
            self.probe.reserve(request, opening.transfer, self._watched.pool, opening.runs)
            self.receive(request, opening, slots, range(len(slots)), stored=True)

    def after_saves(self, metadata: Any) -> None:
        for entry in metadata.requests:
            if entry.is_store and len(slots := entry.slot_mapping.numpy()):
                request = self.blocks.holders[slots[-1] // self._watched.group.block]
                self.probe.send(request, self._key(entry), self._watched.pool, to_runs(slots))
