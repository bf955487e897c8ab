"""The calls into NVML. Any of them can hang, so none belongs on the collector's own thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_REFUSALS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # a MIG instance's handle, where only a whole GPU's will do
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,  # processes started faster than they could be listed
    pynvml.NVML_ERROR_CORRUPTED_INFOROM,
)
# Under MIG the volatile counts are refused.
_ECC_COUNTERS = {"volatile": pynvml.NVML_VOLATILE_ECC, "aggregate": pynvml.NVML_AGGREGATE_ECC}


class NoDriver(Exception):
    pass


class Gpu(NamedTuple):
    """A GPU or a MIG instance. What NVML refuses to say is None."""

    fields: dict[str, Any]
    pids: frozenset[int] | None = None
    mps: bool = False  # one of the PIDs is an MPS server's


class Nvml:
    def __init__(self) -> None:
        self._open = False
        self._uuids: dict[int, list[str]] = {}  # by index, with its instances': a GPU that is lost no longer says

    def read(self) -> list[Gpu]:
        """One that fails has only `error`, and `uuid` if that was ever known."""
        try:
            self._start()
            driver, count = _ask(pynvml.nvmlSystemGetDriverVersion), pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value in _NO_DRIVER and not self._uuids:
                raise NoDriver from None
            self.close()
            return failed([uuid for uuids in self._uuids.values() for uuid in uuids], str(error))
        return [gpu for index in range(count) for gpu in self._with_instances(index, driver)]

    def _start(self) -> None:
        if not self._open:
            pynvml.nvmlInit()
            self._open = True

    def close(self) -> None:
        if self._open:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _with_instances(self, index: int, driver: str | None) -> list[Gpu]:
        try:
            # A container is refused the GPUs that are not its own.
            if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
                return []
            whole = _gpu(handle, driver=driver, mig=_mig_mode(handle))
            instances = _instances(handle) if whole.fields["mig"] else ()
            gpus = [whole, *(_gpu(each, driver=driver, mig=True, parent=whole.fields["uuid"]) for each in instances)]
        except pynvml.NVMLError as error:
            return failed(self._uuids.get(index, []), str(error))
        self._uuids[index] = [gpu.fields["uuid"] for gpu in gpus]
        return gpus


def failed(uuids: list[str], error: str) -> list[Gpu]:
    return [Gpu({"uuid": uuid, "error": error}) for uuid in uuids] or [Gpu({"uuid": None, "error": error})]


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _REFUSALS:
            return None
        raise


def _mig_mode(handle: object) -> bool | None:
    modes = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    return None if modes is None else bool(modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _instances(handle: object) -> Iterator[object]:
    for index in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if (instance := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            yield instance


def _gpu(handle: object, **known: object) -> Gpu:
    # The second version leaves out what the driver reserves, as nvidia-smi does.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    listed = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    clients = _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle) or []
    pids = None if listed is None else frozenset(process.pid for process in [*listed, *clients])
    fields = {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": _ask(pynvml.nvmlDeviceGetName, handle),
        **known,
        "memory_used": None if memory is None else memory.used,
        "memory_total": None if memory is None else memory.total,
        **_ecc(handle),
        "processes": None if pids is None else len(pids),
    }
    return Gpu(fields, pids, bool(clients))


def _ecc(handle: object) -> dict[str, Any]:
    for name, counter in _ECC_COUNTERS.items():
        corrected, uncorrected = (
            _ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, counter)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        if uncorrected is not None:
            return {"ecc_counter": name, "ecc_corrected": corrected, "ecc_uncorrected": uncorrected}
    return dict.fromkeys(("ecc_counter", "ecc_corrected", "ecc_uncorrected"))
