"""Transformers' synchronous loop, which overlaps nothing. A token is delivered when it enters the output queue."""

import time
from typing import Any

from benchmarks.paced.rounds import Delivery, Rounds
from benchmarks.paced.stream import stream
from benchmarks.stubbed import in_transformers


class Engine(in_transformers.Engine):
    script_type = Rounds
    streams = True

    def __init__(self) -> None:
        self.sent: list[tuple[float, Any]] = []
        self._num_tokens: dict[str, int] = {}
        super().__init__()
        self.manager.output_router.output_queue.put = self._put

    def _put(self, output: Any) -> None:
        message = output.request_id, len(output.generated_tokens), output.is_finished()
        self.sent.append((time.monotonic(), message))

    def _first_turn(self, processor: Any, bootstrapping: bool) -> bool:
        runner = processor.model_runner
        forward = runner._forward_process_and_sample
        update = processor.update_batch
        runner._forward_process_and_sample = lambda *args, **kwargs: (
            forward(*args, **kwargs),
            stream.launch_forward(),
        )[0]
        processor.update_batch = lambda: (stream.launch_sampling(), stream.wait_for_tokens(), update())[2]
        return super()._first_turn(processor, bootstrapping)

    def deliveries(self, message: Any) -> list[Delivery]:
        name, num_tokens, is_last = message
        new_tokens = num_tokens - self._num_tokens.get(name, 0)
        self._num_tokens[name] = num_tokens
        return [Delivery(name, new_tokens, is_last)]


manager = Engine().manager
manager.start()
manager._generation_thread.join()
