"""The CPU worker, which uses the GPU's model runners."""

from vllm.distributed import get_pp_group
from vllm.v1.worker import cpu_worker

from vllm_rig import kernels

# It wants a NUMA node for each replica.
cpu_worker.get_worker_memory_nodes = lambda *assigned: [cpu_worker.get_allowed_cpu_list()[0].numa_node]


class RigWorker(cpu_worker.CPUWorker):
    def init_device(self):
        kernels.install()
        super().init_device()

    def compile_or_warm_up_model(self):
        if getattr(self.model_runner, "intermediate_tensors", ()) is None and not get_pp_group().is_first_rank:
            self.model_runner._dummy_run(1)  # the older runner makes a later stage's buffers in its first one
        return super().compile_or_warm_up_model()
