"""The flags for alerts, metrics and peers, which `capture` and `collect` share."""

import argparse
import ipaddress
import re

from kvforensics.collector.live_options import HostPort, LiveOptions
from kvforensics.errors import BadInput

_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]{1,253})):)?(?P<port>\d{1,5})", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("alerts")
    group.add_argument(
        "--on-finding",
        metavar="COMMAND",
        help="a shell command to run for each finding, with the alert as a JSON line on its standard input",
    )
    group.add_argument("--metrics", metavar="[HOST:]PORT", help="serve Prometheus metrics (default host: loopback)")
    group.add_argument(
        "--listen",
        metavar="[HOST:]PORT",
        help="on a prefill node: tell decode nodes' collectors what was sent (default host: loopback)",
    )
    group.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="on a decode node: a prefill node's --listen; repeat it, or give a name that resolves to several",
    )


def _parse_address(flag: str, text: str, default_host: str | None) -> HostPort:
    match = _ADDRESS.fullmatch(text)
    host = match and (match["v6"] or match["host"] or default_host)
    if not match or not host or not 0 < int(match["port"]) < 1 << 16:
        examples = "9400, 0.0.0.0:9400" if default_host else "prefill-0:9401, 10.0.0.5:9401"
        raise BadInput(f"{flag} {text!r} is not an address with a port; write it like {examples} or [::1]:9400")
    return HostPort(host, int(match["port"]))


def _bind_address(flag: str, text: str | None) -> HostPort | None:
    """An IP address and never a host name, since a slow resolver would stall the collector."""
    if text is None:
        return None
    host, port = _parse_address(flag, text, _LOOPBACK)
    try:
        return HostPort(_LOOPBACK if host == "localhost" else str(ipaddress.ip_address(host)), port)
    except ValueError:
        raise BadInput(
            f"{flag} takes an IP address of this host, not {host!r}; for all, write 0.0.0.0:{port}"
        ) from None


def options(arguments: argparse.Namespace) -> LiveOptions:
    if (arguments.listen is not None or arguments.peer) and not arguments.key_file:
        raise BadInput("--listen and --peer need --key-file; give every node's collector a copy of the same file")
    if arguments.on_finding is not None and not arguments.on_finding.strip():
        raise BadInput("--on-finding is empty; give it a shell command, or leave it out")
    metrics = _bind_address("--metrics", arguments.metrics)
    listen = _bind_address("--listen", arguments.listen)
    if metrics and metrics == listen:
        raise BadInput(f"--metrics and --listen are both {metrics}; give each its own port")
    peers = tuple(dict.fromkeys(_parse_address("--peer", text, None) for text in arguments.peer))
    return LiveOptions(on_finding=arguments.on_finding, metrics=metrics, listen=listen, peers=peers)
