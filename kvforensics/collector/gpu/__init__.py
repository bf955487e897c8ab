"""Samples the host's NVIDIA GPUs through NVML. Having no driver is not an error."""
