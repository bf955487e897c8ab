"""Removes what a stopped request saved to LMCache. It saves within the forward pass, so a save cannot be held."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvforensics.engines.vllm.stores import REMOVALS_ATTRIBUTE, Removal
from kvforensics.probe.guard.requests import GuardedRequest


class _Saved(NamedTuple):
    token_ids: list[int]  # as LMCache hashes them
    start: int  # the chunks before this position are other requests'
    request_configs: Any


class SavedChunks:
    """In the scheduler. Each worker's `StoreRecorder` carries out the removals."""

    def __init__(self) -> None:
        self._saved: dict[str, _Saved] = {}  # by request id, until its last output has left
        self._finished: dict[str, GuardedRequest] = {}  # those that still wait for it
        self._removals: list[Removal] = []

    def build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        metadata = original(scheduler_output)
        for request in metadata.requests:
            if request.save_spec:
                earlier = self._saved.get(request.req_id)
                start = request.save_spec.skip_leading_tokens
                start = min(start, earlier.start) if earlier else start
                self._saved[request.req_id] = _Saved(request.token_ids, start, request.request_configs)
        for guarded in list(self._finished.values()):
            if guarded.is_done and not guarded.stop_reason:
                self._forget(guarded)
        setattr(metadata, REMOVALS_ATTRIBUTE, self._removals)
        self._removals = []
        return metadata

    def has_pending_push_work(self, original: Callable[[], bool], /) -> bool:
        """Keeps the engine stepping, as an idle one would leave the chunks there for other engines to load."""
        return bool(self._finished or self._removals) or original()

    def free_request(self, guarded: GuardedRequest, has_last_output: bool) -> None:
        if guarded.request_id not in self._saved:
            return
        if has_last_output or guarded.stop_reason:
            self._finished[guarded.request_id] = guarded
        else:
            self._forget(guarded)

    def abort(self, guarded: GuardedRequest, position: int | None) -> None:
        if self._finished.get(guarded.request_id) is guarded:
            saved = self._saved[guarded.request_id]
            self._removals.append((saved.token_ids, max(saved.start, position or 0), saved.request_configs))
            self._forget(guarded)

    def _forget(self, guarded: GuardedRequest) -> None:
        self._saved.pop(guarded.request_id, None)
        self._finished.pop(guarded.request_id, None)
