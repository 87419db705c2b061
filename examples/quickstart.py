import torch
from torch import nn

import pipewright as pw

world = pw.World.join()
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
model = pw.DistributedModel(world, net, microbatches=8)

torch.manual_seed(model.replica())  # the ranks of one pipeline need the same batches
for step in range(1, 101):
    x = torch.randn(64, 16)
    result = model.train_step((x, x.sum(1, True)), lambda part: nn.functional.mse_loss(net(part[0]), part[1]))
    model.update(optimizer)
    if world.rank() == 0 and step % 25 == 0:
        print(f"step {step}: loss {result.loss}")
