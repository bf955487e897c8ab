"""The conformance suite's driver for Transformers."""

import json
from dataclasses import asdict

from tests.engines.conformance.driver import PAGE, STEP_TOKENS, Served
from tests.engines.transformers.plans import RIG, command
from tests.support import cli

MOVED_HOOK = "Scheduler.clear_cancelled_requests"


def _plan(script):
    faults = dict(script.faults)
    if row := faults.get("stale_row"):
        faults["stale_row"] = row | {"from_position": len(script.prompt_of(row["reader"]))}
    if hit := faults.get("wrong_hit"):
        faults["wrong_hit"] = {"reader": hit["reader"], "tokens": script.prompt_of(hit["writer"])[:PAGE]}
    return {
        "batching": {
            "page_size": PAGE,
            "num_blocks": script.pages,
            "max_batch_tokens": STEP_TOKENS,
            "safety_margin": 0,
        },
        "stand_ins": ["padding"] if "stray_write" in faults else [],
        "faults": faults,
        "rounds": asdict(script)["rounds"],
    }


def serve(folder, script):
    python, *arguments = command(folder, _plan(script))
    release = [RIG / "moved_hook.py"] if script.moved_hook else []
    process = cli("capture", "-o", folder / "capture", *script.options, "--", python, *release, *arguments)
    assert process.returncode == 0, process.stderr
    engine = json.loads(process.stdout)
    assert not any(error for *_, error in engine["results"]), process.stderr
    answers = {name: tokens for name, tokens, *_ in engine["results"]}
    return Served(folder / "capture", process.stderr, answers, **engine["account"])
