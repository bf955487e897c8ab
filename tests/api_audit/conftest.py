import itertools
import json
import random
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

from kvforensics.api_audit import budget
from kvforensics.api_audit.options import SECOND_KEY_VARIABLE
from kvforensics.audit.http_client import KEY_VARIABLE
from kvforensics.cli.main import main
from tests.api_audit.provider import KEYS, MODEL, serving


class Run(NamedTuple):
    status: int
    out: str
    err: str
    folder: Path

    @property
    def result(self):
        return json.loads((self.folder / "audit-api.json").read_text())

    def measured(self, name):
        return self.result["measurements"][name]

    def says(self, words):
        return words in " ".join(f"{self.out} {self.err}".split())

    @property
    def all_output(self):
        return "".join([self.out, self.err, *(file.read_text() for file in self.folder.glob("*"))])


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    """Runs the command against a provider, on the provider's clock and with the same prompts each time."""
    numbers = itertools.count()

    def run(provider, *options, keys=KEYS, url="{}", authorized=True):
        for variable, key in itertools.zip_longest((KEY_VARIABLE, SECOND_KEY_VARIABLE), keys, fillvalue=""):
            monkeypatch.setenv(variable, key)
        monkeypatch.setattr(budget, "Clock", lambda: provider.clock)
        monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(1))
        folder = tmp_path / f"audit-{next(numbers)}"
        with serving(provider) as base_url:
            arguments = [url.format(base_url), "--model", MODEL, "-o", folder, "--prompt-words", 200, *options]
            status = main(["audit-api", *map(str, arguments), *["--authorized"] * authorized])
        return Run(status, *capsys.readouterr(), folder)

    return run


@pytest.fixture
def hangups_arrive():
    """Also if the tests run under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)
