"""The engine's own word for what it did, so that a test knows that each feature really occurred."""

import functools
import json
import os
import re


def around(owner, name):
    """Replace a method by a function that gets the original first."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return install


def client(name):
    """A request's id without the engine's random suffix."""
    return re.sub("-[0-9a-f]{8}$", "", name)


def note(what, **facts):
    with open(os.environ["RIG_ACCOUNT"], "a") as account:
        print(json.dumps({"what": what, **facts}), file=account)


def scheduling():
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    for executor in (Executor, MultiprocExecutor):

        @around(executor, "execute_dummy_batch")
        def dummy(original, self):
            note("dummy run")
            return original(self)

    @around(Scheduler, "_update_after_schedule")
    def after_schedule(original, self, output):
        for name, count in output.num_scheduled_tokens.items():
            request = self.requests[name]
            if (start := request.num_computed_tokens) < request.num_prompt_tokens:
                note(
                    "chunk" if start + count < request.num_prompt_tokens else "prefill",
                    request=client(name),
                    start=start,
                )
            elif request.num_output_placeholders:
                note("ahead")
        for _ in output.kv_cache_block_copies or ():
            note("copy")
        return original(self, output)

    @around(Scheduler, "_preempt_request")
    def preempt(original, self, request, *args, **kwargs):
        note("preemption", request=client(request.request_id))
        return original(self, request, *args, **kwargs)

    @around(Scheduler, "update_from_output")
    def update(original, self, scheduled, output):
        for name, drafts in scheduled.scheduled_spec_decode_tokens.items():
            accepted = len(output.sampled_token_ids[output.req_ids.index(name)]) - 1
            note("acceptance" if accepted == len(drafts) else "rejection")
        return original(self, scheduled, output)

    @around(KVCacheCoordinator, "allocate_new_computed_blocks")
    def admit(original, self, **given):
        for what in ("local", "external"):
            if tokens := given[f"num_{what}_computed_tokens"]:
                note(f"{what} hit", request=client(given["request_id"]), tokens=tokens)
        return original(self, **given)
