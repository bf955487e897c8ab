"""LMCache has settings of its own, some of which change KV between its save and its load."""

from pathlib import Path

import yaml

from kvforensics.doctor.host import Host
from kvforensics.doctor.settings import EngineSettings, is_on, value_of


def changes_kv(engine_settings: EngineSettings, host: Host) -> bool | None:
    """Whether it compresses with a loss, or blends KV from other contexts. None if its file cannot be read."""
    settings: EngineSettings = {}
    if path := value_of(engine_settings, "lmcache_config_file") or host.environment.get("LMCACHE_CONFIG_FILE"):
        try:
            settings = {name: str(value) for name, value in yaml.safe_load(Path(path).read_bytes()).items()}
        except (OSError, ValueError, AttributeError, yaml.YAMLError):
            return None
    for name in ("remote_serde", "enable_blending"):
        if value := host.environment.get(f"LMCACHE_{name.upper()}"):
            settings[name] = value
        for key, value in engine_settings.items():
            if key.endswith(f".lmcache.{name}"):
                settings[name] = value
    blends = is_on(settings, "enable_blending") and settings["enable_blending"] != "0"
    return blends or (is_on(settings, "remote_serde") and settings["remote_serde"] != "naive")
