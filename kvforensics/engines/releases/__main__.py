"""Check a new release of vLLM or SGLang for all that its adapter hooks and reads, without importing it."""

import argparse
import sys
from pathlib import Path

from kvforensics.engines.releases.comparison import Kind, compare
from kvforensics.engines.releases.declarations import declarations_of
from kvforensics.engines.releases.source import Source
from kvforensics.errors import BadInput, warn


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m kvforensics.engines.releases", description=__doc__)
    parser.add_argument("tested", type=Path, help="a tested release: its wheel, or the folder that has its package")
    parser.add_argument("new", type=Path, help="the new release, likewise")
    parser.epilog = "Exit status: 1 if something that the adapter uses is gone or has changed, else 0; 2 for bad input."
    arguments = parser.parse_args(argv)
    try:
        tested = Source(arguments.tested, ("vllm", "sglang"))
        new = Source(arguments.new, (tested.engine,))
        adapter = declarations_of(tested.engine)
        changes = compare(adapter, tested, new)
    except BadInput as error:
        warn(str(error))
        return 2

    counts = f"{len(adapter.hook_points)} hook points, {len(adapter.paths)} paths and {len(adapter.names)} names"
    print(f"{tested.engine}: checked {counts}")
    for kind in Kind:
        if lines := [f"    {each.subject}  {each.detail}".rstrip() for each in changes if each.kind is kind]:
            print(f"\n{kind.value}:", *lines, sep="\n")
    print("\nThe source does not show what a method now does. Next, run the engine's tests on the new release.")
    return int(any(change.kind.may_break_adapter for change in changes))


if __name__ == "__main__":
    sys.exit(main())
