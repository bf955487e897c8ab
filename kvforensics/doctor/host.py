"""What `doctor` knows of a deployment besides its command line and log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvforensics.doctor import model_config
from kvforensics.doctor.model_config import ModelConfig

NVIDIA_GPUS = ("hopper", "blackwell", "ampere")  # the first is assumed
HARDWARE = (*NVIDIA_GPUS, "amd", "cpu")


@dataclass(frozen=True)
class Host:
    environment: Mapping[str, str] = field(default_factory=dict)
    hardware: str | None = None  # one of HARDWARE
    model_config: Path | None = None
    draft_config: Path | None = None
    may_download: bool = False

    def is_set(self, variable: str) -> bool:
        return self.environment.get(variable, "").lower() not in ("", "0", "false", "no", "n")

    def hardware_of(self, version: str | None) -> str:
        """As given, or as the engine's build and its variables suggest."""
        build = (version or "").partition("+")[2]
        if self.hardware:
            return self.hardware
        if "rocm" in build or any(map(self.is_set, ("VLLM_ROCM_USE_AITER", "SGLANG_USE_AITER", "ROCM_PATH"))):
            return "amd"
        return "cpu" if "cpu" in build or self.is_set("SGLANG_USE_CPU_ENGINE") else NVIDIA_GPUS[0]

    def config_of(
        self,
        model: str | None,
        given: Path | None,
        revision: str | None,
        download_dir: str | None,
        overrides: Mapping[str, Any],
    ) -> ModelConfig | None:
        path = given
        if path is None and model:
            path = model_config.find_config(model, revision or "main", download_dir, self.environment)
            if path is None and self.may_download:
                path = model_config.download_config(model, revision or "main")
        return model_config.read_config(path, overrides) if path else None
