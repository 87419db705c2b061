"""Any optimizer goes on after a checkpoint as if it had never stopped."""

import contextlib
import os

import pytest
import torch
from torch import nn, optim

import pipewright as pw
from tests.jobs import ROOT
from tests.python.on_ranks.optimizers import (
    Adaptive,
    Counting,
    Forgetful,
    Nested,
    Opaque,
    Sharing,
    WideMomentum,
    Wrapper,
)
from tests.python.on_ranks.twins import PIPELINE, REPLICAS, WORLD, assert_same, shared_folder, state_of


def wave(shape, phase, dtype):
    """Nothing here is drawn, so no change to PyTorch's generator can matter to the fixtures."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.double) * 1.7 + phase).sin().view(shape).to(dtype)


class Start:
    """One start of a program. Without a config it is plain PyTorch."""

    def __init__(self, make_optimizer, config=None, dtype=torch.double, width=6):
        self.net = nn.Sequential(*(nn.Linear(width, width, dtype=dtype) for _ in range(4)))
        for phase, parameter in enumerate(self.net.parameters()):
            parameter.detach().copy_(wave(parameter.shape, phase, dtype) / 2)
        self.optimizer = make_optimizer(self.net.parameters())
        self.model = None if config is None else pw.DistributedModel(WORLD, self.net, config)
        self.batch = lambda step: wave((8, width), step, dtype)

    def loss(self, x):
        return (self.net(x).tanh() - x).square().mean()

    def train(self, steps):
        for step in steps:
            if self.model is None:
                self.loss(self.batch(step)).backward()
                self.optimizer.step()
                self.net.zero_grad()
            else:
                self.model.train_step(self.model.replica_slice()(self.batch(step)), self.loss)
                self.model.update(self.optimizer)
        return state_of(self.net) if self.model is None else self.model.gather_state()


@pytest.mark.parametrize("kind", [WideMomentum, Nested, Wrapper, Counting, Forgetful, Sharing])
def test_state_of_any_form_follows_its_parameters_into_any_layout(kind):
    plain = Start(kind)
    with shared_folder() as folder:
        for number, config in enumerate([PIPELINE, PIPELINE, REPLICAS, PIPELINE | {"pipeline": "simple"}]):
            start = Start(kind, config)
            group = start.optimizer.param_groups[0]
            start.model.resume(folder, start.optimizer)
            assert start.optimizer.param_groups[0] is group
            steps = range(2 * number, 2 * number + 2)
            assert_same(start.train(steps), plain.train(steps), 1e-6)
            start.model.save_checkpoint(folder, start.optimizer, background=number % 2 == 0)
        start.model.wait_for_checkpoint()


@pytest.mark.parametrize("kind", [Nested, Wrapper, Opaque, Forgetful, Sharing])
def test_state_of_any_form_moves_with_a_new_plan(kind):
    start, plain = Start(kind, PIPELINE), Start(kind)
    start.train(range(2))
    before = start.model.plan().partitions_of("0.weight")
    rate = start.optimizer.param_groups[0]["lr"]
    start.model.prepare(start.batch(0), lambda x: start.net[::-1](x).sum(), start.optimizer)
    assert start.optimizer.param_groups[0]["lr"] is rate
    assert start.model.plan().partitions_of("0.weight") != before
    assert_same(start.train(range(2, 4)), plain.train(range(4)), 1e-6)


@pytest.mark.parametrize("kind", [WideMomentum, Wrapper])
def test_a_new_plan_cannot_leave_resumed_state_behind(kind):
    first, second = Start(kind, PIPELINE), Start(kind, PIPELINE)
    first.train(range(1))
    with shared_folder() as folder:
        first.model.save_checkpoint(folder, first.optimizer)
        second.model.resume(folder, second.optimizer)
    with pytest.raises(pw.Error, match="would be left behind"):
        second.model.prepare(second.batch(0), second.loss)


def test_fp32_momentum_for_bf16_parameters_is_stored_as_tensors_and_loses_no_bit():
    whole, second = (Start(WideMomentum, PIPELINE, torch.bfloat16, 64) for _ in range(2))
    whole.train(range(2))
    with shared_folder() as folder:
        whole.model.save_checkpoint(folder, whole.optimizer)
        assert (folder / "checkpoint-000001/manifest.pb").stat().st_size < 30_000
        second.model.resume(folder, second.optimizer)
    torch.testing.assert_close(*(start.optimizer.state_dict()["state"] for start in (second, whole)), rtol=0, atol=0)
    assert_same(second.train(range(2, 4)), whole.train(range(2, 4)), 0)


@pytest.mark.parametrize("kind", [Adaptive, Opaque])
def test_what_differs_between_partitions_goes_back_to_each_and_is_named_under_another_layout(kind):
    whole, second, other = Start(kind, PIPELINE), Start(kind, PIPELINE), Start(kind, REPLICAS)
    whole.train(range(2))
    with shared_folder() as folder:
        whole.model.save_checkpoint(folder, whole.optimizer)
        second.model.resume(folder, second.optimizer)
        assert_same(second.train(range(2, 4)), whole.train(range(2, 4)), 0)
        warned = pytest.warns(match="differ between partitions") if WORLD.rank() == 0 else contextlib.nullcontext()
        with warned if kind is Adaptive else pytest.raises(pw.Error, match="differ between partitions"):
            other.model.resume(folder, other.optimizer)


FIXTURES = {
    "1-python": lambda parameters: optim.Adafactor(parameters, 0.01),
    "2-python": Nested,
}


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.parametrize("config", [PIPELINE, REPLICAS], ids=["pipeline", "replicas"])
def test_each_format_opens(name, config):
    """PIPEWRIGHT_WRITE_FIXTURE=NAME writes that one first, in the current format."""
    folder = ROOT / "tests/formats" / name
    if os.environ.get("PIPEWRIGHT_WRITE_FIXTURE") == name and config is PIPELINE:
        first = Start(FIXTURES[name], config)
        first.train(range(2))
        first.model.save_checkpoint(folder, first.optimizer)
    start = Start(FIXTURES[name], config)
    assert start.model.resume(folder, start.optimizer)
    assert_same(start.train(range(2, 4)), Start(FIXTURES[name]).train(range(4)), 1e-6)


def test_the_first_format_opens_whatever_form_a_state_dict_has():
    class Adafactor(optim.Adafactor):
        def state_dict(self):
            return {"base": super().state_dict()}

    start = Start(lambda parameters: Adafactor(parameters, 0.5), PIPELINE)
    start.model.resume(ROOT / "tests/formats/1-python", start.optimizer)
    assert_same(start.train(range(2, 4)), Start(FIXTURES["1-python"]).train(range(4)), 1e-6)
