"""A user's training function, for the tests to start in various ways."""

import sys

import torch

import pipewright as pw


def train(steps=3, fails_on=None):
    world = pw.World.join()
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    model = pw.DistributedModel(world, net, microbatches=4)
    for step in range(steps):
        loss = model.train_step(torch.randn(8, 8), lambda x: net(x).square().mean()).loss
        model.update(optimizer)
        if world.rank() == fails_on:
            raise LookupError("the logger is out of ink")
        if world.rank() == 0 and step < 3:
            print(f"step {step} loss {loss}", flush=True)
    return loss


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
