"""The options that `capture` and `collect` share."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from kvforensics.cli import live_options
from kvforensics.collector.config import socket_path_in
from kvforensics.errors import BadInput
from kvforensics.events.settings import TENSOR_MODES, Settings

_MIN_KEEP = 4_000_000
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def parse_size(flag: str, text: str) -> int:
    """In bytes. As in Kubernetes, M is a million and Mi is 2 to the 20th."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())):
        raise BadInput(f"{flag} {text!r} is not a size; write it like 10G, 500MB or 64MiB")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        metavar="SIZE",
        help="be a flight recorder: keep the latest events, and those around findings, within this size (as 10G)",
    )
    parser.add_argument("--standby", action="store_true", help="record nothing until `kvforensics start DIR`")
    parser.add_argument(
        "--tensors",
        choices=TENSOR_MODES,
        default=Settings.tensors,
        help="what to keep of the KV (default: %(default)s); `findings` and `all` store it raw, which reveals the text",
    )
    parser.add_argument("--tokens", action="store_true", help="store token ids, which reveal the text")
    parser.add_argument(
        "--key-file",
        type=Path,
        metavar="FILE",
        help="a secret that captures share so that they can be joined; made if missing",
    )
    parser.add_argument(
        "--tenant-header",
        metavar="NAME",
        help="the HTTP header that names a request's tenant; a credential is stored only as a keyed digest",
    )
    parser.add_argument(
        "--tenant-pattern", metavar="REGEX", help="finds the tenant in a request's id, as its first group"
    )
    parser.add_argument(
        "--fingerprint-mib",
        type=float,
        default=Settings.fingerprint_mib,
        metavar="MIB",
        help="the most KV that the rolling sweep reads again every eighth step (default: %(default)g); "
        "writes, copies and receipts are always fingerprinted",
    )
    live_options.add_arguments(parser)


def given_flags(arguments: argparse.Namespace) -> list[str]:
    """The recording flags whose values differ from their defaults."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    return [f"--{name.replace('_', '-')}" for name, default in defaults.items() if getattr(arguments, name) != default]


def settings(arguments: argparse.Namespace) -> Settings:
    if not 0 < arguments.fingerprint_mib < math.inf:
        raise BadInput("--fingerprint-mib must be above 0; for no fingerprints, use --tensors none")
    try:
        if arguments.tenant_pattern is not None and not re.compile(arguments.tenant_pattern).groups:
            raise re.error("it has no group")
    except re.error as error:
        raise BadInput(f"--tenant-pattern cannot be used ({error}); write it like '^([a-z]+)-'") from None
    if arguments.tenant_header is not None and not _HEADER_NAME.fullmatch(arguments.tenant_header):
        # The message does not quote the value, which may hold a credential.
        raise BadInput("--tenant-header takes only the header's name, such as X-Tenant or Authorization")
    names = ("tensors", "tokens", "fingerprint_mib", "tenant_pattern", "tenant_header")
    socket = socket_path_in(arguments.socket_dir) if arguments.socket_dir else ""
    options = {name: getattr(arguments, name) for name in names}
    return Settings(socket, has_peers=bool(arguments.peer), has_shared_socket=bool(socket), **options)


def collector_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of a `CollectorConfig` that these flags set."""
    keep = None if arguments.keep is None else parse_size("--keep", arguments.keep)
    if keep is not None and keep < _MIN_KEEP:
        raise BadInput(f"--keep {arguments.keep} is too little; give at least 4MB")
    key_file = arguments.key_file and str(arguments.key_file.absolute())
    return {"key_file": key_file, "keep": keep, "standby": arguments.standby, "live": live_options.options(arguments)}
