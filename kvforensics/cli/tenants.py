"""Say whose data was read and whom to notify, or write their letters."""

import argparse
import json
from pathlib import Path

import kvforensics
from kvforensics.cli import credential, open_options, shared
from kvforensics.errors import BadInput
from kvforensics.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    shared.add_json_argument(parser, "the table")
    parser.add_argument("--letters", type=Path, metavar="DIR", help="write a letter to each tenant who must be told")
    parser.add_argument("--export", metavar="TENANT", help="write this tenant's facts, naming no other, to -o")
    parser.add_argument(
        "--credential",
        action="store_true",
        help="only the tenant with this API key or token, which is asked for or read from standard input; "
        "with -o, write its facts",
    )
    parser.add_argument("--key-file", type=Path, metavar="FILE", help="for --credential: the one given to `capture`")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="ending in .csv or .md")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.tenants.notification import tenant_statuses
    from kvforensics.analysis.views import terminal
    from kvforensics.report.letter_folder import write_letters

    if arguments.credential and arguments.export is not None:
        raise BadInput("--credential names the tenant already; leave out --export, and give -o FILE")
    if arguments.letters and (arguments.credential or arguments.export is not None or arguments.json):
        raise BadInput("--letters writes to all who must be told; leave out --export, --credential and --json")
    if arguments.key_file and not arguments.credential:
        raise BadInput("--key-file is only for --credential; analysis needs no key")
    if not arguments.credential and (arguments.export is None) != (arguments.output is None):
        raise BadInput("give --export and -o together, as in: --export acme -o acme.md")
    digest = credential.read_digest(arguments.key_file) if arguments.credential else None
    capture = open_options.open_capture(arguments, cache="recall")
    tenant = credential.find_tenant(capture.analysis, digest) if digest else arguments.export
    if arguments.output:
        kvforensics.export_tenant(capture, tenant, arguments.output)
        print(f"Wrote {arguments.output}")
        return 0
    statuses = [status for status in tenant_statuses(capture.analysis) if digest is None or status.tenant == tenant]
    if arguments.json:
        print(json.dumps({"tenants": [status.to_dict() for status in statuses]}))
    else:
        print(terminal.tenant_table(statuses))
    if arguments.letters:
        letters = write_letters(capture, arguments.letters)
        wrote = [f"Wrote {letters.files[tenant]}, for {tenant}" for tenant in letters.written]
        print("", *map(printable, [*wrote, *letters.remarks]), sep="\n")
    elif not arguments.json and digest is None and any(status.must_be_told for status in statuses):
        print(shared.next_step("tenants", *arguments.paths, *capture.analysis.options.flags, "--letters", "letters"))
    return 0
