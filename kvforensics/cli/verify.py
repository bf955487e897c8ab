"""Check a capture against its manifest, and name what was changed, removed or added."""

import argparse
import json
from pathlib import Path

from kvforensics.cli import shared
from kvforensics.errors import BadInput
from kvforensics.store import listing, manifest
from kvforensics.store.folder import each_capture
from kvforensics.text import printable

_EXIT_STATUSES = {"intact": 0, "altered": 1, "unsealed": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a capture folder, or a folder of those")
    parser.add_argument("--digest", metavar="SHA256", help="the manifest's digest, as `capture` printed it")
    shared.add_json_argument(parser, "the result")
    parser.epilog = "Exit status: 0 intact, 1 altered, 2 bad input, 3 no manifest."


def run(arguments: argparse.Namespace) -> int:
    folders = each_capture([arguments.folder.expanduser()])
    if len(folders) > 1 and arguments.digest:
        raise BadInput(f"a digest is of one capture's manifest; give one of {', '.join(map(printable, folders))}")
    statuses = {_verify(folder, arguments) for folder in folders}
    return _EXIT_STATUSES["altered"] if _EXIT_STATUSES["altered"] in statuses else max(statuses)


def _verify(folder: Path, arguments: argparse.Namespace) -> int:
    result = manifest.verify(folder, arguments.digest)
    if arguments.json:
        print(json.dumps(result))
        return _EXIT_STATUSES[result["state"]]
    lines = [f"{result['state'].upper()}  {result['folder']}"]
    lines += [f"    {how}: {name}" for how in ("changed", "removed", "added") for name in result[how]]
    lines += [f"    not evidence, and never analysed: {name}" for name in result["others"]]
    if result["state"] == "unsealed":
        lines.append(
            "It has no manifest: it is still being recorded, its collector was killed, or the file was removed."
        )
        files = "*.h5 *.findings" if listing.findings_files(folder) else "*.h5"
        lines.append(f"To take custody from now on, run in that folder: sha256sum {files} > {manifest.NAME}")
    elif result["manifest"]:
        lines.append(f"The manifest's own SHA-256 is {result['manifest']}")
    print(*map(printable, lines), sep="\n")
    return _EXIT_STATUSES[result["state"]]
