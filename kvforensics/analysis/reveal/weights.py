"""Single tensors of a safetensors checkpoint, mapped into memory. The safetensors library cannot give numpy fp8."""

import json
import math
from pathlib import PurePath
from typing import Any

import numpy as np

from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.slots.tensors import numpy_dtype
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000
_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
}


class ModelWeights:
    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._headers: dict[str, tuple[dict[str, Any], int]] = {}
        self.files: dict[str, str]  # by tensor
        if not model.find(_INDEX):
            self.files = dict.fromkeys(self._header(_SINGLE)[0], _SINGLE)
            return
        files = model.json(_INDEX).get("weight_map")
        if not isinstance(files, dict) or any(file != PurePath(str(file)).name for file in files.values()):
            raise model.damaged(_INDEX)
        self.files = files

    def _header(self, file: str) -> tuple[dict[str, Any], int]:
        """The file's tensors, and where their bytes start."""
        if file not in self._headers:
            try:
                with self._model.file(file).open("rb") as stream:
                    size = int.from_bytes(stream.read(8), "little")
                    self._headers[file] = dict(json.loads(stream.read(min(size, _MAX_HEADER_BYTES)))), 8 + size
            except (OSError, ValueError, TypeError):
                raise self._model.damaged(file) from None
        return self._headers[file]

    def mapped(self, name: str) -> Array:
        file = self.files[name]
        header, start = self._header(file)
        try:
            kind, shape, (first, stop) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
            if kind not in _TYPES:
                raise BadInput(f"{self._model.name} packs its weights in a way that is not read; give unquantised ones")
            raw = np.memmap(self._model.file(file), np.uint8, "r", start + first, stop - first)
            return np.asarray(raw).view(numpy_dtype(_TYPES[kind])).reshape(shape)
        except (OSError, LookupError, ValueError, TypeError, OverflowError):
            raise self._model.damaged(file) from None

    def get(self, name: str) -> Array | None:
        return self.mapped(name).astype(np.float32) if name in self.files else None

    def matrix(self, stem: str) -> Array | None:
        """A linear layer's weights, times any scales that they have: one, one a row, or one a block."""
        weights = self.get(f"{stem}.weight")
        scales = [self.get(f"{stem}.{name}") for name in ("weight_scale_inv", "weight_scale")]
        scale = next((found for found in scales if found is not None), None)
        if weights is None or scale is None:
            return weights
        scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
        block_size = (self._model.config.get("quantization_config") or {}).get("weight_block_size")
        for axis, length in enumerate(weights.shape):
            block = block_size[axis] if block_size else math.ceil(length / scale.shape[axis])
            scale = scale.take(np.arange(length) // block, axis)
        scaled: Array = weights * scale
        return scaled
