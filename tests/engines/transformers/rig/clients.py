"""Serve each plan in a JSON file, in a process of its own, and print all that its clients received.

Requests arrive at given turns of the engine's loop. One with a "retry" is sent again under that id when it fails.
One with an "after" arrives when that request has ended.
"""

import asyncio
import atexit
import gc
import json
import os
import sys
import threading
from collections import defaultdict
from pathlib import Path

import faults
import serve_plan

SECONDS = 130  # an engine that hangs fails the test


class Clients:
    def __init__(self, manager, plan):
        self.received = defaultdict(list)
        self._manager = manager
        self._plan = plan
        self.retries = {each["id"]: each for each in plan["requests"] if "retry" in each}
        forks = [f"__child#{index}" for index in range(manager.num_return_sequences - 1)]
        self.awaited = {each["id"] for each in plan["requests"] if "cancel" not in each}
        self.awaited |= {name + fork for name in self.awaited for fork in forks}
        self.all_sent = threading.Event()
        self._turn = 0
        self._last_turn = max(max(each["turn"], each.get("cancel", 0)) for each in plan["requests"])
        self._loop_body = manager._generation_loop_body
        manager._generation_loop_body = self._take_turn

    def _send(self, request, name):
        self._manager.add_request(request["tokens"], name, request["new"], streaming=self._plan.get("streaming", True))

    def _take_turn(self, processor, bootstrapping):
        for request in self._plan["requests"]:
            if request["turn"] == self._turn:
                self._send(request, request["id"])
            if request.get("cancel") == self._turn:
                self._manager.cancel_request(request["id"])
        if self._turn == self._plan.get("hard_stop"):
            self._manager.background_thread_status.request_stop(self._manager.background_thread_status.HARD_STOP, 0)
        if self._turn < self._last_turn:
            self._manager._wake_up_loop.set()
        else:
            self.all_sent.set()
        self._turn += 1
        return self._loop_body(processor, bootstrapping)

    def receive(self, output):
        name = output.request_id
        self.received[name].append([output.generated_tokens, output.logprobs, output.status.name, output.error])
        if output.is_finished():
            self.awaited.discard(name)
            for request in self._plan["requests"]:
                if request.get("after") == name:
                    self._send(request, request["id"])
        if output.error and (request := self.retries.pop(name, None)):
            self.awaited.add(request["retry"])
            self._send(request, request["retry"])


def from_the_queue(manager, clients):
    manager.start()
    while clients.awaited and (output := manager.get_result(timeout=SECONDS)):
        clients.receive(output)


async def from_handlers(manager, clients):
    outputs = asyncio.Queue()
    for name in clients.awaited | {each["retry"] for each in clients.retries.values()}:
        manager.register_result_handler(name, outputs.put_nowait)
    manager.start()
    while clients.awaited:
        clients.receive(await asyncio.wait_for(outputs.get(), SECONDS))


def from_generate_batch(manager, plan):
    """Its requests are named by their place in the batch."""
    prompts = [each["tokens"] for each in plan["requests"]]
    configs = manager.generation_config, manager.continuous_batching_config
    outputs = manager.model.generate_batch(prompts, *configs, max_new_tokens=plan["requests"][0]["new"])
    return {
        name: [[each.generated_tokens, each.logprobs, each.status.name, each.error]] for name, each in outputs.items()
    }


def serve(plan):
    manager = serve_plan.build_manager(plan)
    counts = serve_plan.count_features()
    for name, arguments in plan.get("faults", {}).items():
        getattr(faults, name)(manager, **arguments)
    if plan.get("through") == "generate_batch":
        return {"received": from_generate_batch(manager, plan)}
    clients = Clients(manager, plan)
    manager.warmup()
    if plan.get("through") == "handlers":
        asyncio.run(from_handlers(manager, clients))
    else:
        from_the_queue(manager, clients)
    clients.all_sent.wait(SECONDS)
    manager.stop(keep_for_next_session=True)
    while output := manager.get_result(timeout=0):
        clients.receive(output)
    held_blocks = [
        name for each in manager.batch_processor.cache.cache_allocators.values() for name in each.block_table
    ]
    return {"received": clients.received, "counts": counts, "held_blocks": held_blocks}


def main(plans):
    serve_plan.build_manager({})  # so that its imports are not repeated in each child
    gc.freeze()  # the engine collects garbage whenever it stops
    for name, plan in plans.items():
        if os.fork() == 0:
            print(json.dumps([name, serve(plan)]), flush=True)
            atexit._run_exitfuncs()
            os._exit(0)  # the interpreter's own exit takes longer than a plan
        if os.wait()[1]:
            sys.exit(f"the plan {name} failed")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
