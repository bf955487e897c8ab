"""Which published leaks apply, which responses met their triggers, and which answers repeat another tenant's text."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kvforensics.analysis.scope.estimate import prepare_log
from kvforensics.doctor import engine_choice, settings, sglang, vllm, vllm_log
from kvforensics.doctor.command_line import names_program, split_flags, split_script
from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.doctor.host import Host
from kvforensics.doctor.leaks import Leak
from kvforensics.errors import BadInput
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.reading import read_log
from kvforensics.gateway.texts import text_column
from kvforensics.no_capture.echoes import Echo, find_echoes
from kvforensics.no_capture.triggers import trigger_of

_PROGRAMS = {"sglang": ["python", "-m", "sglang.launch_server"], "vllm": ["vllm", "serve"]}
_ROW_COLUMNS = ["request", "tenant", "time", "prompt_tokens"]
ECHO_COLUMNS = ["row", "request", "tenant", "time", "start", "stop", "source_row", "source_request", "source_tenant"]


@dataclass(frozen=True)
class Engine:
    """What the user knows of it."""

    sglang: str | None  # its version
    vllm: str | None
    flags: str
    log: Path | None
    pool_size: int | None  # of a prefill server


@dataclass(frozen=True, eq=False)
class SuspectLeak:
    leak: Leak
    is_certain: bool  # that its precondition holds
    trigger: str  # in words, or why the log cannot show it
    responses: pd.DataFrame | None  # those that met the trigger. None if the log cannot show it
    undecided: int  # rows with an empty cell that the trigger needs


@dataclass(frozen=True, repr=False, eq=False)
class FirstHourEstimate:
    engine: str | None
    version: str | None
    leaks: list[SuspectLeak]
    rows: int | None  # of the gateway's log; None without one
    answers: int  # rows with a tenant, a prompt and an answer
    echoes: pd.DataFrame
    widespread: pd.DataFrame  # like `echoes`, of text that many tenants were answered
    notes: list[str]
    command: str  # starts a capture


def estimate(
    engine: Engine,
    gateway_log: Path | None,
    columns: Mapping[str, str] | None,
    time_zone: str | None,
    date_order: str | None,
) -> FirstHourEstimate:
    if engine.pool_size is not None and engine.pool_size < 1:
        raise BadInput(f"the pool size is a number of tokens, not {engine.pool_size}")
    variables, flags = split_script(split_flags(engine.flags))
    start_up = settings.read_log(engine.log) if engine.log else ""
    name = engine_choice.choose(engine.sglang, engine.vllm, engine.log, start_up, [], flags)
    version = engine.sglang or engine.vllm or vllm_log.logged_version(start_up)
    diagnosis = Diagnosis()
    if diagnose := {"sglang": sglang.diagnose, "vllm": vllm.diagnose}.get(name or ""):
        diagnosis = diagnose(version, flags, start_up, Host(os.environ | variables))
    notes = [f"a capture would record nothing: {why}" for why in diagnosis.not_recorded]
    log = read_log(gateway_log, columns, time_zone=time_zone, date_order=date_order) if gateway_log else None
    answers = 0
    echoes = widespread = pd.DataFrame(columns=ECHO_COLUMNS)
    if log is not None:
        log = prepare_log(log)
        notes += log.all_notes
        prompts, replies = text_column(log, "prompt"), text_column(log, "answer")
        answers = int((prompts.notna() & replies.notna() & log.rows["tenant"].notna()).sum())
        found = find_echoes(log.rows, prompts, replies)
        echoes = _echo_table(log, [echo for echo in found if echo.is_rare])
        widespread = _echo_table(log, [echo for echo in found if not echo.is_rare])
    # A decode server's own pool does not limit prompts.
    pool = engine.pool_size or (0 if diagnosis.receives_kv else diagnosis.pool_tokens)
    leaks = [_suspect(each.leak, each.is_certain, log, pool) for each in diagnosis.leaks + diagnosis.open_leaks]
    rows = None if log is None else len(log.rows)
    command = _capture_command(name, variables, flags, diagnosis)
    return FirstHourEstimate(name, version, leaks, rows, answers, echoes, widespread, notes, command)


def _named_rows(log: GatewayLog) -> pd.DataFrame:
    """`row` counts from 1, as in `scope`."""
    rows = log.rows.reindex(columns=[*_ROW_COLUMNS, "gateway_id"])
    rows["request"] = rows.pop("gateway_id").astype("string").fillna(rows["request"].astype("string"))
    rows.insert(0, "row", rows.index + 1)
    return rows


def _suspect(leak: Leak, is_certain: bool, log: GatewayLog | None, pool: int) -> SuspectLeak:
    if log is None:
        return SuspectLeak(leak, is_certain, "no gateway's log was given", None, 0)
    words, met = trigger_of(leak, log, pool)
    if met is None:
        return SuspectLeak(leak, is_certain, words, None, 0)
    responses = _named_rows(log)[met.fillna(False)].reset_index(drop=True)
    return SuspectLeak(leak, is_certain, words, responses, int(met.isna().sum()))


def _echo_table(log: GatewayLog, found: list[Echo]) -> pd.DataFrame:
    rows = _named_rows(log)
    readers = rows.loc[[echo.row for echo in found]].reset_index(drop=True)
    sources = rows.loc[[echo.source_row for echo in found]].reset_index(drop=True).add_prefix("source_")
    table = pd.concat([readers, sources], axis=1)
    table = table.assign(start=[echo.start for echo in found], stop=[echo.stop for echo in found])
    return table[ECHO_COLUMNS]


def _capture_command(engine: str | None, variables: dict[str, str], flags: list[str], diagnosis: Diagnosis) -> str:
    words = ["kvforensics", "capture", "-o", "flight", "--keep", "10GB"]
    if diagnosis.has_store or diagnosis.is_disaggregated:
        words += ["--key-file", "kv.key"]
    program = [] if names_program(flags) else _PROGRAMS.get(engine or "", [])
    assignments = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    return assignments + shlex.join([*words, "--", *program, *flags]) + ("" if flags else " ...")
