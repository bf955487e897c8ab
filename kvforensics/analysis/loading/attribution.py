"""What a gateway's log adds to a capture: tenants, and the ids that customers saw.

The two may call one tenant by different names. Names are joined by the requests that both have.
"""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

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


def _listed(names: Iterable[str]) -> str:
    return first_few([repr(name) for name in sorted(names)], MAX_NAMED)


def _infos(streams: Iterable[CheckedStream]) -> list[Record]:
    return [request.info for stream in streams for request in stream.results.requests.values()]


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


def attribution_from(log: GatewayLog, needs_ids: bool) -> "Attribution | None":
    """None for a log without ids, which can still give an estimate."""
    if log.has_ids or needs_ids:
        return Attribution(log)
    log.refuse_unreadable(*ID_COLUMNS)
    log.require("tenant")
    return None


class Attribution:
    def __init__(self, log: GatewayLog) -> None:
        log.refuse_unreadable(*ID_COLUMNS, "tenant")
        log.require(*ID_COLUMNS)
        self.notes = list(log.notes)
        self.tenants: set[str] = set()  # once labelled, only those of which no request is in the capture
        self._by_request: dict[str, set[str]] = defaultdict(set)
        self._by_gateway_id: dict[str, set[str]] = defaultdict(set)
        self._attempts: dict[str, list[str]] = defaultdict(list)
        self._renamed: dict[str, str] = {}  # a credential's digest, and the log's name for it
        self._names = TenantNames((), set(), set())  # with the capture's tenants as the analysis shows them
        rows = zip(*(_column(log.rows, name) for name in ("gateway_id", "request", "tenant")), strict=True)
        for gateway_id, engine_id, tenant in rows:
            request = engine_id or gateway_id
            if tenant:
                self.tenants.add(tenant)
            if request and tenant:
                self._by_request[request].add(tenant)
            if gateway_id and tenant:
                self._by_gateway_id[gateway_id].add(tenant)
            if gateway_id and request:
                self._attempts[gateway_id].append(request)

    @property
    def gateway_ids(self) -> Iterable[str]:
        return self._attempts.keys()

    def attempts(self, gateway_id: str) -> list[str]:
        """The engine's ids for it, retries included."""
        return list(dict.fromkeys(self._attempts.get(gateway_id, ())))

    def name_pairs(self, streams: Iterable[CheckedStream]) -> set[tuple[str, str]]:
        """The capture's and the log's names for the tenants of the same requests. It changes no stream."""
        infos = _infos(streams)
        return _name_pairs(infos, self._logged_by_response(infos))

    def label(self, streams: Iterable[CheckedStream]) -> None:
        """A tenant that the capture has is kept, though a credential's digest gives way to the log's name for it.

        A request gets no tenant if the log gives its id to several, or if the log's name stands for several here.
        """
        infos = _infos(streams)
        logged = self._logged_by_response(infos)
        self._join_names(infos, logged)
        # Decide all before changing any, so that the order of the requests does not matter.
        for info, tenant in zip(infos, list(map(self._tenant, infos, logged)), strict=True):
            if tenant is not None:
                info["tenant"] = tenant
                self._names.captured.add(tenant)
        present = set[str]().union(*logged)
        self.tenants -= present | self._names.captured
        self._note_unclear_names(present)

    def tenant_of(self, info: Record) -> str | None:
        """After `label`: the tenant of the request with this `info`."""
        return self._tenant(info, self._logged(info))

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

    def _logged(self, info: Record) -> set[str]:
        """The tenants to which the log gives this request, by the most exact id that it has."""
        ids = [*spellings(info.get("client_id") or info["name"], info["name"]), *info.get("aliases", ())]
        tables = self._by_request, self._by_gateway_id
        return next((table[key] for table in tables for key in ids if key in table), set())

    def _logged_by_response(self, infos: list[Record]) -> list[set[str]]:
        """A log has one id for all the samples and prompts of a response."""
        logged = list(map(self._logged, infos))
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

    def _note_unclear_names(self, present: set[str]) -> None:
        self.notes += self._names.notes()
        if split := [name for name in present if len(self._captured_as(name)) > 1]:
            self.notes.append(f"the log's {_listed(split)}: each is several tenants in the capture; see all their rows")
        if merged := [tenant for tenant in self._names.by_capture_name if len(self._names.in_log(tenant)) > 1]:
            self.notes.append(f"the capture's {_listed(merged)}: each is several tenants in the log, with one row")
        if rowless := [name for name in present if not self._captured_as(name)]:
            self.notes.append(f"the log's {_listed(rowless)}: no row, as the log gives their ids to other tenants too")
