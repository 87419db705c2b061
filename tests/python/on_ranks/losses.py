"""A small model, a batch with uneven masks, and losses of the two that are written as text."""

import pytest
import torch
import torch.nn.functional as F  # noqa: F401, N812 - the texts use it
from torch import nn

from tests.python.on_ranks.twins import WORLD

PIPELINE = {"microbatches": 4}
REPLICAS = {"microbatches": 2, "ddp": True, "partitions": max(WORLD.size() // 2, 1)}
both_layouts = pytest.mark.parametrize("config", [PIPELINE, REPLICAS], ids=["pipeline", "replicas"])
KEPT = torch.tensor([6, 6, 5, 1, 2, 1, 3, 1, 2, 1, 1, 4])
ROWS, LENGTH, WIDTH = 12, 6, 5


def make_batch(kept=KEPT, seed=0):
    draws = torch.Generator().manual_seed(seed)
    rows = len(kept)
    return {
        "x": torch.randn(rows, LENGTH, WIDTH, generator=draws, dtype=torch.float64),
        "y": torch.randint(WIDTH, (rows, LENGTH), generator=draws),
        "m": torch.arange(LENGTH) < kept.unsqueeze(1),
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(4))
        self.scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def forward(self, x, between=lambda x: x):
        x = between(self.layers[1](self.layers[0](x).tanh()).tanh())
        return self.layers[3](self.layers[2](x).tanh())


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, auxiliary):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones((), dtype=gradient.dtype)


def spelt(text):
    """`x` is the model's output, `l` each token's loss, `ce` its masked mean, and `e` an embedding of each row."""

    def loss(net, batch):
        class Names(dict):
            def __missing__(self, name):
                return self.setdefault(name, eval(DEFINITIONS[name], globals(), self))

        return eval(text, globals(), Names(batch, net=net, inputs=batch["x"], x=net(batch["x"])))

    return loss


DEFINITIONS = {
    "l": "F.cross_entropy(x.transpose(1, 2), y, reduction='none')",
    "ce": "F.cross_entropy(x.flatten(0, 1), y.masked_fill(~m, -100).flatten())",
    "mse": "F.mse_loss(x, inputs)",
    "e": "F.normalize(x[:, 0], dim=-1)",
    "k": "F.normalize(net(inputs.flip(1))[:, 0], dim=-1)",
}
