"""Labels that a front end gave after a request was declared, or whose request ran under another host's collector."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import Record

_FIELDS = ("client_id", "tenant", "response", "aliases")


def apply(streams: Sequence[CheckedStream]) -> None:
    """Add them to the requests' `info`."""
    late: dict[str, dict[str, Record]] = defaultdict(dict)  # by request id and response
    for stream in streams:
        for source, label in stream.results.labels:
            if not source and "response" in label:
                late[label["name"]].setdefault(label["response"], {}).update(label)
    if not late:
        return
    for stream in streams:
        requests = [(request.source, request.info) for request in stream.results.requests.values()]
        uses = Counter((source, info["name"]) for source, info in requests)
        requests += [(source, label) for source, label in stream.results.labels if source]
        for source, info in requests:
            labels = late.get(info["name"], {})
            if "response" in info:
                label = labels.get(info["response"], {})
            elif len(labels) == 1 and uses[source, info["name"]] <= 1:  # else a client has used the id again
                [label] = labels.values()
            else:
                continue
            info.update({field: label[field] for field in _FIELDS if field in label})
