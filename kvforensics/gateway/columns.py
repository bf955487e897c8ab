"""Which of a log's headers is which of our columns."""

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


def plain(header: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def _spelling(header: str) -> str:
    # `usage.prompt_tokens` counts tokens, but `user.id` is no request's id.
    return plain(header.rpartition(".")[2] if header.casefold().endswith("tokens") else header).removesuffix("utc")


def recognised(cells: Iterable[str], chosen: Mapping[str, str]) -> int:
    """How much a row looks like the header."""
    return len({_spelling(cell) for cell in cells} & (_KNOWN | set(map(_spelling, chosen.values()))))


def listed(headers: Sequence[str]) -> str:
    return ", ".join(repr(header[:60]) for header in headers[:40]) + (" and more" if len(headers) > 40 else "")


def named(header: str, headers: Sequence[str]) -> str | None:
    """The one header that a user means."""
    alike = [each for each in headers if plain(each) == plain(header)]
    return header if header in headers else alike[0] if len(alike) == 1 else None


def candidates(headers: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """For each of our columns, the headers that could be it."""
    found: dict[str, list[str]] = {}
    for name, header in chosen.items():
        if name not in NAMES:
            raise BadInput(f"--column takes one of {', '.join(NAMES)} as its NAME, not {name!r}")
        if (match := named(header, headers)) is None:
            raise BadInput(f"the log has no column {header!r}; give --column {name}=HEADER, one of {listed(headers)}")
        found[name] = [match]
    free = [header for header in headers if [header] not in found.values()]

    def best(groups: Iterable[str]) -> list[str]:
        return next(filter(None, ([each for each in free if _spelling(each) in group.split()] for group in groups)), [])

    found = {name: found.get(name) or best(groups) for name, groups in _SPELLINGS.items()}
    # A bare `request_id` is whichever id the log does not name outright.
    bare = "gateway_id" if found["request"] else "request"
    found[bare] = found[bare] or best(_BARE_IDS)
    return found
