"""Which rows of a gateway's log met the trigger of a published leak."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from kvforensics.doctor.leaks import Leak
from kvforensics.gateway.columns import normalize
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.texts import text_headers

_RESERVED_TOKENS = 6  # SGLang refuses a prompt from its pool's size less this on
_TRANSFER_SECONDS = 300  # SGLang's default timeout for a transfer
_ABORTED = r"(?i)0$|408|499|50[234]|abort|cancel|fail|error|time ?out|disconnect"
_PATH_HEADERS = ("path", "uri", "url", "route", "endpoint", "requestline")


class Trigger(NamedTuple):
    words: str
    met: pd.Series | None  # by row; NA where a cell is empty. None if the log cannot tell, and `words` says why


def _long_prompt(log: GatewayLog, prefill_pool: int) -> Trigger:
    if not prefill_pool:
        return Trigger("the prefill pool's size is not known: give a prefill server's log, or --pool-size", None)
    if "prompt_tokens" not in log.rows:
        return Trigger("the log has no count of prompt tokens: name it with --column prompt_tokens=HEADER", None)
    limit = prefill_pool - _RESERVED_TOKENS
    return Trigger(f"a prompt of {limit:,} tokens or more", log.rows["prompt_tokens"] >= limit)


def _after_abort(log: GatewayLog, _: int) -> Trigger:
    if "status" not in log.rows or log.rows.filter(["time", "ended"]).columns.empty:
        return Trigger("the log lacks a status or a time, which show the aborted requests", None)
    is_aborted = log.rows["status"].str.match(_ABORTED).fillna(False).to_numpy(bool)
    first, last = log.lifetimes
    begun = np.searchsorted(np.sort(first[is_aborted]), last, side="right")
    long_over = np.searchsorted(np.sort(last[is_aborted] + _TRANSFER_SECONDS), first)
    met = pd.Series(begun - long_over - is_aborted > 0, log.rows.index, "boolean")
    return Trigger(f"running beside a failed or aborted request, or up to {_TRANSFER_SECONDS} s after it", met)


def _score_request(log: GatewayLog, _: int) -> Trigger:
    headers = [header for header in text_headers(log.rows) if normalize(header).endswith(_PATH_HEADERS)]
    if not headers:
        return Trigger("the log has no path, which shows the calls to /v1/score and /v1/embeddings", None)
    paths = log.rows[headers].apply(lambda cells: cells.str.contains("score|embeddings|encode")).fillna(False)
    return Trigger("a call for scores or embeddings, which may have had overrides", paths.any(axis=1).astype("boolean"))


def _one_token(log: GatewayLog, _: int) -> Trigger:
    if "prompt_tokens" not in log.rows:
        return Trigger("the log has no count of prompt tokens: name it with --column prompt_tokens=HEADER", None)
    return Trigger(
        "a prompt of one token; under load, any prompt's first chunk can be one", log.rows["prompt_tokens"] == 1
    )


def _salted(log: GatewayLog, _: int) -> Trigger:
    salts = [header for header in log.rows.columns if normalize(header).endswith("cachesalt")]
    if not salts or "model" not in log.rows:
        return Trigger("the log lacks the model or the cache_salt of each request", None)
    is_named = log.rows[salts[0]].isin(log.rows["model"].dropna().unique())
    met = is_named | log.rows["model"].isin(log.rows.loc[is_named, salts[0]].unique())
    return Trigger("a cache_salt that is a model's name, or a request to that model", met.astype("boolean"))


_TRIGGERS: dict[str, Callable[[GatewayLog, int], Trigger]] = {
    "long-prompt": _long_prompt,
    "after-abort": _after_abort,
    "score-request": _score_request,
    "one-token": _one_token,
    "salted": _salted,
}


def trigger_of(leak: Leak, log: GatewayLog, prefill_pool: int) -> Trigger:
    """`prefill_pool` is 0 if it is not known."""
    if not leak.trigger:
        return Trigger("no gateway's log shows its trigger", None)
    return _TRIGGERS[leak.trigger](log, prefill_pool)
