"""Run a rig's script on an engine's cache classes. Each cache is then filled with noise, and hashed both ways."""

import runpy
import sys

import torch

from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps

caches = []
start = SlotHasher.__init__
SlotHasher.__init__ = lambda self, kv, seed: caches.append(kv) or start(self, kv, seed)
runpy.run_path(sys.argv[1])
SlotHasher.__init__ = start


def agrees(kv):
    from kvforensics.probe.device.kernels.triton_ops import TritonOps

    for part in (*kv.parts, *kv.paged):
        torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).random_(256)
    ops = TritonOps(torch.device("cpu"), print)
    indices = torch.arange(0, kv.shape[0], 13)
    hasher = SlotHasher(kv, "seed")
    ours = ops.fingerprints(hasher, indices)
    theirs = TorchOps().fingerprints(SlotHasher(kv, "seed"), indices)
    return bool(hasher.pointers and ops.working and all(map(torch.equal, ours, theirs)) and ours[0].all())


print(sum(map(agrees, caches)), "of", len(caches))
