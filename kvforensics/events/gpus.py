"""Constants of the GPU samples, shared by the collector that takes them and the analysis that reads them."""

# Kinds of hazard.
SHARED_GPU = "shared-gpu"
UNCORRECTED_ECC = "uncorrected-ecc"

# Why samples are missing, besides NVML's own errors.
NO_ANSWER = "no answer"
NOT_RECORDED = "not recorded"

READING_SECONDS = 2.0
REPEAT_SECONDS = 60.0  # a sample that has not changed is stored this often


def bare_uuid(uuid: object) -> str:
    """Without its prefix: a pool calls a MIG instance `GPU-...`, where NVML calls it `MIG-...`."""
    return str(uuid).removeprefix("GPU-").removeprefix("MIG-")
