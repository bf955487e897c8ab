"""What a gateway's log adds to a capture: tenants, and the ids that customers saw.

The two may call one tenant by different names. Names are joined by the requests that both have.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from kvforensics.analysis.loading.alignment import Alignment
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.tenant_names import MAX_NAMED, TenantNames
from kvforensics.errors import BadInput
from kvforensics.events.credentials import key_id_in
from kvforensics.events.model import Record
from kvforensics.events.request_ids import spellings
from kvforensics.gateway.log import ID_COLUMNS, GatewayLog
from kvforensics.text import first_few


def _column(rows: pd.DataFrame, name: str) -> list[str | None]:
    if name not in rows:
        return [None] * len(rows)
    return [value if isinstance(value, str) and value else None for value in rows[name].tolist()]


def _rows_by_id(ids: list[str | None]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(ids):
        if name:
            rows[name].append(row)
    return rows


def _listed(names: Iterable[str]) -> str:
    return first_few([repr(name) for name in sorted(names)], MAX_NAMED)


def _ids(info: Record) -> list[str]:
    return [info.get("client_id") or info["name"], info["name"], *info.get("aliases", ())]


def _name_pairs(infos: list[Record], logged: list[set[str]]) -> set[tuple[str, str]]:
    """The capture's and the log's names for the tenants of the same requests."""
    # Clients choose ids, so two tenants may have used one. The log's row for it could be of either.
    users: dict[str, set[str]] = defaultdict(set)
    for info in infos:
        if "tenant" in info:
            users[info.get("client_id") or info["name"]].add(info["tenant"])
    return {
        (info["tenant"], next(iter(names)))
        for info, names in zip(infos, logged, strict=True)
        if "tenant" in info and len(names) == 1 and len(users[info.get("client_id") or info["name"]]) == 1
    }


def check_log(log: GatewayLog, needs_ids: bool) -> None:
    """Refuses one that is of no use beside a capture. One without ids can still give an estimate."""
    log.refuse_unreadable(*ID_COLUMNS, "tenant")
    log.require(*(ID_COLUMNS if needs_ids or log.has_ids else ["tenant"]))


class Attribution:
    def __init__(self, log: GatewayLog, streams: Iterable[CheckedStream]) -> None:
        self._records = [request for stream in streams for request in stream.results.requests.values()]
        self.alignment = Alignment(log, [(_ids(each.info), each.arrived) for each in self._records])
        self._log = self.alignment.log
        self.notes = list(self._log.notes)
        self._row_tenants = _column(self._log.rows, "tenant")
        self._row_gateway_ids = _column(self._log.rows, "gateway_id")
        engine_ids = _column(self._log.rows, "request")
        self._row_ids = [engine or gateway for engine, gateway in zip(engine_ids, self._row_gateway_ids, strict=True)]
        # Once labelled, only those of which no request is in the capture.
        self.tenants = set(filter(None, self._row_tenants))
        self._by_request = _rows_by_id(self._row_ids)
        self._by_gateway_id = _rows_by_id(self._row_gateway_ids)
        self._renamed: dict[str, str] = {}  # a credential's digest, and the log's name for it
        self._names = TenantNames((), set(), set())  # with the capture's tenants as the analysis shows them

    @property
    def gateway_ids(self) -> Iterable[str]:
        return self._by_gateway_id.keys()

    def has_id(self, request_id: str) -> bool:
        return request_id in self._by_request or request_id in self._by_gateway_id

    def attempts(self, gateway_id: str) -> list[str]:
        """The engine's ids for it, retries included."""
        return self._engine_ids(self._by_gateway_id.get(gateway_id, ()))

    def attempts_by_other_id(self, other_id: str) -> list[str]:
        """The same, for an id in one of the log's further columns."""
        has_it = self._log.rows[self._log.other_id_headers].eq(other_id).any(axis=1)
        return self._engine_ids(has_it.index[has_it])

    def _engine_ids(self, rows: Iterable[int]) -> list[str]:
        ids = (self._row_ids[row] for row in rows if row not in self.alignment.other_requests)
        return list(dict.fromkeys(filter(None, ids)))

    def gateway_id_of(self, request_id: str, tenant: str) -> str | None:
        """After `label`: the id under which this tenant saw its request, if the log has exactly one."""
        rows = set(self.alignment.rows_with_id([request_id])) - self.alignment.other_requests
        own = (row for row in rows if (name := self._row_tenants[row]) and self._captured_as(name) == {tenant})
        ids = {self._row_gateway_ids[row] for row in own}
        return ids.pop() if len(ids) == 1 else None

    def possible_senders(self, arrivals: Iterable[float | None]) -> set[str]:
        """The log's tenants with a row that could be any request of these times, as no id says which it is."""
        joins = len(self.alignment.shared_rows) > 0
        is_open = np.array([not (joins and name) for name in self._row_ids], bool)
        rows = np.flatnonzero(is_open & self.alignment.running_at(arrivals))
        return set(filter(None, (self._row_tenants[row] for row in rows)))

    def tenant_names(self) -> TenantNames:
        """With the capture's tenants as they now are. It changes no stream."""
        infos = [each.info for each in self._records]
        captured = {info["tenant"] for info in infos if "tenant" in info}
        return TenantNames(_name_pairs(infos, self._logged_by_response()), captured, set(self.tenants))

    def label(self) -> None:
        """A tenant that the capture has is kept, though a credential's digest gives way to the log's name for it.

        A request gets no tenant if the log gives its id to several, or if the log's name stands for several here.
        """
        infos = [each.info for each in self._records]
        logged = self._logged_by_response()
        self._join_names(infos, logged)
        # Decide all before changing any, so that the order of the requests does not matter.
        for info, tenant in zip(infos, list(map(self._tenant, infos, logged)), strict=True):
            if tenant is not None:
                info["tenant"] = tenant
                self._names.captured.add(tenant)
        present = set[str]().union(*logged)
        self.tenants -= present | self._names.captured
        self._note_unmatched(logged)
        self._note_unclear_names(present)

    def tenant_of(self, info: Record) -> str | None:
        """After `label`: the tenant of the request with this `info`."""
        return self._tenant(info, self.logged_tenants(_ids(info), None))

    def shared_letters(self) -> list[str]:
        """After `label`: in words, the capture's tenants that are several in the log."""
        merged = sorted(tenant for tenant in self._names.by_capture_name if len(self._names.in_log(tenant)) > 1)
        which = first_few([f"{tenant!r} is {_listed(self._names.in_log(tenant))}" for tenant in merged], MAX_NAMED)
        advice = "they share its row and its letter, so give each only its own requests"
        return [f"the capture's {which} in the log; {advice}"] if merged else []

    def also_logged_as(self, tenant: str) -> set[str]:
        """After `label`: the capture's other tenants with requests that the log gives to a tenant of this name."""
        return self._names.by_log_name.get(tenant, set()) - {tenant}

    def capture_name(self, name: str) -> str:
        """The tenant to export for this name. It is refused if the export would list another tenant's requests."""
        if name in self._names.captured or name in self.tenants:
            return name
        if name in self._renamed:
            return self._renamed[name]
        names = self._names.by_log_name.get(name, set())
        if len(names) > 1:
            raise BadInput(f"the log's {name!r} is several tenants in the capture: {_listed(names)}; export each")
        for tenant in names:
            if others := self._names.by_capture_name[tenant] - {name}:
                raise BadInput(
                    f"the capture's {tenant!r} has requests of the log's {name!r} and of {_listed(others)}; "
                    f"export {tenant!r}, and give each only its own rows"
                )
            return tenant
        return name

    def logged_tenants(self, ids: list[str], arrived: float | None) -> set[str]:
        """Those to which the log gives a request, by the most exact of its ids that the log has at that time."""
        for table in (self._by_request, self._by_gateway_id):
            for name in spellings(*ids):
                rows = self.alignment.plausible(table.get(name, ()), arrived)
                if tenants := set(filter(None, (self._row_tenants[row] for row in rows))):
                    return tenants
        return set()

    def _logged_by_response(self) -> list[set[str]]:
        """A log has one id for all the samples and prompts of a response."""
        infos = [each.info for each in self._records]
        logged = [self.logged_tenants(_ids(each.info), each.arrived) for each in self._records]
        of_response: dict[str, set[str]] = defaultdict(set)
        for info, names in zip(infos, logged, strict=True):
            if "response" in info:
                of_response[info["response"]] |= names
        return [
            names or of_response.get(info.get("response", ""), names) for info, names in zip(infos, logged, strict=True)
        ]

    def _join_names(self, infos: list[Record], logged: list[set[str]]) -> None:
        captured = {info["tenant"] for info in infos if "tenant" in info}
        pairs = _name_pairs(infos, logged)
        names_of: dict[str, list[str]] = defaultdict(list)
        for tenant, name in pairs:
            names_of[tenant].append(name)
        self._renamed = {
            tenant: names[0] for tenant, names in names_of.items() if key_id_in(tenant) and len(names) == 1
        }
        shown = {tenant: self._renamed.get(tenant, tenant) for tenant in captured}
        shown_pairs = [(shown[tenant], name) for tenant, name in pairs]
        self._names = TenantNames(shown_pairs, set(shown.values()), set(self.tenants))

    def _captured_as(self, name: str) -> set[str]:
        return self._names.in_capture(name) | ({self._renamed.get(name, name)} & self._names.captured)

    def _tenant(self, info: Record, logged: set[str]) -> str | None:
        if (tenant := info.get("tenant")) is not None:
            return self._renamed.get(tenant, str(tenant))
        if len(logged) != 1:
            return None
        names = self._captured_as(*logged) or logged
        return next(iter(names)) if len(names) == 1 else None

    def _note_unmatched(self, logged: list[set[str]]) -> None:
        unmatched = (each for each, names in zip(self._records, logged, strict=True) if not names)
        if reused := {_ids(each.info)[0] for each in unmatched if self.logged_tenants(_ids(each.info), None)}:
            self.notes.append(
                f"requests whose id the log has only at another time, and that get no tenant from it: {len(reused):,}; "
                "give the log of the capture's time, or check --time-zone and both clocks"
            )
        elif self._records and not any(logged) and not len(self.alignment.shared_rows):
            self.notes.append(
                f"the log has none of the capture's ids, such as {_ids(self._records[0].info)[0]!r}; "
                "give the log of its time, or name the column that has them with --column request=HEADER"
            )

    def _note_unclear_names(self, present: set[str]) -> None:
        self.notes += self._names.notes()
        if split := [name for name in present if len(self._captured_as(name)) > 1]:
            self.notes.append(
                f"the capture has several tenants where the log has only {_listed(split)}; each has a row"
            )
        self.notes += self.shared_letters()
        if rowless := [name for name in present if not self._captured_as(name)]:
            self.notes.append(f"the log's {_listed(rowless)}: no row, as the log gives their ids to other tenants too")
