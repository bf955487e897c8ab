"""The CPU worker, which uses the GPU's model runners."""

from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_rig import kernels


class RigWorker(CPUWorker):
    def init_device(self):
        kernels.install()
        super().init_device()
