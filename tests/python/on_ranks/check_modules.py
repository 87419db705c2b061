"""Stock layers whose kernels differ from their meta kernels, and models that change."""

import pytest
import torch
from torch import nn

import pipewright as pw
from tests.python.on_ranks.architectures import REQUIRED
from tests.python.on_ranks.twins import WORLD, Twins, seeded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("mode", "weighted"), [("mean", False), ("max", False), ("sum", False), ("sum", True)])
def test_embedding_bag(mode, weighted, dtype):
    def make():
        return nn.Sequential(nn.EmbeddingBag(10, 4, mode=mode), *(nn.Linear(4, 4) for _ in range(3))).to(dtype)

    def loss(net, batch):
        return net[1:](net[0](batch[0], per_sample_weights=batch[1] if weighted else None)).square().mean()

    batch = seeded(lambda: (torch.randint(10, (3, 5)), torch.rand(3, 5, dtype=dtype)))
    Twins(make).step(batch, loss, 1e-5)


def test_a_norm_whose_statistics_are_empty_on_the_cpu():
    def loss(net, x):
        mean, variance = torch.zeros(4).double(), torch.ones(4).double()
        return net[1:](torch.native_batch_norm(net[0](x), None, None, mean, variance, False, 0.1, 1e-5)[0]).mean()

    twins = Twins(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).double())
    twins.step(seeded(lambda: torch.randn(4, 4).double()), loss)


def test_resize_token_embeddings_after_the_first_step_is_refused_before_anything_moves():
    make, batch = REQUIRED["gpt2"]
    net = seeded(make)
    model = pw.DistributedModel(WORLD, net, ddp=True, partitions=1)
    model.train_step(batch(), lambda part: net(**part).loss)
    net.resize_token_embeddings(net.config.vocab_size + 3)
    with pytest.raises(pw.Error, match=r"wte\.weight' was .* before the first step"):
        model.train_step(batch(), lambda part: net(**part).loss)
    WORLD.barrier()
