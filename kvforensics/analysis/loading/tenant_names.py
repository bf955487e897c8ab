"""Which of a log's tenants are which of a capture's."""

from collections import defaultdict
from collections.abc import Iterable

from kvforensics.events.credentials import key_id_in
from kvforensics.text import first_few

MAX_NAMED = 5


class TenantNames:
    def __init__(self, pairs: Iterable[tuple[str, str]], captured: set[str], logged: set[str]) -> None:
        """`pairs` has the capture's and the log's name for the tenant of each request that both have."""
        self.captured = captured
        self._logged = logged
        self.by_log_name: dict[str, set[str]] = defaultdict(set)
        self.by_capture_name: dict[str, set[str]] = defaultdict(set)
        for tenant, name in pairs:
            self.by_log_name[name].add(tenant)
            self.by_capture_name[tenant].add(name)

    def in_capture(self, name: str) -> set[str]:
        """The capture's tenants that this name of the log's may stand for."""
        return self.by_log_name.get(name, set()) | ({name} & self.captured)

    def in_log(self, tenant: str) -> set[str]:
        """The log's names that this tenant of the capture may have."""
        return self.by_capture_name.get(tenant, set()) | ({tenant} & self._logged)

    def synonyms(self) -> dict[str, str]:
        """The log's names that are another name for one tenant of the capture. A credential's digest is no name."""
        return {
            name: tenant
            for tenant, (name, *_) in self.by_capture_name.items()
            if name != tenant and not key_id_in(tenant)
            if self.in_log(tenant) == {name} and self.in_capture(name) == {tenant}
        }

    def notes(self) -> list[str]:
        pairs = [f"{name!r} is {tenant!r}" for name, tenant in sorted(self.synonyms().items())]
        note = f"by their request ids, the log's {first_few(pairs, MAX_NAMED)} in the capture, whose names are shown"
        return [note] if pairs else []
