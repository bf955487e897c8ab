"""The words for each part of a summary. Names are users' text: whoever renders these must escape them."""

import unicodedata
from collections import Counter
from datetime import datetime, timezone

from kvforensics.events.gpus import NOT_RECORDED
from kvforensics.events.model import Record

_CAUSES = {
    "stale-pointer": (
        "a stale pointer",
        "how block-table rows are cleared and filled when they pass to a new request.",
    ),
    "unfilled-page": (
        "an unfilled page",
        "the path that counts pages as filled: transfers, restores and prefix lengths, above all after a rejection.",
    ),
    "late-write": ("a late write", "whether pages are released while a transfer or a step in flight can still write."),
    "stray-write": ("a stray write", "the slot mapping of padding, dummy runs and the writing request."),
    "shared-write": ("a write to a shared page", "whether a shared page is copied before it is written."),
    "bad-transfer": ("a bad transfer", "the copy's source pages, their order and their layout."),
    "double-allocation": ("a double allocation", "reference counts, and any path that can free a page twice."),
    "cache-key": ("a wrong cache hit", "what the prefix cache's key leaves out, and entries that outlive their page."),
    "unknown": (
        "something not on record",
        "writers that no hook sees: transfers, connectors and kernels that overrun.",
    ),
}
HAZARDS = {
    "dangling-pointer": "a request read slots that it did not hold; their KV happened to be right",
    "unfilled-page": "a request read slots not written since it was allocated them; their KV happened to be right",
    "double-release": "slots were released or freed by someone who did not hold them",
    "double-allocation": "slots were allocated while a request still held them, or twice at once",
    "release-during-transfer": "slots were released while a transfer was open on them",
    "short-transfer": "a sender reported success after sending less than the receiver had reserved",
    "cross-tenant-hit": "a request reused another tenant's KV for identical text, which timing can give away",
    "cross-salt-hit": "a request reused KV for identical text that was computed under another salt",
    "nan-in-masked-tail": "NaN lies in the unused end of a page that attention loads",
    "pool-smaller-than-context": "the pool cannot hold a request as long as the model allows",
    "discarded-read": "a step read wrong KV, but its output was discarded",
    "unseen-write": "bytes changed with no write on record",
    "kv-kept-across-weight-update": "the weights changed while the cache was kept",
    "request-id-in-use": "a request arrived under the id of one still in flight",
    "shared-gpu": "a process that is not the engine's used the GPU that holds a pool",
    "uncorrected-ecc": "the GPU that holds a pool counted a memory error that it could not correct",
}
_WITNESS = {
    "wrote": "{by} wrote {slots}",
    "computed": "{by} computed this KV, elsewhere",
    "padded": "padding or a warm-up wrote {slots}",
    "copied": "a copy for {by} from pool {from_pool} landed in {slots}",
    "miscopied": "a copy for {by}{source} went wrong; its KV later reached {slots}",
    "underfilled": "a copy for {by}{source} filled only part of a buffer; the rest later reached {slots}",
    "relayed": "a copy for {by}{source} moved the KV that later reached {slots}",
    "matched": "the cache lookup for {by} matched the entry that was then loaded into {slots}",
    "filled": "the last copy for {by} filled only {slots}",
    "rejected": "the sender rejected {by}, and went on with it all the same",
    "received": "the transfer for {by} brought {slots}",
    "short": "the transfer for {by} filled only {slots}, and reported success",
    "sent": "the sender set off the transfer for {by} to {slots}",
    "landed": "a fingerprint showed that a transfer which was given up on had landed in {slots}",
    "scrubbed": "{slots} {were} scrubbed",
    "intact": "{slots} {were} last seen intact",
    "changed": "a fingerprint showed that {slots} had changed, with no write on record",
    "shared": "{by} was given {slots} by a cache hit or a fork",
    "allocated": "{by} was allocated {slots}",
    "reallocated": "{by} was allocated {slots} a second time",
    "released": "{by} released {slots}",
    "read": "{by} read {slots}",
}
_MAX_RUNS = 4


def printable(text: object) -> str:
    """Text that cannot move a cursor, break a line or reverse its neighbours."""
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in unsafe else each for each in str(text))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(runs: list[list[int]]) -> int:
    return sum(stop - start for start, stop in runs)


def format_runs(noun: str, runs: list[list[int]]) -> str:
    """For people, both ends are included."""
    listed = ", ".join(
        str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs[:_MAX_RUNS]
    )
    more = f" and {size(runs[_MAX_RUNS:]):,} more" if len(runs) > _MAX_RUNS else ""
    return f"{noun}{'' if size(runs) == 1 else 's'} {listed}{more}"


def request_name(who: Record | None) -> str:
    return printable(who["request"]) if who else "the engine"


def name_and_tenant(who: Record | None) -> str:
    return request_name(who) + (f" ({printable(who['tenant'])})" if who and who["tenant"] is not None else "")


