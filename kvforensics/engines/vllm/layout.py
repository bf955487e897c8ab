"""vLLM's KV cache groups, which 0.29.0 and 0.35.0 describe differently, and which of them we can record."""

from collections import Counter
from typing import Any, NamedTuple

from kvforensics.engines.vllm import allow_list, kv_views
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.position_shard import PositionShard
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.recurrent_state import state_pool

# The kinds of group, as they appear in a pool's name.
FULL = ""
WINDOW = "window"
CHUNKED = "chunked"
RING = "ring"
STATE = "state"
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"), FULL),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec"), WINDOW),
    "ChunkedLocalAttentionManager": CHUNKED,
    "CircularBufferManager": RING,
    **dict.fromkeys(("MambaManager", "MambaSpec"), STATE),
}


class BackendId(NamedTuple):
    path: str  # of its class, or of its metadata builder if a plug-in has replaced that
    name: str  # for messages

    @classmethod
    def of(cls, backend: Any) -> "BackendId":
        if backend.get_builder_cls().__qualname__ == allow_list.CHUNKED_LOCAL_BUILDER:
            backend = backend.__base__  # vLLM derives a class for each chunk size, and only cuts up its block table
        path = allow_list.path_of(backend)
        name = backend.get_name()
        if path in allow_list.BACKENDS:
            builder = backend.get_builder_cls()
            if not builder.__module__.startswith(allow_list.BUILDER_PACKAGES):
                return cls(allow_list.path_of(builder), builder.__name__)
        elif name in allow_list.BACKENDS.values():  # that name would be mistaken for a supported backend's
            name = backend.__name__
        return cls(path, name)


_NO_BACKEND = BackendId("", "none")


class CacheGroup(NamedTuple):
    """Layers that share a block table. A draft model's are left out, as it writes after the step is recorded."""

    id: int
    manager: str  # the name of its manager's class, or in 0.29.0 of its spec's
    block_size: int  # in tokens, of all ranks together
    params: Any  # the manager's, or in 0.29.0 the spec
    layers: dict[str, Any]
    specs: list[Any]
    backends: dict[str, BackendId]  # by layer
    shard: PositionShard | None = None

    @property
    def kind(self) -> str:
        return _KINDS[self.manager]

    def unmodelled_mode(self, speculative: bool) -> str | None:
        if self.manager not in _KINDS:
            return f"a cache group of the kind {self.manager}"
        for spec in self.specs:
            if allow_list.path_of(type(spec)) not in allow_list.SPECS:
                return f"a cache group of the kind {type(spec).__name__}"
        if self.kind == STATE:
            return self._unmodelled_state(speculative)
        # Which tokens a ring gets, and which are read from it, is up to the model's own kernels.
        if self.kind == RING and (unknown := self.backends_not_in(allow_list.TAIL_BACKENDS)):
            return f"a ring buffer of the backend {unknown[0]}"
        if any(spec.tokens_per_state % 1 for spec in self.specs):
            return "a cache that has several rows for each token"
        return "a window that is recomputed" if getattr(self.params, "bounded_replay", False) else None

    def _unmodelled_state(self, speculative: bool) -> str | None:
        # Its slots are read from the backend's own metadata, so without that nothing can be checked.
        if unknown := self.backends_not_in(allow_list.STATE_BACKENDS):
            return f"the recurrent backend {unknown[0]}"
        # 0.29.0 moves states between blocks by other rules.
        if speculative and (self.manager == "MambaSpec" or self.backends_not_in(allow_list.DRAFT_STATE_BACKENDS)):
            return "recurrent state and speculative decoding, on this release or recurrent backend"
        # 0.29.0's metadata does not say where checkpoints go.
        if self.manager == "MambaSpec" and self.params.num_prefill_checkpoint_blocks:
            return "checkpoints of recurrent state within a prefill"
        return None

    def backends_not_in(self, known: dict[str, str]) -> list[str]:
        return sorted({backend.name for backend in self.backends.values() if backend.path not in known})


def manager_kind(manager: Any) -> str:
    """Of a group's manager in the scheduler."""
    return _KINDS.get(type(manager).__name__, FULL)


def _module_ids(model: Any) -> set[int]:
    """In 0.29.0 the Transformers backend keeps its attention layers in a plain dictionary."""
    modules = list(model.modules())
    modules += [layer for module in modules for layer in getattr(module, "attention_instances", {}).values()]
    return set(map(id, modules))


