"""Optimizers and loops over gradients, which see one partition each."""

import pytest
import torch
from torch import nn

import pipewright as pw
from tests.python.on_ranks.losses import (
    PIPELINE,
    WIDTH,
    Net,
    both_layouts,
    make_batch,
    spelt,
)
from tests.python.on_ranks.twins import WORLD, Twins, assert_same, expect_warnings, state_of


class GloballyClipped(torch.optim.SGD):
    def step(self):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(gradient.norm().item() ** 2 for gradient in gradients) ** 0.5
        for gradient in gradients:
            gradient /= max(norm, 1)
        super().step()


@pytest.mark.parametrize(
    ("make", "texts"),
    [
        (GloballyClipped, ["GloballyClipped", "partitions=1"]),
        (torch.optim.Adafactor, []),
        (type("Subclass", (torch.optim.AdamW,), {}), []),
    ],
)
def test_an_optimizer_that_looks_across_parameters_is_warned_of(make, texts):
    twins = Twins(Net, PIPELINE)
    optimizer = make(twins.spread.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    with expect_warnings(*texts):
        for _ in range(2):
            twins.model.train_step(make_batch(), lambda b: spelt("ce")(twins.spread, b))
            twins.model.update(optimizer)
            scheduler.step()


@both_layouts
def test_sparse_embeddings_with_sparse_adam(config):
    def make():
        return nn.Sequential(nn.Embedding(20, WIDTH, 1, sparse=True), *Net().layers).double()

    twins = Twins(make, config)
    ours, theirs = (
        [torch.optim.SparseAdam(n[0].parameters(), 0.1), torch.optim.SGD(n[1:].parameters(), 0.1)]
        for n in (twins.spread, twins.plain)
    )
    for step in range(3):
        # Rows that are looked up only under the mask have a gradient of zero, and still move.
        batch = make_batch(seed=step)
        batch["y"] = torch.where(batch["m"] == (step != 1), batch["y"] + 3 * (step // 2), 19)
        twins.model.train_step(
            pw.slice_batch(batch, twins.model.replica_slice()), lambda b: twins.spread(b["y"])[b["m"]].square().mean()
        )
        twins.plain(batch["y"])[batch["m"]].square().mean().backward()
        for own, other in zip(ours, theirs, strict=True):
            twins.model.update(own)
            other.step()
            other.zero_grad()
    assert_same(twins.model.gather_state(), state_of(twins.plain))


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (lambda model, net: nn.utils.clip_grad_norm_(net.parameters(), 1e9), ["model.clip_grad_norm"]),
        (lambda model, net: sum(p.grad.norm() ** 2 for p in net.parameters() if p.grad is not None), ["another rank"]),
        (lambda model, net: WORLD.rank() > 0 and [p.grad for p in net.parameters()], ["another rank"]),
        (lambda model, net: [p.grad for p in model.local_parameters().values()], []),
        (lambda model, net: (model.clip_grad_norm(1), net.zero_grad()), []),
        (lambda model, net: nn.utils.clip_grad_value_(net.parameters(), 1), []),
    ],
)
def test_reading_gradients_through_the_module_is_never_silently_partial(read, texts):
    twins = Twins(Net, PIPELINE)
    optimizer = torch.optim.SGD(twins.spread.parameters(), 0.01)
    with expect_warnings(*texts):
        for _ in range(3):
            twins.model.train_step(make_batch(), lambda b: spelt("ce")(twins.spread, b))
            read(twins.model, twins.spread)
            twins.model.update(optimizer)
            assert all(p.grad is None for p in twins.spread.parameters())
