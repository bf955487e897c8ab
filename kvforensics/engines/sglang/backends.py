"""The tables that each attention backend really gives its kernels. Most take a copy of `req_to_token`."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable, RaggedBlockTable

# These start a request from whatever its slot holds. The others are told that it has no state yet.
_NEED_CLEARING = ("GDNAttnBackend", "KDAAttnBackend", "LightningAttentionBackend")


class Given(NamedTuple):
    """Views of the backend's own tensors. Where it lists nothing, the kernel reads the scheduler's table."""

    full: list[BlockTable]
    window: list[BlockTable] | None = None  # None where a window's table is not read
    window_writes: Tensor | None = None
    states: Tensor | None = None
    needs_clearing: bool = False


class Unread(Exception):
    """Its message says which table of the kernel's is not read."""


# From a backend, its metadata and the step's mode.
Reader = Callable[[Any, Any, Any], Given]


def _native(backend: Any, metadata: Any, mode: Any) -> Given:
    return Given([])


def _amx(backend: Any, metadata: Any, mode: Any) -> Given:
    return Given([], [])


def _flash(backend: Any, metadata: Any, mode: Any) -> Given:
    def listed(table: Tensor) -> list[BlockTable]:
        return [PagedBlockTable(table, backend.page_size, metadata.cache_seqlens_int32)]

    others = ("local_attn_metadata", "swa_spec_metadata", "pa_swa_page_table")
    if any(getattr(metadata, name, None) is not None for name in others):
        raise Unread("local attention, and a window over a tree of drafts, have block tables that are not read")
    if metadata.swa_page_table is None:
        return Given(listed(metadata.page_table))
    return Given(listed(metadata.page_table), listed(metadata.swa_page_table), metadata.swa_out_cache_loc)


def _triton(backend: Any, metadata: Any, mode: Any) -> Given:
    full = RaggedBlockTable(metadata.kv_indptr, metadata.kv_indices)
    if hasattr(metadata, "windows"):
        tails = [(rail.kv_indptr, rail.kv_indices) for rail in metadata.windows.values()]
    else:
        tails = [(metadata.window_kv_indptr, metadata.window_kv_indices)]
    if len(tails) != 1 or tails[0][1] is None:
        return Given([full])
    return Given([full], [RaggedBlockTable(*tails[0], tail_of=full)], metadata.swa_out_cache_loc)


def _flashinfer(backend: Any, metadata: Any, mode: Any) -> Given:
    """SGLang gives FlashInfer pages of one slot. With a window there are two wrappers, the window's first."""
    wrappers = metadata.decode_wrappers if hasattr(metadata, "decode_wrappers") else metadata.prefill_wrappers
    if getattr(backend, "dq_page_table", None) is not None:
        raise Unread("FlashInfer attends over a dequantised copy of the cache, which is not read")
    *tails, full = (RaggedBlockTable(each._paged_kv_indptr_buf, each._paged_kv_indices_buf) for each in wrappers)
    ragged = getattr(metadata, "use_ragged", False)
    return Given(
        [full],
        [each._replace(tail_of="prefix" if ragged else full) for each in tails] or None,
        metadata.swa_out_cache_loc,
    )


def _latent(backend: Any, metadata: Any, mode: Any) -> Given:
    """Several backends for latent attention decode with a kernel of their own, and leave prefill to FlashInfer."""
    if getattr(metadata, "block_kv_indices", None) is not None:
        return Given(
            [PagedBlockTable(metadata.block_kv_indices, backend.page_size, getattr(metadata, "seq_lens_k", None))]
        )
    if getattr(metadata, "use_ragged", False) or hasattr(metadata, "fallback_to_flashinfer_impl"):
        return Given([])
    wrapper = metadata.decode_wrapper if hasattr(metadata, "decode_wrapper") else metadata.prefill_wrapper
    return Given([RaggedBlockTable(wrapper._kv_indptr_buf, wrapper._kv_indices_buf)])


