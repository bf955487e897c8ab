"""Faults in the checkpoints of recurrent state that 0.36.0 keeps outside the block table."""

from vllm_rig.account import around, client
from vllm_rig.worker import RigWorker


def saved_in_the_last_block(request):
    """The worker saves this request's checkpoint where it saved the one before."""
    blocks = []

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        for by_request in (output.mamba_prefill_checkpoints or {}).values():
            for name, (offset, block) in by_request.items():
                if client(name) == request:
                    by_request[name] = offset, blocks[-1]
                blocks.append(block)
        return original(self, output)
