"""Who read whose KV, by tenant."""

from collections import Counter, defaultdict

import pandas as pd

from kvforensics.analysis.results import Summary
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.text import run_total

_COLUMN_OF_KIND = {FOREIGN: "foreign_tokens", TAINTED: "tainted_tokens"}
COUNTS = [*_COLUMN_OF_KIND.values(), "hit_slots"]


def crossings(summary: Summary, by: str = "tenant") -> pd.DataFrame:
    """A row for each reader and writer with a foreign read, a tainted read or a valid prefix hit across tenants."""
    counts: dict[tuple[str | None, str | None], Counter[str]] = defaultdict(Counter)
    finding_ids = defaultdict(list)
    for finding in summary.findings:
        if finding.kind in _COLUMN_OF_KIND:
            pair = getattr(finding.reader, by), getattr(finding.writer, by) if finding.writer else None
            counts[pair][_COLUMN_OF_KIND[finding.kind]] += finding.token_count
            finding_ids[pair].append(finding.id)
    for hazard in summary.hazards:
        if hazard.kind == "cross-tenant-hit":
            for hit in hazard.occurrences():
                counts[getattr(hit.request, by), getattr(hit.other, by)]["hit_slots"] += run_total(hit.slots)
    largest_first = sorted(counts, key=lambda pair: [-counts[pair][column] for column in COUNTS])
    rows = [(*pair, *(counts[pair][column] for column in COUNTS), finding_ids[pair]) for pair in largest_first]
    return pd.DataFrame(rows, columns=[f"reader_{by}", f"writer_{by}", *COUNTS, "findings"])
