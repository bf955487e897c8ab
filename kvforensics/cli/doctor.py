"""Say whether a deployment can be verified, and which published leaks apply to it. Nothing is started."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.cli import shared
from kvforensics.errors import BadInput
from kvforensics.text import printable

if TYPE_CHECKING:
    from kvforensics.doctor.diagnosis import Diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--sglang VERSION | --vllm VERSION] [--flags=FLAGS] [--log FILE] [options] [-- COMMAND...]"
    shared.add_engine_arguments(parser)
    parser.add_argument(
        "--model-config",
        type=Path,
        metavar="FILE",
        help="the model's config.json, if it is not in the model's folder or in Hugging Face's cache",
    )
    parser.add_argument("--draft-config", type=Path, metavar="FILE", help="the same, for a draft model")
    parser.add_argument("--download", action="store_true", help="fetch a config.json that is not here from the hub")
    parser.add_argument(
        "--hardware",
        choices=("hopper", "blackwell", "ampere", "amd", "cpu"),
        help="decides the default attention backend (default: as the engine's version suggests, or else hopper)",
    )
    parser.add_argument("--strict", action="store_true", help="exit with 3 unless the verdict is `verified`")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the engine's Python or console script; its arguments are read as flags",
    )
    parser.epilog = (
        "Exit status: 0 all is well, 1 a published leak applies, 2 bad input, 3 something would or may go unobserved."
    )


def _guard_coverage(diagnosis: "Diagnosis") -> str:
    refusal = "`--guard strict` would refuse to start."
    if diagnosis.not_recorded:
        return f"none. `--guard` would hold nothing, and {refusal}"
    if diagnosis.unverifiable:
        limits = "".join(f"; {why}" for why in diagnosis.unguarded)
        return f"partial. `--guard` would stop only the wrong reads that are seen{limits}. {refusal}"
    needs = {
        "--peer for each prefill server": diagnosis.receives_kv,
        "one collector for prefill and decode": diagnosis.needs_one_collector,
        "fingerprints": diagnosis.has_store,
    }
    given = " and ".join(need for need, applies in needs.items() if applies)
    given = f", given {given}" if given else ""
    if diagnosis.support is None:
        return f"nothing here stands against it{given}. `--guard strict` checks the rest as the engine starts."
    return f"covered{given}. `--guard` would abort a request that reads wrong KV, before its tokens leave."


def _print_diagnosis(diagnosis: "Diagnosis", *, version_known: bool) -> None:
    from kvforensics.engines.modes import Support

    no_leaks = ["none that we know of"] if version_known else []
    open_leaks = [
        f"whether this leak applies (add --model-config FILE): {leak.describe()}" for leak in diagnosis.open_leaks
    ]
    sections = {
        "Published leaks that apply": [leak.describe() for leak in diagnosis.leaks] or no_leaks,
        "Hazards": diagnosis.hazards,
        "Would go unobserved": list(map(printable, diagnosis.not_recorded + diagnosis.never_clean)),
        "May go unobserved": list(map(printable, diagnosis.unchecked)),
        "Modes, and how each was tested": diagnosis.verified if diagnosis.support is Support.VERIFIED else [],
        "Assumed": diagnosis.assumed,
        "Not examined": [*map(printable, diagnosis.missing), *open_leaks, *diagnosis.unknown],
    }
    for heading, lines in sections.items():
        if lines:
            print(f"\n{heading}", *(f"  - {line}" for line in lines), sep="\n")
    meanings = {
        Support.VERIFIED: "verified. Healthy traffic will be `clean`, and a leak will be named.",
        Support.NEVER_CLEAN: "never clean. Leaks can be found, but not ruled out.",
        Support.NOT_RECORDED: "not recorded. The engine would serve as usual, and the capture be `inconclusive`.",
        None: "cannot tell. The lines above say why.",
    }
    print(f"\nGuard: {_guard_coverage(diagnosis)}")
    print(f"\nVerdict: {meanings[diagnosis.support]}")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.doctor import engine_choice, environment, settings, sglang, vllm, vllm_log
    from kvforensics.doctor.command_line import split_flags, split_script, split_variables
    from kvforensics.doctor.diagnosis import Diagnosis
    from kvforensics.doctor.host import Host

    variables, command = split_variables(shared.command_of(arguments))
    version = arguments.sglang or arguments.vllm
    if not (command or version or arguments.log or arguments.flags):
        raise BadInput("say what to examine, as in: kvforensics doctor -- python, or: kvforensics doctor --vllm 0.35.0")
    flag_variables, flags = split_script(split_flags(arguments.flags))
    variables |= flag_variables
    log = settings.read_log(arguments.log) if arguments.log else ""
    named = engine_choice.choose(arguments.sglang, arguments.vllm, arguments.log, log, command, flags)
    found = environment.InstalledEngine(named or "sglang")
    if command:
        found = environment.find_engine(command[0], named, variables)
    engine = found.engine
    if engine is None:
        print(f"{command[0]} has no supported engine. Supported: SGLang, vLLM and Transformers.")
        return 3
    if named and named != engine and "vllm" in (named, engine):
        print(f"{command[0]} has {engine}, but no {named}. Give the Python that the server runs in.")
        return 3
    version = version or found.version or vllm_log.logged_version(log)
    diagnose = {"sglang": sglang.diagnose, "vllm": vllm.diagnose}.get(engine)
    host = Host(
        os.environ | variables, arguments.hardware, arguments.model_config, arguments.draft_config, arguments.download
    )
    if diagnose:
        diagnosis = diagnose(version, [*flags, *command[1:]], log, host)
    else:
        diagnosis = Diagnosis(missing=["its settings and model: only the hook points of Transformers are checked"])
    hooks = ": its hook points are as expected" if command else ""
    if found.refusal:
        diagnosis.not_recorded.insert(0, f"everything: {found.refusal}")
        hooks = ": it cannot be recorded"
    print(f"{engine} {printable(version or 'of an unknown version')}{hooks}")
    _print_diagnosis(diagnosis, version_known=bool(version))
    if diagnosis.leaks:
        return 1
    doubts = diagnosis.not_recorded + diagnosis.never_clean + diagnosis.unchecked
    return 3 if doubts or (arguments.strict and diagnosis.missing) else 0