def cache_groups(runner: Any) -> list[CacheGroup]:
    """The groups that have a layer of the target model on this rank."""
    target_modules = _module_ids(runner.get_model())
    modules = runner.compilation_config.static_forward_context
    groups = []
    for group_id, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        layers = {name: modules[name] for name in group.layer_names if id(modules.get(name)) in target_modules}
        if not layers:
            continue
        if hasattr(group, "manager_config"):
            specs = [group.kv_cache_specs[name] for name in layers if name in group.kv_cache_specs]
            is_built_in = group.manager_cls.__module__.startswith("vllm.v1.core.")
            manager = group.manager_cls.__name__ if is_built_in else allow_list.path_of(group.manager_cls)
            block_size = group.block_size
            params = group.manager_config.params
        else:
            specs = list(getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values())
            params = specs[0]
            manager = type(params).__name__
            block_size = params.block_size
        backends = dict.fromkeys(layers, _NO_BACKEND)
        for attn_group in runner.attn_groups[group_id]:
            backends |= dict.fromkeys(layers.keys() & attn_group.layer_names, BackendId.of(attn_group.backend))
        shard = None
        if getattr(group, "dcp_sharded", False) and (tables := runner.block_tables).cp_size > 1:
            shard = PositionShard(tables.cp_rank, tables.cp_size, tables.cp_interleave)
            block_size *= shard.ranks
        groups.append(CacheGroup(group_id, manager, block_size, params, layers, specs, backends, shard))
    return groups


def unmodelled_combinations(groups: list[CacheGroup], vllm_config: Any) -> list[str]:
    found = []
    # An earlier stage learns what was accepted only after it has run other batches.
    has_stages = vllm_config.parallel_config.pipeline_parallel_size > 1
    if has_stages and vllm_config.speculative_config is not None and any(group.kind == STATE for group in groups):
        found.append("recurrent state, speculative decoding and pipeline parallelism")
    # Connectors are recorded as moving the blocks of a range of positions, and a ring's one block is no such thing.
    if vllm_config.kv_transfer_config is not None and any(group.kind == RING for group in groups):
        found.append("an indexer that pools tokens and a KV connector")
    return found


def saves_draft_states(vllm_config: Any) -> bool:
    """Whether recurrent states are copied between blocks after sampling, in a model that has any."""
    return vllm_config.speculative_config is not None and bool(vllm_config.cache_config.enable_prefix_caching)


def pool_suffixes(groups: list[CacheGroup]) -> list[str]:
    counts = Counter(group.kind for group in groups)
    return [f"{group.kind or 'full'}{group.id}" if counts[group.kind] > 1 else group.kind for group in groups]


def make_pool(name: str, group: CacheGroup, num_blocks: int, page: int, max_model_len: int) -> tuple[KVPool, list[str]]:
    """The pool, and the gaps that say why it gets no fingerprints, if it gets none.

    `page` is the kernel's block size. Block 0 is the null block.
    """
    if group.kind == STATE:
        states = [state for layer in group.layers.values() for state in layer.kv_cache]
        return state_pool(name, num_blocks, states), []
    slots = num_blocks * group.block_size
    unknown_backends = group.backends_not_in(allow_list.PAGED_BACKENDS)
    gaps: list[str] = [GapReason.BACKEND_UNKNOWN.message(backend=backend) for backend in unknown_backends]
    kv = None
    if not gaps:
        layers = [(layer, group.backends[layer_name].path) for layer_name, layer in group.layers.items()]
        try:
            rows = slots // group.shard.ranks if group.shard else slots
            kv = kv_views.view_by_slot(layers, rows, {1, *(spec.tokens_per_state for spec in group.specs)})
        except kv_views.UnknownPageLayout as unknown:
            gaps.append(GapReason.PAGE_LAYOUT_UNKNOWN.message(owner=unknown))
    usable_slots = slots - group.block_size
    context_length = max_model_len if group.kind == FULL else 0
    trash = group.shard.widen(0) if group.shard else 0
    ring = group.block_size if group.kind == RING else 0
    return KVPool(name, slots, page, page, kv, trash, ring, usable_slots, context_length, shard=group.shard), gaps
