"""A model's files, in a folder or on the hub. Only those that are asked for are fetched."""

import importlib
import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from kvforensics.errors import BadInput

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def import_optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInput(f"revealing text needs {module}; in the checkout, run: pip install '.[reveal]'") from None


class ModelFiles:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        folder = Path(name).expanduser()
        self._folder = folder if os.path.isdir(folder) else None
        on_hub = isinstance(name, str) and _HUB_NAME.fullmatch(name) and not os.path.exists(folder)
        if not self._folder and not on_hub:
            raise BadInput(
                f"{self.name} is not a folder; give the folder of the model that was served, or its hub name"
            )

    def find(self, file: str) -> Path | None:
        if self._folder:
            return self._folder / file if os.path.isfile(self._folder / file) else None
        hub = import_optional("huggingface_hub")
        errors = import_optional("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # its HTTP client's errors have no base in common with its own
            raise BadInput(
                f"{self.name} is no folder, and the hub did not give it ({type(error).__name__}); check the name and "
                "your access, or give the model's folder"
            ) from None

    def file(self, file: str) -> Path:
        if path := self.find(file):
            return path
        lack = f"has no {file}" if self._folder else f"is no folder, and its {file} cannot be had from the hub"
        raise BadInput(f"{self.name} {lack}; give the folder of the model that was served, in Hugging Face's layout")

    def json(self, file: str) -> dict[str, Any]:
        try:
            values = json.loads(self.file(file).read_bytes())
        except (OSError, ValueError):
            values = None
        if not isinstance(values, dict):
            raise self.damaged(file)
        return values

    @cached_property
    def config(self) -> dict[str, Any]:
        """For a multimodal model, that of its language model."""
        config = self.json("config.json")
        text_config = config.get("text_config")
        return config | text_config if isinstance(text_config, dict) else config

    def damaged(self, file: str) -> BadInput:
        return BadInput(f"{file} of {self.name} is damaged or may not be read; copy or download it again")
