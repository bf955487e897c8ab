"""Prints the table of modes into the manual: python -m tests.doctor.support_tables"""

import re

from kvforensics.engines.modes import Support
from kvforensics.engines.sglang import modes as sglang_modes
from kvforensics.engines.vllm import modes as vllm_modes
from tests.support import ROOT

TABLES = {"vllm": vllm_modes.MODES, "sglang": sglang_modes.MODES}
_START = "<!-- From the table of modes, by `python -m tests.doctor.support_tables` -->"
_END = "<!-- End of the table of modes -->"
_HEADINGS = {
    Support.VERIFIED: "| Verified | How it was tested |",
    Support.NEVER_CLEAN: "| Never clean: leaks are found, but not ruled out | Why |",
    Support.NOT_RECORDED: "| Not recorded: the engine serves as usual, and a gap names the mode | Why |",
}


def _capitalised(text):
    return text[:1].upper() + text[1:]


def _row(mode):
    details = [mode.why, _capitalised(mode.run) if mode.why else mode.run]
    return f"| {_capitalised(mode.name)} | {'. '.join(filter(None, details))} |"


def block(engine):
    tables = [
        "\n".join([heading, "|---|---|", *(_row(mode) for mode in TABLES[engine] if mode.support is support)])
        for support, heading in _HEADINGS.items()
    ]
    return "\n\n".join([_START, *tables, _END])


def page(engine):
    return ROOT / f"docs/{engine}.md"


if __name__ == "__main__":
    for engine in TABLES:
        pattern = f"{re.escape(_START)}.*{re.escape(_END)}"
        before, after = re.split(pattern, page(engine).read_text(), flags=re.DOTALL)
        page(engine).write_text(before + block(engine) + after)