def format_moment(when: Record, date: bool = False) -> str:
    if when["time"] is None:
        return f"event {when['event']}" if when["event"] else ""
    utc = datetime.fromtimestamp(when["time"], timezone.utc)
    return utc.strftime("%Y-%m-%d %H:%M:%S.%f" if date else "%H:%M:%S.%f")[:-3]


def headline(summary: Record) -> str:
    findings, coverage = summary["findings"], summary["coverage"]
    if summary["verdict"] == "leak":
        foreign = [each for each in findings if each["kind"] == "foreign-read"]
        readers = {each["response"] for each in foreign}
        across = {
            each["response"]
            for each in foreign
            if len({each["reader"]["tenant"], each["writer"]["tenant"]} - {None}) == 2
        }
        whose = "tenant" if across == readers else "request"
        further = len({each["response"] for each in findings} - readers)
        of_them = f", {len(across):,} of them another tenant's" if across and across != readers else ""
        return f"{counted(len(readers), 'response')} read another {whose}'s KV{of_them}" + (
            f", and {further:,} more read KV that was wrong" if further else ""
        )
    if summary["verdict"] == "corrupt":
        return f"{counted(len({each['response'] for each in findings}), 'response')} read KV that was wrong"
    if summary["verdict"] == "clean":
        return "every read found the KV of the reader's own context"
    return (
        "no wrong read was seen, but not all was observed"
        if coverage["reads"]
        else "no read of a KV cache was observed"
    )


def finding_title(finding: Record) -> str:
    return f"{finding['kind'].replace('-', ' ')}, caused by {_CAUSES[finding['cause']][0]}"


def pool_label(finding: Record) -> str:
    more = len(finding["pools"]) - 1
    node = f" on {printable(finding['node'])}" if (finding["node"] or "") not in finding["pool"] else ""
    return printable(finding["pool"]) + node + (f" and {counted(more, 'more rank')}" if more else "")


def advice(finding: Record) -> str:
    if finding["recurrent"] and finding["cause"] == "unfilled-page":
        return "whether a state is cleared or restored when its slot passes to a new request."
    roles = {line["role"] for line in finding["witness"]}
    if finding["cause"] == "cache-key" and "matched" in roles:
        return "what the key of the store or lower tier leaves out, such as the adapter, the salt or an image."
    if finding["cause"] == "bad-transfer" and "underfilled" in roles:
        return "whether a staging buffer or a stored entry is used before all of it has been filled."
    if finding["cause"] == "bad-transfer" and "miscopied" in roles:
        return "the copy that went wrong, not the last one: its pages, and whether its request still held them."
    return _CAUSES[finding["cause"]][1]


def what_happened(finding: Record) -> str:
    tokens, writer = counted(finding["token_count"], "token"), name_and_tenant(finding["writer"])
    if finding["recurrent"] and finding["writer"]:
        tokens = f"the recurrent state after {counted(finding['writer_positions'][-1][1], 'token')}"
    misplaced = f"{tokens} of its own, from other positions or since replaced,"
    if finding["writer_number"] != finding["reader_number"]:
        misplaced = f"{tokens} of its own text, computed by {writer} and out of place,"
    what = {
        "foreign-read": f"{tokens} of {writer}",
        "tainted-read": f"{tokens} that {writer} had computed from wrong KV,",
        "misplaced-read": misplaced,
        "blank-read": f"{counted(finding['token_count'], 'slot')} holding no request's KV",
        "corrupt-read": f"{counted(finding['token_count'], 'slot')} whose bytes match no known write",
    }[finding["kind"]]
    where = format_runs("position", finding["positions"])
    return f"{name_and_tenant(finding['reader'])} read {what} at {where}, for {counted(finding['steps'], 'step')}"


def witness_line(finding: Record, line: Record) -> str:
    them = "it" if size(line["slots"]) == 1 else "them"
    text = _WITNESS[line["role"]].format(
        by=request_name(line["by"]),
        slots=format_runs("slot", line["slots"]),
        were="was" if size(line["slots"]) == 1 else "were",
        from_pool=printable(line.get("from_pool")),
        source=f" from pool {printable(line['from_pool'])}" if line.get("from_pool") else "",
    )
    if line["role"] == "released" and finding["kind"] == "foreign-read" and line["by"] == finding["writer"]:
        written_since = any(
            each["role"] in ("wrote", "copied", "received", "landed") and each["event"] > line["event"]
            for each in finding["witness"]
        )
        text += "" if written_since else f"; nothing scrubbed {them}"
    if line["role"] == "read" and finding["cause"] == "stale-pointer" and not finding["origin"]:
        text += f", with no claim on {them}"
    return text


