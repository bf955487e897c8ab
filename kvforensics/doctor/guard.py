"""Whether `--guard strict` could ever verify a server, as far as its command line shows. The engine checks the rest."""

import os

from kvforensics.doctor import environment, sglang, vllm
from kvforensics.doctor.command_line import split_variables
from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.host import HARDWARE, Host
from kvforensics.errors import BadInput
from kvforensics.probe.transport.refusal import NO_FINGERPRINTS, NO_PEER

_DIAGNOSE = {"sglang": sglang.diagnose, "vllm": vllm.diagnose}


def _diagnoses(command: list[str]) -> list[Diagnosis]:
    """One for each kind of hardware, which is not known here. Empty for a command that names no engine."""
    variables, words = split_variables(command)
    engine = environment.named_engine(words)
    if engine not in _DIAGNOSE:
        return []
    version = environment.installed_version(words[0], engine, variables)
    try:
        return [_DIAGNOSE[engine](version, words[1:], "", Host(os.environ | variables, each)) for each in HARDWARE]
    except BadInput:  # whether its flags are valid is for the engine to say
        return []


def why_unverifiable(command: list[str], *, has_peers: bool, has_fingerprints: bool) -> list[str]:
    diagnoses = _diagnoses(command)
    if not diagnoses:
        return []
    first, *others = diagnoses
    reasons = [why for why in first.unverifiable if all(why in other.unverifiable for other in others)]
    if first.receives_kv and not has_peers:
        reasons.append(NO_PEER)
    if first.has_store and not has_fingerprints:
        reasons.append(NO_FINGERPRINTS)
    return reasons
