"""`capture` puts this folder on PYTHONPATH, so that every Python in the command runs this file at start.

It makes `kvforensics` importable, and none of its dependencies, and loads an adapter when its engine is imported.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_ADAPTERS = {
    "sglang.srt.managers.detokenizer_manager": "kvforensics.engines.sglang.serve",
    "sglang.srt.managers.scheduler": "kvforensics.engines.sglang.hooks",
    "sglang.srt.managers.tokenizer_manager": "kvforensics.engines.sglang.serve",
    "sglang.srt.entrypoints.engine": "kvforensics.engines.sglang.serve",
    "sglang.srt.entrypoints.grpc_server": "kvforensics.engines.sglang.serve",
    "sglang.srt.entrypoints.http_server": "kvforensics.engines.sglang.serve",
    "transformers.generation.continuous_batching": "kvforensics.engines.transformers.hooks",
    "transformers.cli.serving.model_manager": "kvforensics.engines.transformers.serve",
    "vllm.v1.engine.core": "kvforensics.engines.vllm.hooks",
    "vllm.v1.worker.worker_base": "kvforensics.engines.vllm.hooks",
    "vllm.entrypoints.launchers.app": "kvforensics.engines.vllm.serve",
    "vllm.v1.engine.async_llm": "kvforensics.engines.vllm.serve",
    "vllm.v1.engine.input_processor": "kvforensics.engines.vllm.mm_front_end",
    "vllm.v1.engine.llm_engine": "kvforensics.engines.vllm.serve",
    "vllm.v1.utils": "kvforensics.engines.vllm.serve",
}
if "KVFORENSICS_DELAYS" in os.environ:  # only under `audit`
    _ADAPTERS |= dict.fromkeys(
        (
            "nixl._api",
            "nixl_cu12._api",
            "nixl_cu13._api",
            "nixl_rocm._api",
            "sglang.srt.disaggregation.mooncake.conn",
            "sglang.srt.managers.cache_controller",
            "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller",
            "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector",
            "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store.worker",
            "vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker",
        ),
        "kvforensics.engines.delays",
    )

TYPE_CHECKING = False  # importing `typing` would slow every Python's start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _AdapterLoader:
    """Runs an engine's module with its real loader, and then installs the adapter for it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            importlib.import_module(_ADAPTERS[module.__name__]).install(module)
        except Exception as error:
            _report(module.__name__, error)


def _report(module: str, error: Exception) -> None:
    try:
        from kvforensics.events.gap_reasons import GapReason
        from kvforensics.probe.transport.client import report_unrecorded

        why = GapReason.ADAPTER_NOT_LOADED.message(module=module, error=type(error).__name__)
        report_unrecorded(module.split(".")[0], why)
    except Exception:  # not even the probe can be imported here, or `--guard strict` refuses to start
        print(f"kvforensics: the adapter for {module} could not be loaded ({type(error).__name__})", file=sys.stderr)
        if importlib.import_module("json").loads(os.environ["KVFORENSICS_CAPTURE"]).get("guard") == "strict":
            raise


class _AdapterFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "kvforensics":
            return importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        if name not in _ADAPTERS:
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, path, target) if finder is not self and hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = _AdapterLoader(spec.loader)
                spec.loader = loader
                return spec
        return None


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if "KVFORENSICS_CAPTURE" in os.environ:
    sys.meta_path.insert(0, _AdapterFinder())
_run_shadowed_sitecustomize()