def remarks(finding: Record) -> list[str]:
    lines = []
    if finding["left_by"]:
        row = "" if finding["row"] is None else f" in row {finding['row']} of the block table"
        lines.append(f"The pointer was left{row} by {name_and_tenant(finding['left_by'])}.")
    if origin := finding["origin"]:
        whose = f"the KV of {name_and_tenant(origin['writer'])}" if origin["writer"] else "KV that was no request's"
        lines.append(f"The taint began when {name_and_tenant(origin['reader'])} read {whose}.")
    shifted = finding["writer_positions"] != finding["positions"] and not finding["recurrent"]
    anothers = finding["writer_number"] != finding["reader_number"]
    if shifted and (finding["kind"] == "foreign-read" or (finding["kind"] == "misplaced-read" and anothers)):
        lines.append(
            f"In {request_name(finding['writer'])} that was {format_runs('position', finding['writer_positions'])}."
        )
    if error := finding["ecc_error"]:
        lines.append(_ecc_remark(error, finding["first_read"]["time"]))
    return lines


def _ecc_remark(error: Record, read: float | None) -> str:
    lead = read - error["time"] if read and error["time"] else None
    when = "" if lead is None else f", noticed {abs(lead):,.1f} s {'before' if lead >= 0 else 'after'} this read"
    return (
        f"The GPU of pool {printable(error['pool'])} had an uncorrected ECC error{when}. "
        "Faulty memory may explain it; NVML does not say where the error lay."
    )


def hazard_lines(summary: Record) -> list[tuple[str, int, str]]:
    """Each kind of hazard, how often it occurred, and what it means."""
    first = {hazard["kind"]: hazard for hazard in reversed(summary["hazards"])}
    lines = []
    for kind, times in Counter(hazard["kind"] for hazard in summary["hazards"]).items():
        example = [request_name(first[kind]["request"])] if first[kind]["request"] else []
        example += [f"pool {printable(first[kind]['pool'])}"] if first[kind]["pool"] else []
        where = f" ({'first: ' if times > 1 else ''}{', '.join(example)})" if example else ""
        lines.append((printable(kind), times, HAZARDS.get(kind, "reported by the engine's adapter") + where))
    return lines


def _period(gap: Record) -> str:
    if not gap.get("since"):
        return ""
    since = format_moment({"time": gap["since"]}, date=True)
    if not gap.get("until"):
        return f" (from {since} UTC on)"
    return f" (from {since} to {format_moment({'time': gap['until']}, date=True)} UTC)"


def unobserved(summary: Record) -> list[str]:
    coverage = summary["coverage"]
    whys = Counter(gap["why"] for gap in coverage["gaps"])
    gaps = {gap["why"]: gap for gap in coverage["gaps"]}
    lines = [
        printable(why) + (f" ({times:,} times)" if times > 1 else _period(gaps[why])) for why, times in whys.items()
    ]
    if cut := coverage["cut_short"]:
        lines.append(
            f"cut short: {', '.join(map(printable, cut[:5]))}" + (f" and {len(cut) - 5:,} more" if len(cut) > 5 else "")
        )
    if unverified := coverage["unverified"]:
        first = unverified[0]
        lines.append(
            f"{counted(len(unverified), 'request')} read slots whose content, or at positions whose tokens, are not on "
            f"record (first: {request_name(first)}, {format_runs('position', first['positions'])})"
        )
    return lines


def why_not_clean(summary: Record) -> list[str]:
    """What keeps a capture from being clean, its findings aside."""
    coverage = summary["coverage"]
    if not coverage["reads"]:
        return ["no read of a KV cache was observed", *unobserved(summary)]
    return unobserved(summary) if coverage["gaps"] or coverage["unverified"] else []


def window_sentence(summary: Record) -> str:
    """Where the capture is only a part of what was recorded."""
    edges = [
        f"{word} {format_moment({'time': time}, date=True)}"
        for word, field in (("before", "since"), ("after", "until"))
        if (time := summary["coverage"][field])
    ]
    return f"This capture does not cover what was recorded {' or '.join(edges)} UTC." if edges else ""


def coverage_sentence(summary: Record) -> str:
    coverage = summary["coverage"]
    gaps = counted(len(coverage["gaps"]), "gap") if coverage["gaps"] else "no gaps"
    text = (
        f"Checked {counted(coverage['requests'], 'request')} on {counted(len(coverage['pools']), 'pool')}, with {gaps}."
    )
    if edges := window_sentence(summary):
        text += f" {edges}"
    if coverage["witnesses"]:
        skipped = sum(pool["fingerprints_skipped"] for pool in coverage["pools"])
        text += f" Witnesses: {', '.join(coverage['witnesses'])}"
        text += f" ({counted(skipped, 'fingerprint')} skipped)." if skipped else "."
    if failures := nvml_failures(summary):
        text += f" NVML failed ({', '.join(failures)}), so GPU samples are missing."
    return text


def nvml_failures(summary: Record) -> list[str]:
    whys = (each["why"] for each in summary["devices"]["unsampled"])
    return [printable(why) for why in dict.fromkeys(whys) if why != NOT_RECORDED]
