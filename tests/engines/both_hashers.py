"""Run a rig's script on an engine's cache classes. Each cache is then filled with noise, and hashed both ways."""

import runpy
import sys

import torch

from kvforensics.probe.hashing import Hasher

caches, start = [], Hasher.__init__
Hasher.__init__ = lambda self, kv, seed: caches.append(kv) or start(self, kv, seed)
runpy.run_path(sys.argv[1])
Hasher.__init__ = start


def agrees(kv):
    from kvforensics.probe.kernels.work import TritonWork

    for part in (*kv.parts, *kv.paged):
        torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).random_(256)
    work, indices = TritonWork(torch.device("cpu"), print), torch.arange(0, kv.shape[0], 13)
    kernel = Hasher(kv, "seed", work)
    ours, theirs = kernel.fingerprints(indices), Hasher(kv, "seed").fingerprints(indices)
    return bool(kernel.pointers and work.working and all(map(torch.equal, ours, theirs)) and ours[0].all())


print(sum(map(agrees, caches)), "of", len(caches))
