"""One of two processes under DistributedDataParallel. Its gradients must be the mean of both halves of a batch."""

import copy
import os
import sys

import torch
from torch import distributed, nn

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", store=distributed.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 8192), nn.Tanh(), nn.Linear(8192, 64), nn.Tanh(), nn.Linear(64, 4))
whole, batch = copy.deepcopy(model), torch.randn(8, 64)
compiled = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="hlo")  # several buckets
for _ in range(2):
    compiled(batch.chunk(2)[rank]).square().mean().backward()
    whole(batch).square().mean().backward()
    torch.testing.assert_close([x.grad for x in model.parameters()], [x.grad for x in whole.parameters()])
assert "hlo.frontends.torch.launch" in sys.modules and "jax" not in sys.modules
distributed.destroy_process_group()
