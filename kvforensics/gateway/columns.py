"""Matching a log's headers to our column names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from kvforensics.errors import BadInput

# Ranked: the first group with a match decides, and two matches in it are ambiguous.
_SPELLINGS = {
    "gateway_id": (
        "gatewayid",
        "gatewayrequestid clientrequestid externalrequestid externalid xrequestid cfray rayid",
        "traceid correlationid",
    ),
    "request": (
        "enginerequestid enginerequest upstreamrequestid backendrequestid attemptid rid",
        "request",
        "engineid",
        "responseid completionid generationid",
    ),
    "tenant": (
        "tenant",
        "tenantid",
        "tenantname",
        "customer customerid account accountid org orgid organization organizationid organisation organisationid "
        "team teamid workspace workspaceid",
        "customername accountname orgname organizationname organisationname teamname",
        "consumer consumerusername consumername apimsubscriptionid",
        "user userid usrid",
        "remoteuser enduser enduserid",
    ),
    "time": (
        "starttime startedat started start arrived arrivedat receivedat requeststart starttimestamp starttimeunixnano",
        "time timestamp ts datetime created createdat timeiso8601 timelocal timeunixnano requestcreatedat",
        "date",
    ),
    "ended": ("ended", "endtime endedat end finishedat completedat finishtime requestend endtimestamp endtimeunixnano"),
    "prompt_tokens": (
        "prompttokens",
        "inputtokens promptlength promptlen inputlength inputlen tokensin tokensprompt contexttokens",
    ),
    "output_tokens": (
        "outputtokens",
        "completiontokens generatedtokens outputlength outputlen tokensout tokenscompletion",
    ),
    "status": ("status", "statuscode httpstatus httpstatuscode responsestatus responsecode"),
}
NAMES = tuple(_SPELLINGS)
DURATION_NAMES = ("duration_s", "duration_ms", "duration_us", "duration_ns")  # for --column; they give `ended`
_TEXT_NAMES = ("prompt", "answer")
_CHOOSABLE = NAMES + DURATION_NAMES + _TEXT_NAMES
_BARE_ID = "bare id"
_TEAM_ALIAS = "team alias"
_OTHERS = {_BARE_ID: ("requestid reqid", "id"), _TEAM_ALIAS: ("teamalias userapikeyteamalias",)}
_MEANINGS = {
    word: (name, rank)
    for name, groups in (_SPELLINGS | _OTHERS).items()
    for rank, group in enumerate(groups)
    for word in group.split()
}
_TOP_LEVEL_ONLY = ("id", "request", "start", "end", "date")  # `user.id` is no request's id
# A log service wraps a record in its own `id` and `timestamp`, so for these the better name wins at any depth.
_AT_ANY_DEPTH = ("time", _BARE_ID)
_HTTP_HEADER = re.compile(r"^(?:(?:upstream_|sent_)?http_|request_(?=x-))?(x[-_])?")
_REQUEST_ID = re.compile(
    r"^(?:log)?id$|(?:call|request|req|trace|correlation|response|responsebody|completion|generation|transaction)id$"
)
_REQUEST_LINE = r"[A-Z]+ \S+ HTTP/"


class _Match(NamedTuple):
    name: str
    depth: int  # how much had to be left off the front of the header
    rank: int


def normalize(header: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def _spellings(header: str) -> Iterator[str]:
    """The whole header first, then without each outer field's name, and without what marks an HTTP header."""
    parts = header.casefold().split(".")
    for start in range(len(parts)):
        tail = ".".join(parts[start:])
        yield from (tail, _HTTP_HEADER.sub(r"\1", tail), _HTTP_HEADER.sub("", tail))


@lru_cache(maxsize=1 << 12)
def _match(header: str) -> _Match | None:
    for depth, spelling in enumerate(_spellings(header)):
        word = normalize(spelling).removesuffix("utc")
        if word in _MEANINGS and not (depth and word in _TOP_LEVEL_ONLY):
            name, rank = _MEANINGS[word]
            return _Match(name, depth, rank)
    return None


def is_start(header: str) -> bool:
    """A plain `timestamp` may be a request's start or its end."""
    match = _match(header)
    return match is not None and (match.name, match.rank) == ("time", 0)


def is_request_id(header: str) -> bool:
    return _REQUEST_ID.search(normalize(header)) is not None


def is_known(header: str, chosen: Mapping[str, str]) -> bool:
    return _match(header) is not None or any(normalize(header) == normalize(each) for each in chosen.values())


def count_known_headers(cells: Iterable[str], chosen: Mapping[str, str]) -> int:
    """The row with the highest count is taken for the header."""
    return len({normalize(cell) for cell in cells if is_known(cell, chosen)})


def quote_all(headers: Sequence[str]) -> str:
    return ", ".join(repr(header[:60]) for header in headers[:40]) + (" and more" if len(headers) > 40 else "")


