"""The block tables that each attention backend really gives its kernels. Most build a copy from `req_to_token`."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.engines.sglang.graph_memory import borrowed
from kvforensics.engines.sglang.local_attention import LocalTables
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable, RaggedBlockTable

# These kernels start a new request from whatever its Mamba slot holds, so SGLang must zero it first. Others ignore it.
_NEED_CLEARING = ("GDNAttnBackend", "KDAAttnBackend", "LightningAttentionBackend")


class KernelTables(NamedTuple):
    """Views of the backend's own tensors. An empty list means that the kernel reads `req_to_token` itself."""

    full: list[BlockTable]
    swa: list[BlockTable] | None = None  # None if we cannot read the sliding window's table
    swa_out_cache_loc: Tensor | None = None
    mamba_cache_indices: Tensor | None = None
    needs_clearing: bool = False
    local: LocalTables | None = None  # with chunked local attention, in place of `swa`
    metadata: Any = None  # the backend's own object, which has more tables if the cache pools tokens


class UnreadableTable(Exception):
    """Its argument is the gap to report."""


def unread_under_context_parallelism(backend: Any) -> UnreadableTable:
    name = f"{type(backend).__name__} under context parallelism"
    return UnreadableTable(GapReason.BACKEND_TABLE_UNREAD.message(backend=name))


