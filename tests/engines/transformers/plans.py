"""Plans for the rig, and running them with and without a capture."""

import json
import random
import sys
from pathlib import Path

import kvforensics
from tests.support import cli, run

RIG = Path(__file__).parent / "rig"
PAGE = 8


def prompt(seed, length):
    # High ids, which a search for them in a capture cannot confuse with positions or slots.
    return random.Random(seed).sample(range(30_000, 50_000), length)


def request(name, length, new, turn=0, **more):
    return {"id": name, "tokens": prompt(name, length), "new": new, "turn": turn, **more}


def traffic(count, seed=0, cancelled=0.12):
    """Shared prefixes, exact repeats that arrive together, long prompts and cancellations, faster than they fit."""
    chance = random.Random(seed)
    requests = []
    turn = 0
    prefixes = [prompt(f"prefix {index}", length) for index, length in enumerate((0, 0, 8, 19, 33))]
    for index in range(count):
        if requests and chance.random() < 0.2:
            tokens = requests[-1]["tokens"]
        else:
            tokens = chance.choice(prefixes) + prompt(index, chance.randint(1, 40))
            turn = turn + chance.randint(0, 8)
        requests.append({"id": f"t{index % 5}-{index}", "tokens": tokens, "new": chance.randint(1, 28), "turn": turn})
        if chance.random() < cancelled:
            requests[-1]["cancel"] = turn + chance.randint(0, 15)
    return requests


def command(folder, plan, python=sys.executable):
    folder.mkdir(exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(plan))
    return [python, RIG / "serve_plan.py", folder / "plan.json"]


def served(folder, plan):
    """What the engine says when nothing records it."""
    process = run(*command(folder, plan))
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def captured(folder, plan, *options, python=sys.executable):
    """The capture, and what the engine says."""
    process = cli("capture", "-o", folder / "capture", *options, "--", *command(folder, plan, python))
    assert process.returncode == 0, process.stderr
    return kvforensics.open(folder / "capture"), json.loads(process.stdout)
