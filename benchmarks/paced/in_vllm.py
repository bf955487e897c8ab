"""vLLM's engine core, stepped as in a server. A token is delivered when it enters the core's output queue."""

import time
from types import SimpleNamespace
from typing import Any

from benchmarks.paced.rounds import Delivery, Rounds
from benchmarks.paced.stream import stream
from benchmarks.stubbed import in_vllm


class Engine(in_vllm.Engine):
    def __init__(self) -> None:
        from vllm.v1.engine.core import EngineCore

        from benchmarks.paced import vllm_writes

        self._names: dict[str, str] = {}  # by the core's id
        self.sent: list[tuple[float, Any]] = []
        EngineCore.output_queue = SimpleNamespace(put_nowait=lambda item: self.sent.append((time.monotonic(), item)))
        super().__init__()
        vllm_writes.install()
        self._core = self._front_end.engine_core.engine_core
        executor = self._core.model_executor
        model = executor.driver_worker.worker.model_runner.model
        forward = model.forward
        execute_model = executor.execute_model
        update = self._scheduler.update_from_output
        model.forward = lambda *args, **kwargs: (forward(*args, **kwargs), stream.launch_forward())[0]
        executor.execute_model = lambda *args, **kwargs: (execute_model(*args, **kwargs), stream.launch_sampling())[0]
        self._scheduler.update_from_output = lambda *args: (stream.wait_for_tokens(), update(*args))[1]

    def add(self, name: str, prompt: list[int]) -> None:
        super().add(name, prompt)
        self._names[self._requests[name].request_id] = name

    def step_as_server(self) -> None:
        outputs, model_executed = self._core.step_fn()
        for output in (outputs or {}).items():
            self._core.output_queue.put_nowait(output)
        self._core.post_step(model_executed)

    def deliveries(self, message: Any) -> list[Delivery]:
        return [
            Delivery(self._names[each.request_id], len(each.new_token_ids), each.finished)
            for each in message[1].outputs
        ]


engine = Engine()
turn = Rounds(in_vllm.plan, engine).turn
while True:
    turn()
    engine.step_as_server()
