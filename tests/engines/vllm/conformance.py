"""The conformance suite's driver for vLLM."""

from dataclasses import asdict

from tests.engines.conformance.driver import CONTEXT, STEP_TOKENS, Served
from tests.engines.vllm import engine

MOVED_HOOK = "touch"


def serve(folder, script, release=engine.NEW):
    plants = {f"faults.{name}": arguments for name, arguments in script.faults.items()}
    plants |= {"faults.moved_hook": {}} if script.moved_hook else {}
    options = {"max_model_len": CONTEXT, "max_num_batched_tokens": STEP_TOKENS, "capture": script.options}
    run = engine.script(folder, release, asdict(script)["rounds"], blocks=script.pages, plants=plants, **options)
    return Served(
        capture=folder / run.name,
        errors=run.log,
        answers={name: reply["tokens"] for name, reply in run.replies.items() if not reply["aborted"]},
        aborted=[name for name, reply in run.replies.items() if reply["aborted"]],
        hits={name: reply["cached"] for name, reply in run.replies.items()},
        chunked=[each["request"] for each in run.noted("chunk")],
        preempted=[each["request"] for each in run.noted("preemption")],
    )