def find_header(header: str, headers: Sequence[str]) -> str | None:
    """The header that a user typed: an exact match, or else the only loose one."""
    if header in headers:
        return header
    matches = [other for other in headers if normalize(other) == normalize(header)]
    return matches[0] if len(matches) == 1 else None


def chosen_headers(headers: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for name, header in chosen.items():
        if name not in _CHOOSABLE:
            raise BadInput(f"--column takes one of {', '.join(_CHOOSABLE)} as its NAME, not {name!r}")
        if (match := find_header(header, headers)) is None:
            raise BadInput(
                f"the log has no column {header!r}; give --column {name}=HEADER, one of {quote_all(headers)}"
            )
        found[name] = match
    return found


def candidate_headers(table: pd.DataFrame, chosen: Mapping[str, str], notes: list[str]) -> dict[str, list[str]]:
    """For each of our columns, the headers that could be it. `chosen` is from `chosen_headers`."""
    free = table[[header for header in table.columns if _match(header) and header not in chosen.values()]]
    found = {name: [chosen[name]] if name in chosen else _best(free, name) for name in NAMES}
    # A bare `request_id` is whichever id the log does not name outright.
    bare = "gateway_id" if found["request"] else "request"
    found[bare] = found[bare] or _best(free, _BARE_ID)
    if "id" in free and not found["gateway_id"] and any("." in header for header in found["request"]):
        found["gateway_id"] = ["id"]
    if "tenant" not in chosen:
        _prefer_team(free, found)
        varied = _without_operator(free, found, notes)
        _note_other_tenants(varied, found["tenant"], notes)
    return found


def _best(table: pd.DataFrame, name: str) -> list[str]:
    order = {}
    for header in table.columns:
        if (match := _match(header)) and match.name == name:
            cells = table[header].dropna()
            if name == "request" and cells.head(100).str.match(_REQUEST_LINE).any():  # nginx's $request
                continue
            is_empty = bool(cells.eq("-").all())
            place = (match.rank, match.depth) if name in _AT_ANY_DEPTH else (match.depth, match.rank)
            order[header] = (is_empty, *place)
    best = [header for header in order if order[header] == min(order.values())]
    # Copies of one column leave nothing to choose.
    return best[:1] if all(table[header].equals(table[best[0]]) for header in best) else best


def team_alias_header(table: pd.DataFrame, tenant_header: str) -> str | None:
    """LiteLLM has a team's UUID in one column, and its name in another."""
    aliases = _best(table, _TEAM_ALIAS) if normalize(tenant_header).endswith("teamid") else []
    return aliases[0] if aliases else None


def _prefer_team(table: pd.DataFrame, found: dict[str, list[str]]) -> None:
    """LiteLLM's teams belong to organizations, and its keys to teams."""
    found["tenant"] = [header for header in found["tenant"] if team_alias_header(table, header)] or found["tenant"]


def _tenant_matches(table: pd.DataFrame) -> dict[str, _Match]:
    return {header: match for header in table.columns if (match := _match(header)) and match.name == "tenant"}


def _without_operator(table: pd.DataFrame, found: dict[str, list[str]], notes: list[str]) -> pd.DataFrame:
    """A workspace or an organization that is the same in every row is the operator's own, and hides the tenants."""
    distinct = {header: table[header].nunique() for header in _tenant_matches(table)}
    constant = [header for header, count in distinct.items() if count == 1 and table[header].notna().all()]
    if len(table) < 2 or not found["tenant"] or "tenant" in map(normalize, found["tenant"]):
        return table
    if passed_over := [header for header in found["tenant"] if header in constant]:
        same = f"every row has the same {quote_all(passed_over)}"
        if max(distinct.values()) < 2:
            notes.append(f"{same}, so the log has one tenant; if that is yourself, give --column tenant=HEADER")
            return table
        table = table.drop(columns=constant)
        found["tenant"] = _best(table, "tenant")
        _prefer_team(table, found)
        taken = quote_all(found["tenant"])
        notes.append(f"{same}, so the tenant is taken from {taken}; or give --column tenant=HEADER")
    return table


def _note_other_tenants(table: pd.DataFrame, taken: list[str], notes: list[str]) -> None:
    """Another column may be the client's own word, or name people and not customers. So it never stands in."""
    if len(taken) != 1:
        return
    matches = _tenant_matches(table)
    better = [header for header, match in matches.items() if match.rank < matches[taken[0]].rank]
    if better := [header for header in better if table[header].notna().any()]:
        notes.append(f"the tenant is taken from {taken[0]!r}; for {quote_all(better)}, give --column tenant=HEADER")
    lacking = table.loc[table[taken[0]].isna(), list(matches)]
    if filled := [header for header in matches if lacking[header].notna().any()]:
        notes.append(f"rows with no {taken[0]!r}, and so no tenant: {len(lacking):,}; see their {quote_all(filled)}")
