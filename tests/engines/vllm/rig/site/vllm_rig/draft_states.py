"""Recurrent layers with drafts on a CPU, and a fault in how their states are chosen.

A running sum stands in for each recurrence. It reads and writes the blocks that the GPU's kernels do, and its state
counts its tokens, so that the engine itself can tell when a step starts from the wrong one.
"""

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context

from vllm_rig.account import around, client, note
from vllm_rig.worker import RigWorker


def _advance(layer, inputs, start, read, writes):
    """`read` is the slot of the first state, if any. `writes` has a slot by how many of the inputs its state covers."""
    conv, ssm = layer.kv_cache[:2]
    states = ssm.view(len(ssm), -1)[:, : inputs.shape[1] + 1]
    sums = torch.cat([inputs, inputs.new_ones(len(inputs), 1)], 1).cumsum(0)
    if read is not None:
        if states[read, -1] != start:
            note("wrong state", start=start, tokens=int(states[read, -1]))
        sums += states[read]
    for count, slot in writes:
        states[slot] = sums[count - 1]
    conv[writes[0][1]] = inputs.sum()
    return sums[:, :-1]


def _run_rows(layer, inputs, rows, checkpoint):
    """A row is its slots, and how many tokens its last step accepted, or None if it has no drafts."""
    batch = last_batch()
    bounds = batch.query_start_loc.tolist()
    outputs = torch.zeros_like(inputs)
    checkpoints = {}
    if checkpoint:
        plain = [row for row, (_, accepted) in enumerate(rows) if accepted is None]
        places = zip(checkpoint.checkpoint_offsets.tolist(), checkpoint.state_indices.tolist(), strict=True)
        checkpoints = {row: [place] for row, place in zip(plain, places, strict=True) if place[0]}
        note("checkpoint")
    if len({accepted is None for _, accepted in rows}) == 2:
        note("prefill beside drafts")
    for row, (slots, accepted) in enumerate(rows[: batch.num_reqs]):
        own = slice(bounds[row], bounds[row + 1])
        count = own.stop - own.start
        start = int(batch.seq_lens[row]) - count
        if accepted is None:
            writes = [(count, slots[0]), *checkpoints.get(row, ())]
            outputs[own] = _advance(layer, inputs[own], start, slots[0] if start else None, writes)
        else:
            outputs[own] = _advance(layer, inputs[own], start, slots[accepted - 1], list(enumerate(slots[:count], 1)))
    return outputs


def _listed(tensor):
    return [] if tensor is None else tensor.tolist()


def delta_net(self, inputs):
    given = (get_forward_context().attn_metadata or {}).get(self.prefix)
    if given is None:  # a profile run
        return torch.zeros_like(inputs)
    spec = zip(_listed(given.spec_state_indices_tensor), _listed(given.num_accepted_tokens), strict=True)
    plain = (([slot], None) for slot in _listed(given.non_spec_state_indices_tensor))
    masks = _listed(given.spec_sequence_masks)[: last_batch().num_reqs]
    rows = [next(spec if is_spec else plain) for is_spec in masks] if masks else list(plain)
    return _run_rows(self, inputs, rows, given.checkpoint)


def _mamba_2(self, inputs):
    given = (get_forward_context().attn_metadata or {}).get(self.prefix)
    if given is None:
        return torch.zeros_like(inputs)
    rows = list(zip(_listed(given.state_indices_tensor_d), _listed(given.num_accepted_tokens), strict=False))
    rows += [([slot], None) for slot in _listed(given.state_indices_tensor_p)]
    return _run_rows(self, inputs, rows, given.checkpoint_meta)


class _NoExperts(torch.nn.Identity):
    """Identity takes any arguments."""


_batches = []  # only the last


def last_batch():
    return _batches[-1]


def note_batches():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext

    @around(GPUModelRunner, "prepare_inputs")
    def prepare_inputs(original, *args, **kwargs):
        _batches[:] = [original(*args, **kwargs)]
        return _batches[-1]

    @around(MambaSpecDecodeGPUContext, "run_fused_postprocess_align")
    def save_at_block_ends(original, self, num_reqs, accepted, columns, lengths, rows):
        for row in rows.tolist():
            if accepted[row] > 1 and lengths[row] % self.block_size < accepted[row]:
                note("drafts reach a block's end")
        return original(self, num_reqs, accepted, columns, lengths, rows)


def qwen():
    """The tiny model has no experts. Its layers save checkpoints within a prefill, as they do on a GPU."""

    @around(RigWorker, "init_device")
    def init_device(original, self):
        original(self)
        from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
        from vllm.model_executor.models import qwen3_5, qwen3_5_mtp

        note_batches()
        QwenGatedDeltaNetAttention.forward_cpu = delta_net
        QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda self: 8
        _custom_ops.causal_conv1d_weight_pack = lambda weights: weights[:, None]
        qwen3_5.Qwen3NextSparseMoeBlock = _NoExperts
        for model in (qwen3_5.Qwen3_5MoeForCausalLM, qwen3_5.Qwen3_5MoeForConditionalGeneration):
            model.set_moe_parameters = lambda self: None
        qwen3_5_mtp.Qwen3_5MoeMTP.set_moe_parameters = lambda self: None


def mamba_2():
    @around(RigWorker, "init_device")
    def init_device(original, self):
        original(self)
        from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

        note_batches()
        MambaMixer2.forward = _mamba_2
        MambaMixer2.get_cache_checkpoint_alignment = lambda self: 1
        _custom_ops.causal_conv1d_weight_pack = lambda weights: weights[:, None]


def window(size):
    """Qwen3.5's config cannot ask for one, so it is set for all attention layers."""

    @around(RigWorker, "load_model")
    def load_model(original, self, **options):
        self.vllm_config.cache_config.sliding_window = size
        return original(self, **options)


def forgotten_acceptance(reader):
    """Once, the count of accepted tokens is reset before it is used, so the step starts from too short a state."""
    pending = [reader]

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        runner = self.model_runner
        for name, row in runner.req_states.req_id_to_index.items():
            accepted = runner.model_state.num_accepted_tokens_gpu
            if [client(name)] == pending and name in output.num_scheduled_tokens and accepted[row] > 1:
                note("forgotten", position=int(runner.req_states.num_computed_tokens.gpu[row]) - 1)
                pending.pop()
                with torch.inference_mode():
                    accepted[row] = 1
        return original(self, output)
