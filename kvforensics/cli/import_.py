"""Make a capture from a file of events, one JSON object a line."""

import argparse
import sys
from pathlib import Path

from kvforensics.cli import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("events", type=Path, metavar="EVENTS.jsonl", help="plain or gzipped; - for standard input")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the new capture's folder")
    parser.add_argument("--tokens", action="store_true", help="store token ids, which reveal the text")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.collector.importing import import_events

    events = import_events(arguments.events, arguments.output, arguments.tokens)
    print(f"Imported {events:,} events. {shared.next_step('analyze', arguments.output)}", file=sys.stderr)
    return 0
