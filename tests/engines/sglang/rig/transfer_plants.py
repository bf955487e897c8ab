"""NIXL without a GPU, and faults in transfers. They tell the recorder nothing."""

import functools
import importlib

from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.disaggregation.utils import ReqToMetadataIdxAllocator
from sglang.srt.managers.scheduler import Scheduler


def nixl_in_host_memory():
    """The KV is not on a GPU, and NIXL's eight sending threads would each keep a core busy."""
    from sglang.srt.disaggregation.nixl import transport

    transport._mem_kind = lambda device: "DRAM"
    transport._nixl_device_id = lambda device: 0
    create = transport.NixlTransport.create
    transport.NixlTransport.create = lambda **options: create(**options | {"num_threads": 0})


def all_to_all():
    """A decode server with data-parallel attention exchanges logits by an op that is registered only for GPUs."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    GroupCoordinator.all_to_all_single = GroupCoordinator._all_to_all_single


def stale_pages(backend, room, ranks):
    """For this room, these prefill ranks copy the pages that they sent for the request before."""
    module = importlib.import_module(f"sglang.srt.disaggregation.{backend}.conn")
    manager = getattr(module, f"{backend.capitalize()}KVManager")
    add = manager.add_transfer_request
    sent = []

    def add_transfer_request(self, bootstrap_room, pages, *args, **kwargs):
        if bootstrap_room != room or self.attn_tp_rank not in ranks:
            sent[:] = [pages]
        return add(self, bootstrap_room, sent[0], *args, **kwargs)

    manager.add_transfer_request = add_transfer_request


def late_first_token(reader):
    """Decode takes this request's row when its room has arrived but its token has not: sgl-project/sglang#17259.

    A row is given out again at once, so that its last request is the one before.
    """
    ReqToMetadataIdxAllocator.free = lambda self, row: self.free_slots.appendleft(row)
    commit = DecodeTransferQueue._commit_transfer_to_req
    last_tokens = {}

    @functools.wraps(commit)
    def commit_early(self, decode_req):
        row = decode_req.metadata_buffer_index
        if decode_req.req.rid == reader:
            self.metadata_buffers.output_ids[row] = last_tokens[row]
        last_tokens[row] = self.metadata_buffers.output_ids[row].clone()
        return commit(self, decode_req)

    DecodeTransferQueue._commit_transfer_to_req = commit_early


def stale_prefix(reader, writer, length):
    """While the reader's second chunk is prefilled, its row starts with the writer's slots."""
    rows = {}
    run_batch = Scheduler.run_batch

    def stale(self, batch, *rest):
        repairs = []
        for request in batch.reqs:
            row = self.req_to_token_pool.req_to_token[request.kv.req_pool_idx, :length]
            if request.rid == reader and reader in rows:
                repairs.append((row, row.clone()))
                row.copy_(rows[writer])
            rows.setdefault(request.rid, row.clone())
        result = run_batch(self, batch, *rest)
        for row, own in repairs:
            row.copy_(own)
        return result

    Scheduler.run_batch = stale
