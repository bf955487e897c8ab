"""The calls into NVML. Any of them can hang, so none may run on the collector's main thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # a MIG instance's handle, where only a whole GPU's will do
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,  # processes started faster than they could be listed
    pynvml.NVML_ERROR_CORRUPTED_INFOROM,
)
# In order of preference. Under MIG the volatile counts are unavailable.
_ECC_COUNTERS = {"volatile": pynvml.NVML_VOLATILE_ECC, "aggregate": pynvml.NVML_AGGREGATE_ECC}


class NoDriver(Exception):
    pass


class Gpu(NamedTuple):
    """A GPU or a MIG instance. A value that NVML does not give is None."""

    fields: dict[str, Any]
    pids: frozenset[int] | None = None
    mps: bool = False  # one of the PIDs is an MPS server's


class Nvml:
    def __init__(self) -> None:
        self._initialized = False
        self._uuids: dict[int, list[str]] = {}  # of each GPU and its instances, by index; a lost GPU gives none

    def read(self) -> list[Gpu]:
        """A GPU that fails has only the fields `error` and `uuid`, which is None if it was never known."""
        try:
            if not self._initialized:
                pynvml.nvmlInit()
                self._initialized = True
            driver = _optional(pynvml.nvmlSystemGetDriverVersion)
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value in _NO_DRIVER and not self._uuids:
                raise NoDriver from None
            self.close()
            return failed([uuid for uuids in self._uuids.values() for uuid in uuids], str(error))
        return [gpu for index in range(count) for gpu in self._read_with_instances(index, driver)]

    def close(self) -> None:
        if self._initialized:
            self._initialized = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _read_with_instances(self, index: int, driver: str | None) -> list[Gpu]:
        try:
            handle = _optional(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is None:  # a container is refused the GPUs that are not its own
                return []
            gpu = _read_gpu(handle, driver=driver, mig=_is_mig_enabled(handle))
            gpus = [gpu]
            for instance in _mig_instances(handle) if gpu.fields["mig"] else ():
                gpus.append(_read_gpu(instance, driver=driver, mig=True, parent=gpu.fields["uuid"]))
        except pynvml.NVMLError as error:
            return failed(self._uuids.get(index, []), str(error))
        self._uuids[index] = [gpu.fields["uuid"] for gpu in gpus]
        return gpus


def failed(uuids: list[str], error: str) -> list[Gpu]:
    return [Gpu({"uuid": uuid, "error": error}) for uuid in uuids] or [Gpu({"uuid": None, "error": error})]


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise


def _is_mig_enabled(handle: object) -> bool | None:
    modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    return None if modes is None else bool(modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _mig_instances(handle: object) -> Iterator[object]:
    for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if (instance := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            yield instance


def _read_gpu(handle: object, **known: object) -> Gpu:
    # Version 2 leaves out what the driver reserves, as nvidia-smi does.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    mps_clients = _optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle) or []
    pids = None if processes is None else frozenset(process.pid for process in [*processes, *mps_clients])
    fields = {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": _optional(pynvml.nvmlDeviceGetName, handle),
        **known,
        "memory_used": None if memory is None else memory.used,
        "memory_total": None if memory is None else memory.total,
        **_read_ecc(handle),
        "processes": None if pids is None else len(pids),
    }
    return Gpu(fields, pids, bool(mps_clients))


def _read_ecc(handle: object) -> dict[str, Any]:
    for name, counter in _ECC_COUNTERS.items():
        corrected, uncorrected = (
            _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, counter)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        if uncorrected is not None:
            return {"ecc_counter": name, "ecc_corrected": corrected, "ecc_uncorrected": uncorrected}
    return dict.fromkeys(("ecc_counter", "ecc_corrected", "ecc_uncorrected"))
