"""The notification table, in a time that a report can wait for."""

from typing import NamedTuple

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.tenants import notification
from kvforensics.analysis.tenants.earlier_senders import PossibleSenders
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import Record

# Tracing who shared an exposed prefix takes time for each finding, and for each pair of a finding and a writer.
MAX_TRACED, MAX_PAIRS = 20_000, 1_000_000
_UNTRACED = "the findings are too many to trace here who else had sent the same text"


class Whose(NamedTuple):
    tenants: list[Record]
    traced: bool

    def having(self, status: str) -> list[str]:
        return [row["tenant"] for row in self.tenants if row["status"] == status]


def whose(capture: Capture) -> Whose:
    foreign = [each for each in capture._summary["findings"] if each["kind"] == FOREIGN and each["writer"]]
    if len(foreign) <= MAX_TRACED and len(foreign) * len({each["writer_number"] for each in foreign}) <= MAX_PAIRS:
        return Whose(capture._tenants, traced=True)
    logged = capture._attribution.tenants if capture._attribution else ()
    exposed = list(map(_of_the_writer, foreign))
    rows = notification.tenants(
        capture._requests, capture._summary, capture._clearing, exposed, PossibleSenders(), logged
    )
    doubt = {"status": notification.POSSIBLY_EXPOSED, "why": _UNTRACED, "observed": []}
    return Whose([row | doubt if row["status"] == notification.RULED_OUT else row for row in rows], traced=False)


def _of_the_writer(finding: Record) -> Record:
    return {
        "finding": finding["id"],
        "tenant": finding["writer"]["tenant"],
        "requests": [finding["writer"]["request"]],
        "request_numbers": [finding["writer_number"]],
        "private_tokens": finding["token_count"],
        "shared_tokens": 0,
        "common_tokens": 0,
        "reader_tenant": finding["reader"]["tenant"],
        "first_read": finding["first_read"]["time"],
        "last_read": finding["last_read"]["time"],
    }
