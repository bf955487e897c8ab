"""Estimate from a gateway's log how far an incident went."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import kvforensics
from kvforensics.cli import open_options, shared
from kvforensics.text import printable

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", type=Path, metavar="LOG", help="a gateway's request log, or a folder of its pages")
    add("paths", nargs="*", type=Path, metavar="PATH", help="a capture folder or one .h5 file, to find the trigger in")
    add("--where", metavar="CONDITION", help='the requests to suspect, such as "prompt_tokens > 681280"')
    add("--only", metavar="CONDITION", help="the rows that reached this deployment, such as \"model == 'glm'\"")
    add("--restart", action="append", default=[], metavar="TIME", help="when all pools were empty; may be repeated")
    add("--pool-size", type=int, metavar="SLOTS", help="the slots of all pools together, to rank tenants by")
    open_options.add_column_argument(parser)
    open_options.add_time_arguments(parser)
    output = parser.add_mutually_exclusive_group()
    shared.add_json_argument(output)
    output.add_argument("--csv", choices=("responses", "tenants"), help="print one whole table of estimates as CSV")


def run(arguments: argparse.Namespace) -> int:

    result = kvforensics.scope(
        arguments.log,
        kvforensics.open(*arguments.paths, trace=False) if arguments.paths else None,
        where=arguments.where,
        only=arguments.only,
        restarts=arguments.restart,
        pool_size=arguments.pool_size,
        columns=open_options.columns(arguments),
        time_zone=arguments.time_zone,
        date_order=arguments.date_order,
    )
    if arguments.json:
        print(json.dumps(result.to_dict()))
    elif arguments.csv:
        _print_csv(result.estimated_responses if arguments.csv == "responses" else result.estimated_tenants)
        for note in result.notes:
            print(f"Note: {printable(note)}.", file=sys.stderr)
    else:
        print(f"{result}\nNext: for a whole list, add --csv responses or --csv tenants")
    return 0


def _print_csv(table: "pd.DataFrame") -> None:
    from kvforensics.report.output import write_csv

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    cells = table.astype(object).where(table.notna(), "").to_numpy()
    write_csv(sys.stdout, [table.columns, *cells], line_end="\n")
