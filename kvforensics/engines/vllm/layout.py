"""vLLM's cache groups, in both releases' terms, and where each keeps its bytes."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvforensics.engines.vllm.modes import INDEXERS, KNOWN_BACKENDS
from kvforensics.probe import recurrence
from kvforensics.probe.layered import Layered
from kvforensics.probe.pool import Pool

FULL, WINDOW, STATE = "", "window", "state"
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"), FULL),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec"), WINDOW),
    **dict.fromkeys(("MambaManager", "MambaSpec"), STATE),
}
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Group(NamedTuple):
    """Layers that share a block table. Only the target model's on this rank count: a drafter writes after we look."""

    number: int
    policy: str  # the engine's class for it
    block: int
    settings: Any
    layers: dict[str, Any]
    specs: list[Any]
    backends: dict[str, str]  # by layer

    @property
    def kind(self) -> str:
        return _KINDS[self.policy]

    def unmodelled(self, drafts: bool) -> str | None:
        if self.policy not in _KINDS:
            return f"a cache group of the kind {self.policy}"
        if self.kind == STATE and drafts:
            return "recurrent state and speculative decoding"
        if self.kind == STATE:
            # Only the newer release says where in its metadata.
            unread = self.policy == "MambaSpec" and self.settings.num_prefill_checkpoint_blocks
            return "checkpoints of recurrent state within a prefill" if unread else None
        if any(spec.tokens_per_state != 1 for spec in self.specs):
            return "a cache that pools several tokens in one slot"
        return "a window that is recomputed" if getattr(self.settings, "bounded_replay", False) else None

    def unknown_backends(self) -> set[str]:
        return set() if self.kind == STATE else set(self.backends.values()) - {*KNOWN_BACKENDS, *INDEXERS}


def groups(runner: Any) -> list[Group]:
    own, modules = set(map(id, runner.get_model().modules())), runner.compilation_config.static_forward_context
    found = []
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        layers = {name: modules[name] for name in group.layer_names if id(modules.get(name)) in own}
        if not layers:
            continue
        if hasattr(group, "manager_config"):
            specs = [group.kv_cache_specs[name] for name in layers if name in group.kv_cache_specs]
            policy, block, settings = group.manager_cls.__name__, group.block_size, group.manager_config.params
        else:
            specs = list(getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values())
            policy, block, settings = type(specs[0]).__name__, specs[0].block_size, specs[0]
        backends = {name: each.backend.get_name() for each in runner.attn_groups[number] for name in each.layer_names}
        backends = {name: backends.get(name, "no backend") for name in layers}
        found.append(Group(number, policy, block, settings, layers, specs, backends))
    return found


def names(found: list[Group]) -> list[str]:
    """Each group's part of its pool's name."""
    counts = Counter(group.kind for group in found)
    return [(group.kind or "full") + str(group.number) if counts[group.kind] > 1 else group.kind for group in found]


def pool(name: str, group: Group, blocks: int, page: int, context_length: int) -> Pool:
    """Block 0 is null. A `page` is what one table entry stands for, which may be a part of a block."""
    if group.kind == STATE:
        return recurrence.state_pool(name, blocks, [part for layer in group.layers.values() for part in layer.kv_cache])
    slots, longest = blocks * group.block, context_length if group.kind == FULL else 0
    kv = _bytes(group, slots)
    return Pool(name, slots, page, page, kv, trash=0, usable_slots=slots - group.block, context_length=longest)


def _bytes(group: Group, slots: int) -> Layered | None:
    """None unless each token is known to have a row of its own. Whatever the layout, a layer is one strided view."""
    modes = {spec.kv_quant_mode.name for spec in group.specs}
    if group.unknown_backends() or not modes <= {"NONE", "FP8_PER_TENSOR"}:
        return None
    layers = [layer for name, layer in group.layers.items() if group.backends[name] not in INDEXERS]
    parts = [_by_slot(layer.kv_cache) for layer in layers]
    if len({part.shape[:2] for part in parts}) != 1 or parts[0].shape[0] * parts[0].shape[1] != slots:
        return None
    dtypes = {_FP8.get(layer.kv_cache_dtype, layer.kv_cache.dtype) for layer in layers}
    if len(dtypes) > 1:
        return Layered([], torch.uint8, [part.view(torch.uint8) for part in parts])
    return Layered([], dtypes.pop(), parts)


def _by_slot(cache: Tensor) -> Tensor:
    """As [block, slot, head, content]. A latent layer has dropped its one head."""
    return cache.transpose(1, 2) if cache.ndim == 4 else cache.unsqueeze(2)
