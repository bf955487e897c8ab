"""Stand-ins and faults for a batch that is split: over ranks by context parallelism, or into microbatches."""

import contextlib

import torch
from vllm import _custom_ops
from vllm.distributed import get_world_group
from vllm.forward_context import override_forward_context

from vllm_rig import faults, stand_ins
from vllm_rig.account import around, client, note
from vllm_rig.platform import RigPlatform


def sharded_latent_attention():
    """The decode kernel also gives the log-sum-exp by which the ranks' results are weighted."""
    from vllm.v1.attention.backends.mla import triton_mla
    from vllm.v1.attention.ops import dcp

    def decode(queries, cache, latents, out, sums, table, lengths, logits, splits, scale, size, **more):
        for row, length in enumerate(lengths.tolist()):
            rows = torch.arange(length)
            keys = cache[table[row, rows // size].long(), rows % size, 0]
            scores = queries[row] @ keys.T * scale
            out[row] = scores.softmax(-1) @ keys[:, : out.shape[-1]]
            sums[row] = scores.logsumexp(-1)

    def gather(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
        note("gathered prefix")
        size = src_cache.shape[1]
        for row in range(batch_size):
            start, stop = cu_seq_lens[row : row + 2].tolist()
            rows = seq_starts[row] + torch.arange(stop - start)
            dst[start:stop] = src_cache[block_table[row, rows // size].long(), rows % size]

    def weigh(out, sums, rank, *args, **kwargs):
        total = sums.logsumexp(0)
        return out * (sums[rank] - total).exp().nan_to_num()[..., None], total

    stand_ins.latent_attention()
    dcp.correct_attn_out = weigh
    triton_mla.decode_attention_fwd = decode
    _custom_ops.cp_gather_cache = gather


def microbatches():
    """One replica splits by vLLM's rule for one replica. Without threads, each microbatch runs to its end in turn.

    A layer sees the same KV either way: the first microbatch reaches each layer before the second does.
    """

    original = RigPlatform.check_and_update_config

    def configure(config):
        original(config)
        config.parallel_config.enable_dbo = True  # the CPU platform turns it off
        config.parallel_config.dbo_schedule = "all-reduce-overlap"

    RigPlatform.check_and_update_config = staticmethod(configure)

    def change():
        from vllm.v1.worker.gpu import ubatch_utils

        def run(self, model, inputs, state):
            note("microbatches")
            outputs = []
            for piece, context in zip(state.slices, state.forward_contexts, strict=True):
                with override_forward_context(context):
                    outputs.append(model(**ubatch_utils.slice_model_inputs(inputs, piece.token_slice)))
            return ubatch_utils.merge_ubatch_outputs(outputs)

        ubatch_utils.UBatchRunner.run = run
        ubatch_utils.dbo_comm_stream_priority = lambda: 0
        ubatch_utils.create_sm_control_context = lambda config: contextlib.nullcontext()

    stand_ins._in_workers(change)


def stale_row_on_one_rank(reader, writer, rank):
    def change(worker, name, tables):
        if get_world_group().rank == rank:
            faults._start_row_with(worker, name, tables[writer][0][:1])

    faults._while_decoding(reader, change)


def local_length_too_long(reader, rank):
    """In the reader's first decode step, one rank counts a token too many as its own."""

    def change(worker, name, tables):
        from vllm.v1.worker.gpu import model_runner

        original = model_runner.prepare_dcp_local_seq_lens

        def once(*args, **kwargs):
            model_runner.prepare_dcp_local_seq_lens = original
            return original(*args, **kwargs).add_(get_world_group().rank == rank)

        model_runner.prepare_dcp_local_seq_lens = once

    faults._while_decoding(reader, change)


def microbatch_with_the_first_rows(reader):
    """In the reader's first decode step, the second microbatch gets the first one's rows of the block table."""

    def change(worker, name, tables):
        state = worker.model_runner.model_state
        first_rows = []

        @around(state, "prepare_attn")
        def prepare(original, batch, mode, block_tables, *args, **kwargs):
            first_rows.append(block_tables)
            if kwargs["ubatch_idx"]:
                del state.prepare_attn
                note("wrong rows", requests=list(map(client, batch.req_ids)))
            return original(batch, mode, first_rows[0], *args, **kwargs)

    faults._while_decoding(reader, change)
