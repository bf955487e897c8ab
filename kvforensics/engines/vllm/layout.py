"""vLLM's cache groups, in both releases' terms, and which of them are modelled."""

from collections import Counter
from typing import Any, NamedTuple

from kvforensics.engines.vllm import allow_list, cache_bytes
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step import recurrent_state

FULL, WINDOW, STATE = "", "window", "state"
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"), FULL),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec"), WINDOW),
    **dict.fromkeys(("MambaManager", "MambaSpec"), STATE),
}


class Backend(NamedTuple):
    path: str  # of its class, or of its metadata builder's where that is foreign
    name: str  # for messages

    @classmethod
    def of(cls, backend: Any) -> "Backend":
        path, name = allow_list.path_of(backend), backend.get_name()
        if path in allow_list.BACKENDS:
            builder = backend.get_builder_cls()
            if not builder.__module__.startswith(allow_list.BUILDER_PACKAGES):
                return cls(allow_list.path_of(builder), builder.__name__)
        elif name in allow_list.BACKENDS.values():  # it would pass for the one that we know
            name = backend.__name__
        return cls(path, name)


_NO_BACKEND = Backend("", "none")


class Group(NamedTuple):
    """Layers that share a block table. Only the target model's on this rank count: a drafter writes after we look."""

    number: int
    policy: str  # the engine's class for it
    block: int
    settings: Any
    layers: dict[str, Any]
    specs: list[Any]
    backends: dict[str, Backend]  # by layer
    detaches_checkpoints: bool = False  # from 0.36.0 on, a checkpoint's block is in no request's table

    @property
    def kind(self) -> str:
        return _KINDS[self.policy]

    def unmodelled(self, drafts: bool) -> str | None:
        if self.policy not in _KINDS:
            return f"a cache group of the kind {self.policy}"
        for spec in self.specs:
            if allow_list.path_of(type(spec)) not in allow_list.SPECS:
                return f"a cache group of the kind {type(spec).__name__}"
        if self.kind == STATE:
            return self._unmodelled_state(drafts)
        if any(spec.tokens_per_state != 1 for spec in self.specs):
            return "a cache that pools several tokens in one slot"
        return "a window that is recomputed" if getattr(self.settings, "bounded_replay", False) else None

    def _unmodelled_state(self, drafts: bool) -> str | None:
        if drafts:
            return "recurrent state and speculative decoding"
        # Its slots are read from the backend's own metadata, so without that nothing can be checked.
        if unknown := self._outside(allow_list.STATE_BACKENDS):
            return f"the recurrent backend {unknown[0]}"
        # 0.29.0 does not say in its metadata where they go. Blocks outside a table cannot be given to their group.
        unread = self.policy == "MambaSpec" or self.detaches_checkpoints
        if unread and self.settings.num_prefill_checkpoint_blocks:
            return "checkpoints of recurrent state within a prefill"
        return None

    def _outside(self, known: dict[str, str]) -> list[str]:
        return sorted({backend.name for backend in self.backends.values() if backend.path not in known})

    def unknown_backends(self) -> list[str]:
        known = allow_list.ATTENTION_BACKENDS | allow_list.INDEXER_BACKENDS
        return [] if self.kind == STATE else self._outside(known)


def _own_modules(model: Any) -> set[int]:
    """In 0.29.0 the Transformers backend keeps its attention layers in a plain dictionary."""
    modules = list(model.modules())
    modules += [layer for each in modules for layer in getattr(each, "attention_instances", {}).values()]
    return set(map(id, modules))


def groups(runner: Any) -> list[Group]:
    own = _own_modules(runner.get_model())
    modules = runner.compilation_config.static_forward_context
    found = []
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        layers = {name: modules[name] for name in group.layer_names if id(modules.get(name)) in own}
        if not layers:
            continue
        if hasattr(group, "manager_config"):
            specs = [group.kv_cache_specs[name] for name in layers if name in group.kv_cache_specs]
            manager, block, settings = group.manager_cls, group.block_size, group.manager_config.params
            policy = manager.__name__ if manager.__module__.startswith("vllm.v1.core.") else allow_list.path_of(manager)
        else:
            specs = list(getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values())
            policy, block, settings = type(specs[0]).__name__, specs[0].block_size, specs[0]
        backends = dict.fromkeys(layers, _NO_BACKEND)
        for each in runner.attn_groups[number]:
            backends |= dict.fromkeys(layers.keys() & each.layer_names, Backend.of(each.backend))
        detaches = hasattr(getattr(group, "manager_cls", None), "prepare_prefill_checkpoint")
        found.append(Group(number, policy, block, settings, layers, specs, backends, detaches))
    return found


def names(found: list[Group]) -> list[str]:
    """Each group's part of its pool's name."""
    counts = Counter(group.kind for group in found)
    return [(group.kind or "full") + str(group.number) if counts[group.kind] > 1 else group.kind for group in found]


def pool(name: str, group: Group, blocks: int, page: int, context_length: int) -> tuple[KVPool, list[str]]:
    """The pool, and the gaps that say why it gets no fingerprints, if it gets none.

    Block 0 is null. A `page` is what one table entry stands for, which may be a part of a block.
    """
    if group.kind == STATE:
        states = [part for layer in group.layers.values() for part in layer.kv_cache]
        return recurrent_state.state_pool(name, blocks, states), []
    slots, longest = blocks * group.block, context_length if group.kind == FULL else 0
    kv = None
    gaps = [f"how the attention backend {each} uses its block table is not known" for each in group.unknown_backends()]
    if not gaps:
        try:
            kv = cache_bytes.of([(layer, group.backends[each].path) for each, layer in group.layers.items()], slots)
        except cache_bytes.UnknownPages as unknown:
            gaps.append(f"how {unknown} lays out a page is not known")
    return KVPool(name, slots, page, page, kv, trash=0, usable_slots=slots - group.block, context_length=longest), gaps
