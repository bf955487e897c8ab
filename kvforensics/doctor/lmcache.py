"""LMCache has settings of its own, some of which change KV between its save and its load."""

from pathlib import Path

import yaml

from kvforensics.doctor.host import Host
from kvforensics.doctor.settings import EngineSettings, is_on, value_of


def _read(engine_settings: EngineSettings, host: Host, *names: str) -> EngineSettings | None:
    """Its settings, with what the environment and the engine's flags say of these. None if its file cannot be read."""
    settings: EngineSettings = {}
    if path := value_of(engine_settings, "lmcache_config_file") or host.environment.get("LMCACHE_CONFIG_FILE"):
        try:
            settings = {name: str(value) for name, value in yaml.safe_load(Path(path).read_bytes()).items()}
        except (OSError, ValueError, AttributeError, yaml.YAMLError):
            return None
    for name in names:
        if value := host.environment.get(f"LMCACHE_{name.upper()}"):
            settings[name] = value
        for key, value in engine_settings.items():
            if key.endswith(f".lmcache.{name}"):
                settings[name] = value
    return settings


def _is_true(settings: EngineSettings, name: str) -> bool:
    return is_on(settings, name) and settings[name] != "0"


def changes_kv(engine_settings: EngineSettings, host: Host) -> bool | None:
    """Whether it compresses with a loss, or blends KV from other contexts. None if its file cannot be read."""
    settings = _read(engine_settings, host, "remote_serde", "enable_blending")
    if settings is None:
        return None
    is_lossy = is_on(settings, "remote_serde") and settings["remote_serde"] != "naive"
    return is_lossy or _is_true(settings, "enable_blending")


def is_disaggregated(engine_settings: EngineSettings, host: Host) -> bool:
    """Whether it moves KV from prefill straight to decode."""
    names = ("enable_pd", "enable_xpyd")  # the second is its former name
    settings = _read(engine_settings, host, *names) or {}
    return any(_is_true(settings, name) for name in names)
