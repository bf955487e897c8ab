"""The CPU worker, which uses the GPU's model runners."""

from vllm.v1.worker import cpu_worker

from vllm_rig import kernels

# It wants a NUMA node for each replica.
cpu_worker.get_worker_memory_nodes = lambda *assigned: [cpu_worker.get_allowed_cpu_list()[0].numa_node]


class RigWorker(cpu_worker.CPUWorker):
    def init_device(self):
        kernels.install()
        super().init_device()
