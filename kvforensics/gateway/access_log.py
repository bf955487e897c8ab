"""nginx's access log: the `combined` format, with whatever fields an operator has added to it."""

import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

from kvforensics.errors import BadInput

_LINE = re.compile(
    r"(?P<remote_addr>\S+) \S+ (?P<remote_user>[^\[]*) \[(?P<time_local>\d\d/\w{3}/\d{4}:[^\]]*)\] "
    r'"(?P<request_line>[^"]*)" (?P<status>\d{3}) (?P<body_bytes_sent>\S+)'
    r'(?: "(?P<http_referer>[^"]*)" "(?P<http_user_agent>[^"]*)")?'
)
# What ingress-nginx adds by default.
_INGRESS = re.compile(
    r" (?P<request_length>\d+) (?P<request_time>[\d.]+) \[(?P<proxy_upstream_name>[^\]]*)\] \[[^\]]*\] "
    r".* (?P<req_id>\S+)$"
)
_ADDED_FIELD = re.compile(r'(?:([A-Za-z_][\w.-]*)=)?(?:"([^"]*)"|(\S+))')
_ESCAPED = re.compile(r"(?:\\x[0-9A-Fa-f]{2})+")
_WITHOUT_A_PROMPT = ("GET ", "HEAD ", "OPTIONS ")
_WEBSOCKET = "101"
_LINES_TRIED = 50


def is_access_log(text: str) -> bool:
    return any(map(_LINE.match, text[: 2**17].splitlines()[:_LINES_TRIED]))


def rows(text: str, oddities: Counter[str]) -> Iterator[dict[str, str]]:
    for number, line in enumerate(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", text), 1):
        if match := _LINE.match(line[1]):
            if match["request_line"].startswith(_WITHOUT_A_PROMPT) and match["status"] != _WEBSOCKET:
                oddities["GET, HEAD and OPTIONS requests that were skipped"] += 1
                continue
            fields = match.groupdict() | _added_fields(line[1][match.end() :].rstrip())
            yield {name: _unescape(cell) for name, cell in fields.items() if cell is not None}
        elif " HTTP/" in line[1] and not re.match(r"\d{4}/\d\d/\d\d \S+ \[", line[1]):
            raise BadInput(f"line {number:,} is not in nginx's combined format, as the others are; mend or remove it")
        elif line[1].strip():  # a container's log has nginx's errors too
            oddities["lines that are no request, and were skipped"] += 1


def _added_fields(rest: str) -> dict[str, str]:
    """Those written as name=value get that name. The others are `field_1`, `field_2` and so on."""
    if ingress := _INGRESS.match(rest):
        return ingress.groupdict()
    found = _ADDED_FIELD.findall(rest)
    return {name or f"field_{index}": quoted or bare for index, (name, quoted, bare) in enumerate(found, 1)}


def _unescape(cell: str) -> str:
    r"""nginx writes quotes, backslashes and the bytes of other scripts as \xNN."""
    return _ESCAPED.sub(lambda run: unquote(run[0].replace("\\x", "%"), errors="backslashreplace"), cell)
