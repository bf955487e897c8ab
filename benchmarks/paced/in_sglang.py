"""SGLang's overlap loop. A token is delivered when the scheduler writes it to its socket."""

import itertools
import pickle
import time
from typing import Any

import zmq

from benchmarks.paced.rounds import Delivery, Rounds
from benchmarks.paced.stream import stream
from benchmarks.stubbed import in_sglang


class Engine(in_sglang.Engine):
    script_type = Rounds
    streams = True

    def __init__(self) -> None:
        self.sent: list[tuple[float, bytes]] = []
        super().__init__()
        scheduler = self.scheduler
        runner = scheduler.tp_worker.model_runner
        forward = runner._forward_raw
        run_batch = scheduler.run_batch
        process_batch_result = scheduler.process_batch_result
        runner._forward_raw = lambda *args, **kwargs: (forward(*args, **kwargs), stream.launch_forward())[0]
        scheduler.run_batch = lambda *args, **kwargs: (run_batch(*args, **kwargs), stream.launch_sampling())[0]
        scheduler.process_batch_result = lambda *args: (stream.wait_for_tokens(), process_batch_result(*args))[1]
        zmq.Socket.send = lambda socket, data, *args, **kwargs: self.sent.append((time.monotonic(), data))

    def deliveries(self, message: Any) -> list[Delivery]:
        output = pickle.loads(message)
        if not hasattr(output, "rids"):
            return []
        rows = zip(output.rids, itertools.pairwise(output.output_ids_offsets), output.finished_reasons, strict=True)
        return [Delivery(name, stop - start, reason is not None) for name, (start, stop), reason in rows]


Engine().scheduler.run_event_loop()
