"""One rank's stream of events: the scheduler's journal, with the worker's steps in their places."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group

from kvforensics.engines.vllm import connectors
from kvforensics.engines.vllm.blocks import Blocks
from kvforensics.engines.vllm.encoder_cache import MediaPool
from kvforensics.engines.vllm.journal import Entry
from kvforensics.engines.vllm.runners import Runner
from kvforensics.engines.vllm.steps import Steps
from kvforensics.engines.vllm.transfers import Load
from kvforensics.events.model import Kind
from kvforensics.probe.idle import IdleDrainer
from kvforensics.probe.lora import LoraChecksums
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


def rank_of(config: Any, server: str) -> Rank:
    parallel, tensor, pipeline = config.parallel_config, get_tp_group(), get_pp_group()
    replica = parallel.data_parallel_index if parallel.data_parallel_size > 1 or parallel.data_parallel_index else None
    role = _ROLES.get(getattr(config.kv_transfer_config, "kv_role", ""), "kv")
    return Rank(
        role, server, replica, tensor.rank_in_group, tensor.world_size, pipeline.rank_in_group, pipeline.world_size
    )


class Recording:
    """The methods under "The journal" are named as its entries are."""

    def __init__(self, source: EventSource, runner: Runner, rank: Rank) -> None:
        self.probe, self._runner, self._stages = Probe(source), runner, rank.stages
        self._blocks = Blocks(self.probe, runner, rank)
        self.steps = Steps(self.probe, runner, list(self._blocks.watched.values()))
        self._connector = connectors.of(self.probe, self._blocks, runner.config, rank)
        self._media = MediaPool(self.probe, rank.pool_name("media"))
        self.idler = IdleDrainer(self.probe, runner.engine.device)
        self._adapters = LoraChecksums(_parts)
        self._numbers: dict[str, int] = {}
        self._batch: tuple[list[str], list[int]] = [], []  # the last, until a name is given anew
        self._adapter_ids: dict[int, int] = {}  # by request
        self._unidentified: dict[int, list[int]] = {}  # this step's admissions with an adapter, and their tokens
        self._turns = 0
        self._has_cache = self._has_old_cache = False

    def replay(self, entries: list[Entry]) -> None:
        for name, *arguments in entries:
            getattr(self, f"_{name}")(*arguments)

    def before_step(self, entries: list[Entry], output: Any) -> None:
        self.probe.poll()
        self._connector.before_step(output.kv_connector_metadata)
        self.replay(entries)

    def blocks_prepared(self, output: Any) -> None:
        self._blocks.on(Kind.SCRUB, 0, output.new_block_ids_to_zero or [])
        for origin, block in output.kv_cache_block_copies or ():
            self._blocks.copy(origin, block)
        self._blocks.drop_forks()

    def after_step(self, output: Any) -> None:
        # The pass itself loads an adapter.
        adapters = self._runner.engine.lora_manager._adapter_manager.list_adapters() if self._unidentified else {}
        while self._unidentified:
            number, tokens = self._unidentified.popitem()
            self.probe.identify(number, self._adapters.context(adapters.get(self._adapter_ids[number])), tokens)
        self._connector.forget_unseen()
        self._connector.after_loads(output.kv_connector_metadata)
        if output.total_num_scheduled_tokens:
            if self._has_old_cache:
                self.probe.hazard("kv-kept-across-weight-update")
            self._has_cache, self._has_old_cache, inputs = True, False, self._runner.inputs()
            # In a pipeline a request runs at every so many turns of the scheduler.
            step = self.steps.record(inputs, self._of_batch(inputs.names), self._turns % self._stages)
            self._media.record(step)
        self._turns += 1
        self._connector.after_saves(output.kv_connector_metadata)
        self.rest()

    def _of_batch(self, names: list[str]) -> list[int]:
        if names != self._batch[0]:
            self._batch = list(names), [self._numbers[name] for name in names]
        return self._batch[1]

    def rest(self) -> None:
        """Call when the probe is given back to the engine, which may not come again if it has no request."""
        self.probe.source.flush()
        if not self._numbers:
            self.idler.start()

    def sleep(self) -> None:
        for watched in self._blocks.watched.values():
            self.probe.sleep(watched.pool)
        self.rest()

    def weights_changed(self) -> None:
        self._has_old_cache = self._has_cache and (
            self._runner.config.cache_config.enable_prefix_caching or bool(self._numbers)
        )

    # The journal

    def _start(self, server: str) -> None:
        """That is why this recording began."""

    def _arrive(self, number: int, name: str, prompt_length: int, adapter: int, labels: dict[str, Any]) -> None:
        self._numbers[name] = self.probe.arrive(name, prompt_length, None if adapter else "", number=number, **labels)
        self._batch = [], []
        if adapter:
            self._adapter_ids[number] = adapter

    def _end(self, number: int, name: str, status: str) -> None:
        self._numbers.pop(name, None)
        self._adapter_ids.pop(number, None)
        self.probe.end(number, status)

    def _admit(self, number: int, tokens: list[int], runs_now: bool) -> None:
        """`tokens` are those whose KV it is given and does not compute."""
        if number in self._adapter_ids and runs_now:
            self._unidentified[number] = tokens
        elif tokens:
            self.probe.tokens(number, tokens)

    def _limit_tokens(self, number: int, tokens: list[int]) -> None:
        """Only these of its admitted tokens count, so its reads and writes past them are unverified."""
        if number in self._unidentified:
            self._unidentified[number] = tokens
        else:
            self.probe.tokens(number, tokens)

    def _bring_media(self, number: int, position: int, payload: int) -> None:
        self._media.bring(number, position, payload)

    def _borrow_media(self, number: int, start: int, stop: int, payload: int | None) -> None:
        self._media.borrow(number, start, stop, payload)

    def _allocate(self, number: int, group: int, blocks: list[int]) -> None:
        self._blocks.allocate(number, group, blocks)

    def _grow(self, numbers: list[int], blocks: list[int]) -> None:
        self._blocks.grow(numbers, blocks)

    def _claim(self, number: int, kind: int, blocks: list[int]) -> None:
        self._blocks.on(Kind(kind), number, blocks)
        if kind == Kind.RELEASE:
            self._connector.released(number)

    def _fork(self, number: int, shared: int, own: int) -> None:
        self._blocks.fork(number, shared, own)

    def _load(self, *facts: Any) -> None:
        self._connector.expect(Load(*facts))

    def _loaded(self, number: int, succeeded: bool) -> None:
        self._connector.loaded(number, succeeded)

    def _offer(self, number: int, ticket: str, tables: list[list[int]], length: int) -> None:
        self._connector.offer(number, ticket, tables, length)

    def _reset(self) -> None:
        self._has_cache = self._has_old_cache = False

    def _lose(self) -> None:
        self.probe.source.skip("some of the scheduler's claims went unrecorded")


def _parts(adapter: Any) -> tuple[object, list[Tensor]]:
    """Where modules are packed into one, each field is a list."""
    settings, tensors = [], []
    for name, weights in sorted(adapter.loras.items()):
        halves = [each if isinstance(each, list) else [each] for each in (weights.lora_a, weights.lora_b)]
        settings.append((name, weights.scaling, [each is None for each in halves[0]]))
        tensors += [each for half in halves for each in half if each is not None]
    for name, module in sorted(getattr(adapter, "modules_to_save", {}).items()):
        tensors += [each for each in vars(module).values() if isinstance(each, Tensor)]
        settings.append((name, None, []))
    return settings, tensors
