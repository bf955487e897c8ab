"""Stand-ins for what only a GPU has, so that the engine's own code for it runs on a CPU."""

import contextlib
import time

import torch
from transformers.generation import continuous_batching as engine
from transformers.generation.continuous_batching import initialization, input_outputs, utils


class _Idle:
    """A stream or an event: on a CPU, all work is done at once."""

    def __init__(self, *args, **kwargs):
        pass

    record_event = __init__
    wait_event = __init__
    synchronize = __init__


def streams():
    input_outputs.ContinuousBatchingAsyncIOs._supported_device_types = ("cpu",)
    input_outputs.create_device_stream = _Idle
    torch.Event = _Idle
    utils.torch.cpu.stream = lambda stream: contextlib.nullcontext()


def pinned_memory():
    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)


def padding():
    """Inputs are padded to fixed shapes, as they are for CUDA graphs."""
    runner = engine.model_runner.ModelRunner
    start = runner.__init__

    def padded(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.pad_inputs = True

    runner.__init__ = padded


def flash_kernel():
    """Decode steps get a block table. The kernel appends each request's token, then reads through the table."""
    initialization.ensure_block_table_is_available = lambda *args: None
    update = engine.PagedAttentionCache.update

    def through_table(self, keys, values, layer_idx, kwargs):
        new = update(self, keys, values, layer_idx, kwargs)
        if kwargs.get("block_table") is None:
            return new
        gathered = []
        for states, cache in zip(new, (kwargs.pop("k_cache"), kwargs.pop("v_cache")), strict=True):
            page = cache.shape[1]
            rows = []
            for row, length in enumerate(kwargs["cu_seq_lens_k"].diff().tolist()):
                positions = torch.arange(length)
                pages = kwargs["block_table"][row, positions // page].long()
                cache[pages[-1], (length - 1) % page] = states[0, :, row]
                rows.append(cache[pages, positions % page])
            gathered.append(torch.cat(rows).transpose(0, 1)[None])
        return tuple(gathered)

    engine.PagedAttentionCache.update = through_table
    prepare = input_outputs.ContinuousBatchingIOs.prepare_batch_tensors

    def with_wide_masks(self, *args, **kwargs):
        # A flash kernel needs no mask, so the engine neither sizes nor clears one for these steps.
        for name, mask in self.attention_mask.items():
            self.attention_mask[name] = mask.new_full((*mask.shape[:3], 2048), torch.finfo(mask.dtype).min)
        return prepare(self, *args, **kwargs)

    input_outputs.ContinuousBatchingIOs.prepare_batch_tensors = with_wide_masks


def slow_device():
    """Results reach the host a few polls late. This is the one stand-in on the recorder's side."""
    from kvforensics.probe.device import d2h_queue

    class Marker:
        polls = 0

        def query(self):
            self.polls += 1
            return self.polls > 2

    d2h_queue.start_copy = lambda tensors: ([each.clone() for each in tensors], Marker() if tensors else None)


def long_steps():
    """The synchronous loop waits for the device for longer than it took to launch the step."""
    step = engine.ContinuousBatchingManager._generation_step

    def step_and_wait(manager):
        began = time.monotonic()
        step(manager)
        time.sleep(2 * (time.monotonic() - began))

    engine.ContinuousBatchingManager._generation_step = step_and_wait
