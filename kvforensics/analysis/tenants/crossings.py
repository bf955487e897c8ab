"""Who read whose KV, by tenant."""

from collections import defaultdict

import pandas as pd

from kvforensics.analysis.views.frames import frame
from kvforensics.analysis.views.wording import size
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.events.model import Record

_COUNTED = {FOREIGN: "foreign_tokens", TAINTED: "tainted_tokens"}
COUNTS = [*_COUNTED.values(), "hit_slots"]


def crossings(summary: Record, by: str = "tenant") -> pd.DataFrame:
    """A row for each reader and writer with a foreign read, a tainted read or a right hit across tenants."""
    pairs: dict[tuple[str | None, str | None], Record] = defaultdict(
        lambda: dict.fromkeys(COUNTS, 0) | {"findings": []}
    )
    for finding in summary["findings"]:
        if finding["kind"] in _COUNTED:
            pair = pairs[finding["reader"][by], finding["writer"][by] if finding["writer"] else None]
            pair[_COUNTED[finding["kind"]]] += finding["token_count"]
            pair["findings"].append(finding["id"])
    for hazard in summary["hazards"]:
        if hazard["kind"] == "cross-tenant-hit":
            pairs[hazard["request"][by], hazard["other"][by]]["hit_slots"] += size(hazard["slots"])
    rows = [{f"reader_{by}": reader, f"writer_{by}": writer, **pair} for (reader, writer), pair in pairs.items()]
    rows.sort(key=lambda row: [-row[column] for column in COUNTS])
    return frame(rows, f"reader_{by} writer_{by} {' '.join(COUNTS)} findings")
