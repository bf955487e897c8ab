"""What a gateway's log adds to a capture: tenants, and the ids that customers saw."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from kvforensics.analysis.part import Part
from kvforensics.events.request_ids import spellings
from kvforensics.gateway.log import refuse_unreadable, require


def _column(log: pd.DataFrame, name: str) -> list[str | None]:
    return (
        [each if isinstance(each, str) and each else None for each in log[name]] if name in log else [None] * len(log)
    )


class Attribution:
    def __init__(self, log: pd.DataFrame) -> None:
        refuse_unreadable(log, "request", "gateway_id", "tenant")
        require(log, "request", "gateway_id")
        self.notes: list[str] = log.attrs["notes"]
        self._tenants: dict[str, set[str]] = defaultdict(set)
        self._attempts: dict[str, list[str]] = defaultdict(list)
        self.tenants: set[str] = set()
        for outer, inner, tenant in zip(
            *(_column(log, name) for name in ("gateway_id", "request", "tenant")), strict=True
        ):
            self.tenants.update(filter(None, [tenant]))
            if (request := inner or outer) and tenant:
                self._tenants[request].add(tenant)
            if outer and request:
                self._attempts[outer].append(request)

    def attempts(self, gateway_id: str) -> list[str]:
        """The engine's ids for it, retries included."""
        return list(dict.fromkeys(self._attempts.get(gateway_id, ())))

    def label(self, parts: Iterable[Part]) -> None:
        """A tenant that the capture has is kept. An id that the log gives to several tenants gets none."""
        for info in (request.info for part in parts for request in part.results.requests.values()):
            ids = spellings(info.get("client_id", info["name"]), info["name"])
            tenants = next((self._tenants[each] for each in ids if each in self._tenants), set())
            if len(tenants) == 1:
                info.setdefault("tenant", *tenants)
