"""What the collector, which samples GPUs, and the analysis of its samples agree on."""

SHARED_GPU, UNCORRECTED_ECC = "shared-gpu", "uncorrected-ecc"
NO_ANSWER, NOT_RECORDED = "no answer", "not recorded"  # why samples are missing, beside NVML's own errors

READING_SECONDS = 2.0
REPEAT_SECONDS = 60.0  # a sample that has not changed is stored this often


def bare_uuid(uuid: object) -> str:
    """A pool names even a MIG instance as `GPU-...`, where NVML says `MIG-...`."""
    return str(uuid).removeprefix("GPU-").removeprefix("MIG-")
