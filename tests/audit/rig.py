"""Audits of the toy engine, on a loopback port that is ours."""

import contextlib
import json
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from kvforensics.audit.http_client import ServerAddress
from tests.live.scraping import free_port
from tests.support import CLI, cli, started, wait_for

TOY = [sys.executable, Path(__file__).with_name("toy.py")]


class Audited(NamedTuple):
    folder: Path
    status: int
    output: str
    errors: str

    @property
    def results(self):
        return json.loads((self.folder / "audit.json").read_text())

    @property
    def sheet(self):
        return {line["name"]: line["answer"] for line in self.results["sheet"]}

    @property
    def scenarios(self):
        return {each["name"]: each["status"] for each in self.results["scenarios"]}

    @property
    def cache_keys(self):
        return {row["field"]: row["tiers"] for row in self.results["cache_keys"]}

    @property
    def fields(self):
        return {each["field"]: each["effect"] for each in self.results["fields"]}

    @property
    def reproducer(self):
        return json.loads((self.folder / "reproducer/reproducer.json").read_text())


def audit(folder, *arguments, **options):
    process = cli("audit", "-o", folder, *arguments, **options)
    return Audited(folder, process.returncode, process.stdout, process.stderr)


def audit_toy(folder, flags="", *arguments, **options):
    bounded = [] if "--requests" in arguments else ["--requests", 140]
    return audit(folder, *bounded, *arguments, "--", *TOY, "--port", free_port(), *flags.split(), **options)


@contextlib.contextmanager
def staging(capture, flags="", *options):
    """Yields the arguments that audit it."""
    port = free_port()
    with started(*CLI, "capture", "-o", capture, *options, "--", *TOY, "--port", port, *flags.split()) as process:
        wait_for(ServerAddress("127.0.0.1", port).is_listening)
        yield ["--url", f"127.0.0.1:{port}", "--captures", capture]
        process.terminate()
        process.communicate(timeout=60)


def junit(path):
    """Each case's name, and the tag of its failure or skip, if any."""
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): next((each.tag for each in case if each.tag != "system-out"), None) for case in cases}
