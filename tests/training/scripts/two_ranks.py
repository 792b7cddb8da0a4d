"""Run by torchrun: records one step of each rank, and then fits in several ways."""

import os
import sys
import time
from pathlib import Path

import torch
from common import FLOW, LINE, QUIET, SPHERE
from networks import MLP, two_caps
from safetensors.torch import save_file
from torch.utils.data import DataLoader, DistributedSampler

import manifold_fm as mfm

folder, rank, seen = Path(sys.argv[1]), int(os.environ["RANK"]), {}


class Watched(mfm.GeodesicPath):
    def sample(self, x0, x1, t):
        seen.update(x0=x0.clone(), x1=x1.clone(), t=t.clone())
        return super().sample(x0, x1, t)


torch.manual_seed(9)
data, normal = two_caps(200)[0], torch.randn(400, 1)
torch.manual_seed(rank)  # The ranks start from different weights, and must take the first's.
flow = mfm.Flow(SPHERE, MLP(3))
sgd = torch.optim.SGD(flow.parameters(), 1.0)
mfm.Trainer(flow, Watched(SPHERE), batch_size=64, optimizer=sgd).fit(data, steps=1)
save_file(seen | flow.field.state_dict(), folder / f"step{rank}")

time.sleep(rank / 2)  # Their clocks differ, and they must stop together all the same.
flow = mfm.fit(data, SPHERE, max_seconds=3, keep="flow", checkpoint=folder / f"checkpoint{rank}")
flow.save(folder / f"model{rank}")

# Without shuffling, each rank's shard holds one class alone.
rows = [(normal[i] + 50 * (i % 2), ("low", "high")[i % 2]) for i in range(400)]
for shuffle in (False, True):
    sampler = DistributedSampler(rows, shuffle=shuffle)
    flow = mfm.fit(DataLoader(rows, 50, sampler=sampler), LINE, steps=60, **FLOW)
    flow.save(folder / f"shards{shuffle}{rank}")
    assert sampler.epoch > 0

# The same with a table, whose labels each rank would code in its own way.
rows = [(x, {"side": side, "noise": float(normal[i - 1])}) for i, (x, side) in enumerate(rows)]
loader = DataLoader(rows, 50, sampler=DistributedSampler(rows, shuffle=False))
mfm.fit(loader, LINE, steps=300, keep="mixture", **QUIET).save(folder / f"table{rank}")

chains = [normal[i : i + 2 + i % 3] for i in range(0, 390, 5)]
mfm.fit(chains, mfm.Chain(LINE), steps=10, **QUIET).save(folder / f"chain{rank}")

if rank == 0:
    mfm.fit(data, SPHERE, steps=2, distributed=False, **QUIET).save(folder / "alone")
torch.distributed.barrier()
