"""Everything that the commands and the Python interface print about a capture, as one text.

After a change of output that is meant, write the files again and read their diff:

    python -m tests.pinned.transcripts
"""

import contextlib
import io
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import kvforensics
from kvforensics.cli.main import main
from tests.support import KEPT, ROOT

EXPECTED = Path(__file__).parent / "expected"
COMPARED_WITH = {
    "demo-clean": "demo-leak",
    "demo-guarded": "demo-leak",
    "demo-leak": "demo-clean",
    "incident-0.5.19": "incident-0.5.22",
    "incident-0.5.22": "incident-0.5.19",
    "late-write": "incident-0.5.22",
    "vllm-cache-keys": "demo-leak",
}
TABLES = ["requests", "findings", "hazards", "gaps", "coverage", "devices", "health", "tenants", "exposures", "tensors"]
# Each would differ from one run or one machine to the next.
UNSTABLE = {
    r"data:image/[\w+]+;base64,[\w+/=]+": "IMAGE",
    re.escape(kvforensics.__version__): "VERSION",
}


def run(*arguments, show=None):
    """One command line, with its status, what it printed, and the file `show` that it wrote."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main(list(arguments))
    written = Path(show).read_text() if show and Path(show).exists() else ""
    return f"$ kvforensics {shlex.join(arguments)}\n[exit {status}]\n{output.getvalue()}{written}\n"


def servers(name):
    return sorted({str(file.parent) for file in Path("captures", name).rglob("*.h5")})


def some_requests(capture):
    """Those in a finding, the first of the rest, and an id that is not there."""
    involved = {*capture.findings.reader, *capture.findings.writer.dropna()}
    others = sorted(set(capture.requests.request) - involved)
    return [*sorted(involved), *others[:1], "no-such-request"]


def write_log(capture):
    """A gateway's log of the capture's own requests."""
    requests = capture.requests.drop_duplicates("request")
    log = requests[["request", "tenant", "arrived", "prompt_length"]]
    log.set_axis(["request_id", "tenant", "time", "prompt_tokens"], axis=1).to_csv("gateway.csv", index=False)


def commands(name):
    paths = servers(name)
    capture = kvforensics.open(*paths)
    write_log(capture)
    compare = ["compare", f"captures/{name}", f"captures/{COMPARED_WITH[name]}"]
    questions = [
        ["analyze", *paths],
        ["tenants", *paths],
        *(["explain", request, *paths] for request in some_requests(capture)),
        *(["verify", path] for path in paths),
        compare,
        ["scope", "gateway.csv", *paths],
        ["scope", "gateway.csv", "--where", "prompt_tokens > 20", "--pool-size", "4096"],
    ]
    for question in questions:
        yield run(*question)
        yield run(*question, "--json")
    yield run("analyze", *paths, "--junit", "junit.xml", show="junit.xml")
    yield run("tenants", *paths, "--tenants", "gateway.csv")
    for tenant in sorted(capture.tenants.tenant.dropna())[:2]:
        for file in (f"{tenant}.md", f"{tenant}.csv"):
            yield run("tenants", *paths, "--export", tenant, "-o", file, show=file)
    yield run("export", *paths, "--redact", "--whole", "-o", "redacted")
    yield run("analyze", "redacted")
    yield run("export", paths[0], "--since", "2020-01-01T00:00:00Z", "-o", "window")
    yield run(*compare, "--junit", "compared.xml", show="compared.xml")


def reports(name):
    paths = servers(name)
    after = ["--after", f"captures/{COMPARED_WITH[name]}"]
    yield run("report", *paths, *after, "-o", "report.md", show="report.md")
    yield run("report", *paths, "--redact", "-o", "redacted.html", show="redacted.html")


def python(name):
    capture = kvforensics.open(*servers(name))
    answers = {table: getattr(capture, table) for table in TABLES}
    for finding in capture.findings.index:
        answers[f"witness({finding!r})"] = capture.witness(finding)
    number = int(capture.findings.reader_number.iloc[0] if len(capture.findings) else capture.requests.index[0])
    for question in ("lineage", "context", "block_table"):
        answers[f"{question}({number})"] = getattr(capture, question)(number)
    first = capture.block_table(number).iloc[0]
    answers[f"slot_history({first.slot}, {first.pool!r})"] = capture.slot_history(int(first.slot), first.pool)
    for label, table in answers.items():
        yield f">>> capture.{label}\n{table.to_csv()}\n"
    yield f">>> capture, in a notebook\n{capture._repr_html_()}\n\n"
    yield f">>> capture.explain({number}), in a notebook\n{capture.explain(number)._repr_html_()}\n\n"


PARTS = {"commands": commands, "reports": reports, "python": python}


def transcript(name, part):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for copied in (name, COMPARED_WITH[name]):
            shutil.copytree(ROOT / "captures" / copied, Path("captures", copied))
        text = "".join(PARTS[part](name)).replace(folder, "FOLDER")
    for pattern, stand_in in UNSTABLE.items():
        text = re.sub(pattern, stand_in, text)
    return text


if __name__ == "__main__":
    for name in KEPT:
        for part in PARTS:
            (EXPECTED / f"{name}.{part}.txt").write_text(transcript(name, part))
