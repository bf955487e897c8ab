"""Which engine a user's version, log, command and flags are of."""

from pathlib import Path

from kvforensics.doctor import sglang, vllm_log
from kvforensics.doctor.environment import named_engine
from kvforensics.errors import BadInput


def _engine_of_log(path: Path, log: str) -> str:
    for engine, marks in {"sglang": sglang.LOG_MARKS, "vllm": vllm_log.LOG_MARKS}.items():
        if any(mark in log for mark in marks):
            return engine
    raise BadInput(
        f"{path} has no line with server_args= or max_total_num_tokens= (SGLang), nor with 'non-default args' or "
        "'KV cache size' (vLLM); give the log from its start, at level INFO"
    )


def choose(
    sglang_version: str | None,
    vllm_version: str | None,
    log_path: Path | None,
    log: str,
    command: list[str],
    flags: list[str],
) -> str | None:
    """They must not contradict each other."""
    by_source = {
        "--sglang": sglang_version and "sglang",
        "--vllm": vllm_version and "vllm",
        "the log": _engine_of_log(log_path, log) if log_path else None,
        "the command": named_engine(command),
        "--flags": named_engine(flags),
    }
    engines = {engine: source for source, engine in by_source.items() if engine}
    if len(engines) > 1 and "vllm" in engines:
        sources = " and ".join(f"{source} is for {engine}" for engine, source in engines.items())
        raise BadInput(f"{sources}; examine one server at a time")
    return next(iter(engines), None)
