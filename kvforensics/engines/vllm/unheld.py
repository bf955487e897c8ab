"""The connectors through which KV leaves before the guard has checked it. The guard and `doctor` both ask here.

Each `Setup` describes one connector: `kv_connector`, `kv_role`, its extra config, and LMCache's `enable_pd`.
"""

from kvforensics.engines.modes import Setup
from kvforensics.engines.vllm.held_stores import why_saves_unheld

MOONCAKE_TRANSFERS = ("MooncakeConnector", "MooncakePullConnector")
_TRANSFERS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector", "MoRIIOConnector", *MOONCAKE_TRANSFERS)
_USE_ANOTHER = "use NixlConnector or MooncakeConnector"


def is_decode(connector: Setup) -> bool:
    is_transfer = connector.value("kv_connector") in _TRANSFERS or connector.on("enable_pd")
    return is_transfer and connector.value("kv_role") == "kv_consumer"


def why_unheld(connector: Setup) -> str | None:
    """The cause and the next step, or None if nothing leaves unchecked."""
    return why_saves_unheld(connector) or _why_sends_unheld(connector)


def _why_sends_unheld(connector: Setup) -> str | None:
    name = connector.value("kv_connector")
    if connector.value("kv_role") == "kv_consumer":
        return None
    if name in MOONCAKE_TRANSFERS and connector.value("transfer_mode") == "layerwise":
        return f"{name} sends each layer's KV to decode before it is checked; leave out transfer_mode=layerwise"
    if name == "MoRIIOConnector":
        return f"{name} can send KV to decode before it is checked; {_USE_ANOTHER}"
    if connector.on("enable_pd"):
        return f"LMCache's enable_pd is untested under the guard, and may send decode unchecked KV; {_USE_ANOTHER}"
    return None
