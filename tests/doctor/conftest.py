import json
from typing import NamedTuple

import pytest

from kvforensics.cli.main import main
from tests.doctor.configs import CONFIGS


class Answer(NamedTuple):
    verdict: str
    status: int
    said: str


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    """Asks about a server's flags, in a folder that has a model's folder for each of the configs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {"HF_HOME": str(tmp_path / "huggingface")})
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def ask(engine, flags, *options):
        name, _, release = engine.partition(" ")
        release = release or {"vllm": "0.35.0", "sglang": "1.0.1"}[name]
        status = main(["doctor", f"--{name}", release, f"--flags={flags}", *options])
        printed = capsys.readouterr()
        return Answer(printed.out.partition("\nVerdict: ")[2].partition(".")[0], status, printed.out + printed.err)

    return ask
