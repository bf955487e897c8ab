"""Labels that a front end gave after a request was declared, or whose request ran under another host's collector."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import Record

_FIELDS = ("client_id", "tenant", "response", "aliases")


def apply(parts: Sequence[CheckedStream]) -> None:
    """Add them to the requests' `info`. Call before the ranks share their labels."""
    late: dict[str, dict[str, Record]] = defaultdict(dict)  # by name and response
    for part in parts:
        for source, label in part.results.labels:
            if not source and "response" in label:
                late[label["name"]].setdefault(label["response"], {}).update(label)
    for part in parts if late else ():
        described = [(each.source, each.info) for each in part.results.requests.values()]
        described += [(source, label) for source, label in part.results.labels if source]
        uses = Counter((each.source, each.info["name"]) for each in part.results.requests.values())
        for source, info in described:
            labels = late.get(info["name"], {})
            if "response" in info:
                label = labels.get(info["response"], {})
            elif len(labels) == 1 and uses[source, info["name"]] <= 1:  # else a client has used the id again
                [label] = labels.values()
            else:
                continue
            info.update({field: label[field] for field in _FIELDS if field in label})