def _torch_native(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    return KernelTables([])


def _intel_amx(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    return KernelTables([], [])


def _flash_attention(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    def paged(page_table: Tensor) -> list[BlockTable]:
        return [PagedBlockTable(page_table, backend.page_size, metadata.cache_seqlens_int32)]

    if any(getattr(metadata, name, None) is not None for name in ("swa_spec_metadata", "pa_swa_page_table")):
        raise UnreadableTable(GapReason.LOCAL_TABLE_UNREAD.message())
    if getattr(metadata, "zigzag_page_table", None) is not None:
        raise unread_under_context_parallelism(backend)
    if getattr(backend, "has_local_attention", False):
        local = _local_tables(backend, metadata)
        return KernelTables(paged(metadata.page_table), [], metadata.swa_out_cache_loc, local=local)
    if metadata.swa_page_table is None:
        return KernelTables(paged(metadata.page_table))
    return KernelTables(paged(metadata.page_table), paged(metadata.swa_page_table), metadata.swa_out_cache_loc)


def _local_tables(backend: Any, metadata: Any) -> LocalTables:
    """Only where the local layers have a pool of their own. 0.5.19 has no builder, and varies the size of a chunk."""
    local = metadata.local_attn_metadata
    builder = getattr(backend, "local_attn_builder", None)
    if local is None or builder is None or metadata.swa_page_table is None:
        raise UnreadableTable(GapReason.LOCAL_TABLE_UNREAD.message())
    tensors = local.local_block_table, local.local_seqused_k, local.local_query_start_loc
    return LocalTables(*tensors, backend.page_size, builder.attention_chunk_size)


def _triton(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    full = RaggedBlockTable(metadata.kv_indptr, metadata.kv_indices)
    if hasattr(metadata, "windows"):
        windows = [(window.kv_indptr, window.kv_indices) for window in metadata.windows.values()]
    else:
        windows = [(metadata.window_kv_indptr, metadata.window_kv_indices)]
    if len(windows) != 1 or windows[0][1] is None:
        return KernelTables([full])
    return KernelTables([full], [RaggedBlockTable(*windows[0], tail_of=full)], metadata.swa_out_cache_loc)


def _flashinfer(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    """SGLang gives FlashInfer pages of one slot. With a sliding window there are two wrappers, the window's first."""
    wrappers = metadata.decode_wrappers if hasattr(metadata, "decode_wrappers") else metadata.prefill_wrappers
    if getattr(backend, "dq_page_table", None) is not None:
        raise UnreadableTable(GapReason.DEQUANTISED_CACHE_UNREAD.message())
    if getattr(metadata, "cp_wrapper", None) is not None:
        raise unread_under_context_parallelism(backend)
    *windows, full = (
        RaggedBlockTable(wrapper._paged_kv_indptr_buf, wrapper._paged_kv_indices_buf) for wrapper in wrappers
    )
    use_ragged = getattr(metadata, "use_ragged", False)
    swa: list[BlockTable] = [window._replace(tail_of="prefix" if use_ragged else full) for window in windows]
    return KernelTables([full], swa or None, metadata.swa_out_cache_loc)


def _mla(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    """Several MLA backends decode with a kernel of their own, and leave prefill to FlashInfer."""
    if getattr(metadata, "block_kv_indices", None) is not None:
        seq_lens = getattr(metadata, "seq_lens_k", None)
        return KernelTables([PagedBlockTable(metadata.block_kv_indices, backend.page_size, seq_lens)])
    if getattr(metadata, "use_ragged", False) or hasattr(metadata, "fallback_to_flashinfer_impl"):
        return KernelTables([])
    wrapper = metadata.decode_wrapper if hasattr(metadata, "decode_wrapper") else metadata.prefill_wrapper
    return KernelTables([RaggedBlockTable(wrapper._kv_indptr_buf, wrapper._kv_indices_buf)])


def _dsa(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    """The indexer has a table of pages, and attention one of slots. Target verify has a row per draft token."""
    rows_per_req = backend.speculative_num_draft_tokens if mode.is_target_verify() else 1
    tables = (metadata.real_page_table, metadata.page_size), (metadata.page_table_1, 1)
    seq_lens = metadata.cache_seqlens_int32
    return KernelTables(
        [PagedBlockTable(table[::rows_per_req], size, seq_lens) for table, size in tables if table is not None]
    )


def _deepseek_v4(backend: Any, metadata: Any, mode: Any) -> KernelTables:
    """`pooled` reads its tables. A graph builds them as it runs; until then the metadata has only their inputs."""
    if type(metadata).__name__ != "DSV4Metadata":
        raise UnreadableTable(GapReason.DECODE_GRAPH_UNREAD.message())
    return KernelTables([], [], metadata.core_attn_metadata.swa_out_cache_loc)


# By exact class: a model's own subclass may build other tables.
_READERS: dict[str, Callable[[Any, Any, Any], KernelTables]] = {
    "TorchNativeAttnBackend": _torch_native,
    "IntelAMXAttnBackend": _intel_amx,
    "TritonAttnBackend": _triton,
    "FlashInferAttnBackend": _flashinfer,
    "DeepseekSparseAttnBackend": _dsa,
    "DeepseekV4AttnBackend": _deepseek_v4,
    **dict.fromkeys(("FlashAttentionBackend", "TRTLLMHAAttnBackend"), _flash_attention),
    **dict.fromkeys(("FlashInferMLAAttnBackend", "FlashMLABackend", "CutlassMLABackend"), _mla),
    **dict.fromkeys(("TRTLLMMLABackend", "CuteDslMLABackend", "CuteDslMLAPrefillBackend"), _mla),
}
_WITHOUT_OWN_TABLE = (_torch_native, _intel_amx)


def full_attn_backend(backend: Any, mode: Any) -> Any:
    while type(backend).__name__ == "HybridAttnBackend" or "full_attn_backend" in vars(backend):
        backend = getattr(backend, "full_attn_backend", None) or backend._select_backend(mode)
    return backend


def reads_req_to_token(backend: Any, mode: Any) -> bool:
    return _READERS.get(type(full_attn_backend(backend, mode)).__name__) in _WITHOUT_OWN_TABLE


def _forward_metadata(backend: Any, mode: Any) -> Any:
    if hasattr(backend, "forward_decode_metadata"):  # TRT-LLM's MLA kernels
        if mode.is_decode() or mode.is_target_verify():
            return backend.forward_decode_metadata
        if not backend.forward_prefill_metadata.fallback_to_flashinfer_impl:
            return backend.forward_prefill_metadata
    return backend.forward_metadata


def current_metadata(backend: Any, mode: Any) -> list[Any]:
    """Every metadata object that the backend has. Before a pass, these are left from earlier ones."""
    owners = full_attn_backend(backend, mode), getattr(backend, "linear_attn_backend", None)
    names = "forward_metadata", "forward_decode_metadata", "forward_prefill_metadata"
    return [getattr(owner, name, None) for owner in owners for name in names]


class BackendMetadata:
    """A backend's `forward_metadata` for one step or, when a CUDA graph is captured, for each of its replays."""

    def __init__(self, backend: Any, mode: Any, for_replays: bool = False) -> None:
        self._backend = full_attn_backend(backend, mode)
        self._mode = mode
        self._reader = _READERS.get(type(self._backend).__name__)
        metadata = _forward_metadata(self._backend, mode) if self._reader else None
        if for_replays and self._reader is _deepseek_v4:
            metadata = borrowed(metadata)
        # A graph keeps the tensors that it was captured with, whatever becomes of the object that held them.
        self._metadata = copy.copy(metadata) if for_replays else metadata
        self._linear_backend = getattr(backend, "linear_attn_backend", None)
        linear_metadata = self._linear_backend and self._linear_backend.forward_metadata
        self._mamba_cache_indices = linear_metadata and linear_metadata.mamba_cache_indices
        self._originals = None if self._reader in _WITHOUT_OWN_TABLE else metadata, linear_metadata

    def is_stale(self, metadata_before: list[Any]) -> bool:
        """A step outside a graph makes new metadata. If it has not, this is not what its kernels got."""
        return any(own is old for own in self._originals for old in metadata_before if old is not None)

    def tables(self) -> KernelTables:
        if self._reader is None:
            raise UnreadableTable(GapReason.BACKEND_TABLE_UNREAD.message(backend=type(self._backend).__name__))
        tables = self._reader(self._backend, self._metadata, self._mode)._replace(metadata=self._metadata)
        needs_clearing = type(self._linear_backend).__name__ in _NEED_CLEARING
        return tables._replace(mamba_cache_indices=self._mamba_cache_indices, needs_clearing=needs_clearing)


# By decode graph runner and batch size. A replay runs no Python, and leaves the backend's own metadata stale.
_captured: "weakref.WeakKeyDictionary[Any, dict[int, BackendMetadata]]" = weakref.WeakKeyDictionary()


def capture_one_shape(original: Callable[..., Any], runner: Any, /, size: int, *args: Any, **kwargs: Any) -> Any:
    """Graphs are captured before there is a session. This only takes references, once the capture is over."""
    result = original(runner, size, *args, **kwargs)
    with contextlib.suppress(Exception):  # its replays become a gap
        _captured.setdefault(runner, {}).pop(size, None)
        _captured[runner][size] = BackendMetadata(runner.attn_backend, runner.capture_forward_mode, for_replays=True)
    return result


def captured_metadata(runner: Any) -> BackendMetadata | None:
    """That of the graph which the runner has just replayed."""
    by_size = _captured.get(runner)
    return by_size.get(runner.bs) if by_size else None