def _sparse(backend: Any, metadata: Any, mode: Any) -> Given:
    """The indexer has a table of pages, and attention one of slots. To verify, each has a row for every draft."""
    rows = slice(None, None, backend.speculative_num_draft_tokens if mode.is_target_verify() else 1)
    tables = (metadata.real_page_table, metadata.page_size), (metadata.page_table_1, 1)
    return Given(
        [
            PagedBlockTable(table[rows], page, metadata.cache_seqlens_int32)
            for table, page in tables
            if table is not None
        ]
    )


# By exact class: a model's own subclass may build other tables.
_READERS: dict[str, Reader] = {
    "TorchNativeAttnBackend": _native,
    "IntelAMXAttnBackend": _amx,
    "TritonAttnBackend": _triton,
    "FlashInferAttnBackend": _flashinfer,
    "DeepseekSparseAttnBackend": _sparse,
    **dict.fromkeys(("FlashAttentionBackend", "TRTLLMHAAttnBackend"), _flash),
    **dict.fromkeys(("FlashInferMLAAttnBackend", "FlashMLABackend", "CutlassMLABackend"), _latent),
    **dict.fromkeys(("TRTLLMMLABackend", "CuteDslMLABackend", "CuteDslMLAPrefillBackend"), _latent),
}


_DIRECT = (_native, _amx)  # these read the scheduler's table itself


def _attention(backend: Any, mode: Any) -> Any:
    while type(backend).__name__ == "HybridAttnBackend" or "full_attn_backend" in vars(backend):
        backend = getattr(backend, "full_attn_backend", None) or backend._select_backend(mode)
    return backend


def is_direct(backend: Any, mode: Any) -> bool:
    return _READERS.get(type(_attention(backend, mode)).__name__) in _DIRECT


def _metadata(backend: Any, mode: Any) -> Any:
    if hasattr(backend, "forward_decode_metadata"):  # TRT-LLM's latent kernels
        if mode.is_decode() or mode.is_target_verify():
            return backend.forward_decode_metadata
        if not backend.forward_prefill_metadata.fallback_to_flashinfer_impl:
            return backend.forward_prefill_metadata
    return backend.forward_metadata


def leftovers(backend: Any, mode: Any) -> list[Any]:
    """The metadata that earlier passes have left behind."""
    owners = _attention(backend, mode), getattr(backend, "linear_attn_backend", None)
    return [getattr(owner, f"forward_{kind}metadata", None) for owner in owners for kind in ("", "decode_", "prefill_")]


class Prepared:
    """What a backend has prepared for one step or, when a CUDA graph is captured, for each of its replays."""

    def __init__(self, backend: Any, mode: Any, for_replays: bool = False) -> None:
        self._backend, self._mode = _attention(backend, mode), mode
        self._read = _READERS.get(type(self._backend).__name__)
        metadata = _metadata(self._backend, mode) if self._read else None
        # A graph keeps the tensors that it was captured with, whatever becomes of the object that held them.
        self._metadata = copy.copy(metadata) if for_replays else metadata
        self._recurrent = getattr(backend, "linear_attn_backend", None)
        recurrent_metadata = self._recurrent and self._recurrent.forward_metadata
        self._states = recurrent_metadata and recurrent_metadata.mamba_cache_indices
        self._originals = None if self._read in _DIRECT else metadata, recurrent_metadata

    def is_among(self, leftovers: list[Any]) -> bool:
        """A step outside a graph makes its metadata anew. If it has not, this is not what its kernels got."""
        return any(own is old for own in self._originals for old in leftovers if old is not None)

    def given(self) -> Given:
        if self._read is None:
            raise Unread(f"{type(self._backend).__name__} takes a copy of the block table, which is not read")
        given = self._read(self._backend, self._metadata, self._mode)
        return given._replace(states=self._states, needs_clearing=type(self._recurrent).__name__ in _NEED_CLEARING)
