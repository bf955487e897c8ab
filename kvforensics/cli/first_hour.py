"""With no capture: which published leaks apply, and which responses in a gateway's log may have met one."""

import argparse
import json
from pathlib import Path

import kvforensics
from kvforensics.cli import open_options, shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("gateway_log", nargs="?", type=Path, metavar="LOG", help="a gateway's request log, or a folder of its pages")
    shared.add_engine_arguments(parser)
    add("--pool-size", type=int, metavar="TOKENS", help="of a prefill server's pool, if its log is not at hand")
    open_options.add_column_argument(parser)
    open_options.add_time_arguments(parser)
    shared.add_json_argument(parser)
    parser.epilog = "Exit status: 1 a published leak or an answer is suspect, 2 bad input, 3 otherwise. Never 0."


def run(arguments: argparse.Namespace) -> int:
    names = ("sglang", "vllm", "flags", "log", "pool_size", "time_zone", "date_order")
    options = {name: getattr(arguments, name) for name in names}
    result = kvforensics.first_hour(arguments.gateway_log, columns=open_options.columns(arguments), **options)
    print(json.dumps(result.to_dict()) if arguments.json else result)
    return 1 if result.leaks or len(result.echoes) else 3
