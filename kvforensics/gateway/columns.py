"""Matching a log's headers to our column names."""

import re
from collections.abc import Iterable, Mapping, Sequence

from kvforensics.errors import BadInput

_BARE_IDS = ("requestid reqid", "id")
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
    ),
    "tenant": (
        "tenant",
        "tenantid",
        "tenantname",
        "customer customerid account accountid org orgid organization organizationid organisation organisationid "
        "team teamid workspace workspaceid",
        "user userid",
    ),
    "time": (
        "starttime startedat started start arrived arrivedat receivedat requeststart starttimestamp",
        "time timestamp ts datetime created createdat timeiso8601 timelocal",
        "date",
    ),
    "ended": ("ended", "endtime endedat end finishedat completedat finishtime requestend endtimestamp"),
    "prompt_tokens": ("prompttokens", "inputtokens promptlength promptlen inputlength inputlen tokensin contexttokens"),
    "output_tokens": ("outputtokens", "completiontokens generatedtokens outputlength outputlen tokensout"),
    "status": ("status", "statuscode httpstatus httpstatuscode responsestatus responsecode"),
}
NAMES = tuple(_SPELLINGS)
_KNOWN = {word for groups in (*_SPELLINGS.values(), _BARE_IDS) for group in groups for word in group.split()}


def _normalize(header: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def _spelling(header: str) -> str:
    # `usage.prompt_tokens` counts tokens, but `user.id` is no request's id.
    return _normalize(header.rpartition(".")[2] if header.casefold().endswith("tokens") else header).removesuffix("utc")


def count_known_headers(cells: Iterable[str], chosen: Mapping[str, str]) -> int:
    """The row with the highest count is taken for the header."""
    return len({_spelling(cell) for cell in cells} & (_KNOWN | set(map(_spelling, chosen.values()))))


def quote_all(headers: Sequence[str]) -> str:
    return ", ".join(repr(header[:60]) for header in headers[:40]) + (" and more" if len(headers) > 40 else "")


def find_header(header: str, headers: Sequence[str]) -> str | None:
    """The header that a user typed: an exact match, or else the only loose one."""
    if header in headers:
        return header
    matches = [other for other in headers if _normalize(other) == _normalize(header)]
    return matches[0] if len(matches) == 1 else None


def candidate_headers(headers: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """For each of our columns, the headers that could be it."""
    found: dict[str, list[str]] = {}
    for name, header in chosen.items():
        if name not in NAMES:
            raise BadInput(f"--column takes one of {', '.join(NAMES)} as its NAME, not {name!r}")
        if (match := find_header(header, headers)) is None:
            raise BadInput(
                f"the log has no column {header!r}; give --column {name}=HEADER, one of {quote_all(headers)}"
            )
        found[name] = [match]
    free = [header for header in headers if [header] not in found.values()]

    def best(groups: Iterable[str]) -> list[str]:
        for group in groups:
            if matches := [header for header in free if _spelling(header) in group.split()]:
                return matches
        return []

    found = {name: found.get(name) or best(groups) for name, groups in _SPELLINGS.items()}
    # A bare `request_id` is whichever id the log does not name outright.
    bare = "gateway_id" if found["request"] else "request"
    found[bare] = found[bare] or best(_BARE_IDS)
    return found
