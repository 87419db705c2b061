"""Batches, optimizers, exceptions and Python's own ways around the dispatcher."""

import collections
import contextlib
import dataclasses
import threading
import time
import traceback
import types

import numpy
import pytest
import torch
import transformers
from torch import nn, optim

import pipewright as pw
from tests.python.on_ranks.twins import PIPELINE, REPLICAS, WORLD, Twins, assert_same, seeded, shared_folder, state_of


def mlp():
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(12, 12), nn.Tanh())))
    net.register_parameter("scale", nn.Parameter(torch.tensor(1.5)))
    return net.double()


def rows(seed=0):
    return torch.randn(6, 12, dtype=torch.double, generator=torch.Generator().manual_seed(seed))


def loss(net, x):
    return (net(x) * net.scale).square().mean()


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str = "text"


class Hooked:
    def __init__(self, x):
        self.x = x

    def slice(self, s):
        return Hooked(s(self.x))


class SageMaker:
    def __init__(self, x):
        self.x = x

    def smp_slice(self, num_mb, mb, axis):
        size = self.x.size(axis) // num_mb
        return SageMaker(self.x.narrow(axis, mb * size, size))


BATCHES = {
    "tuple": (lambda x: (x, None, 3, "a", torch.tensor(2)), lambda b: b[0]),
    "list": (lambda x: [[x]], lambda b: b[0][0]),
    "named tuple": (collections.namedtuple("Named", "x"), lambda b: b.x),
    "dataclass": (Frozen, lambda b: b.x),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["x"]),
    "encoding": (lambda x: transformers.BatchEncoding({"x": x}), lambda b: b.x),
    "hook": (Hooked, lambda b: b.x),
    "smp_slice": (SageMaker, lambda b: b.x),
    "axis and whole": (
        lambda x: {"x": pw.Axis(x.T, 1), "eye": pw.Whole(torch.eye(12).double())},
        lambda b: b["x"].T @ b["eye"],
    ),
    "microbatches": (lambda x: pw.Microbatches(x.split([1, 5])), lambda b: b),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_batches(kind):
    pack, unpack = BATCHES[kind]
    twins = Twins(mlp)
    result = twins.model.train_step(
        pack(rows()), lambda b: pw.StepOutput(loss(twins.spread, unpack(b)), tensors={"x": unpack(b)})
    )
    loss(twins.plain, rows()).backward()
    twins.assert_same_gradients()
    assert (len(result.each("x")), result.weight, result.done) == (2, 6, False)
    assert torch.equal(result.concat("x"), rows())


def test_what_cannot_be_sliced_or_used_is_refused():
    twins = Twins(mlp)
    for batch, step, message in [
        (
            {"a": [types.SimpleNamespace(x=rows())]},
            None,
            r"batch\['a'\]\[0\]: it is a SimpleNamespace that holds tensors",
        ),
        (SageMaker(rows()[:5]), None, "5 rows do not make 2"),
        ((rows(), rows().T), None, "one member has 6 rows"),
        (rows(), lambda x: {"loss": loss(twins.spread, x)}, "returned a dict"),
    ]:
        with pytest.raises(pw.Error, match=message):
            twins.model.train_step(batch, step)
    assert twins.model.train_step(None, None).done
    twins.step(rows(), loss)


def test_a_config_comes_from_text_a_mapping_or_keywords(tmp_path):
    expected = pw.parse_config(f"microbatches=3,ddp=true,report_dir={tmp_path}").to_string()
    assert pw.Config({"microbatches": 1, "ddp": True}, microbatches=3, report_dir=tmp_path).to_string() == expected
    assert pw.Config("microbatches=1,ddp=true", microbatches=3, report_dir=tmp_path).to_string() == expected
    with pytest.raises(pw.Error, match="Did you mean microbatches"):
        pw.Config(microbatchs=2)


OPTIMIZERS = {
    "AdamW": lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-4),
    "SGD": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.01, eps=1e-4),
    "NAdam": lambda parameters: optim.NAdam(parameters, 0.01, eps=1e-4),
    "Adafactor": lambda parameters: optim.Adafactor(parameters, 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_and_its_scheduler_go_on_after_resuming_under_another_layout(name):
    plain = seeded(mlp)
    theirs = OPTIMIZERS[name](plain.parameters())
    their_schedule = optim.lr_scheduler.ExponentialLR(theirs, 0.8)
    sharded = REPLICAS | {"shard_optimizer_state": name != "Adafactor"}
    with shared_folder() as folder:
        for start, config in enumerate([PIPELINE, sharded, PIPELINE | {"pipeline": "simple"}]):
            net = seeded(mlp)
            ours = OPTIMIZERS[name](net.parameters())
            our_schedule = optim.lr_scheduler.ExponentialLR(ours, 0.8)
            model = pw.DistributedModel(WORLD, net, config)
            resumed = model.resume(folder, [ours])
            assert resumed is None if start == 0 else set(resumed.user_data) == {f"é{start - 1}"}
            for step in range(2):
                model.train_step(model.replica_slice()(rows(step)), lambda x, net=net: loss(net, x))
                model.prepare(rows(), lambda x, net=net: loss(net, x), ours)
                assert model.update(ours)
                our_schedule.step()
                loss(plain, rows(step)).backward()
                theirs.step()
                theirs.zero_grad()
                their_schedule.step()
            assert_same(model.gather_state(), state_of(plain), 1e-7)
            model.save_checkpoint(folder, ours, user_data=f"é{start}")


def test_optimizers_that_cannot_work_are_named():
    twins = Twins(mlp, REPLICAS, shard_optimizer_state=True)
    twins.step(rows(), loss)
    for kind in (optim.LBFGS, optim.Adafactor):
        with pytest.raises(pw.Error, match=kind.__name__):
            twins.model.update(kind(twins.spread.parameters()))


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_keeps_its_type_and_traceback_and_the_job_goes_on(kind):
    def faulty_step(x):
        if WORLD.rank() == 1:
            raise kind("no ink")
        return loss(twins.spread, x)

    twins = Twins(mlp)
    with pytest.raises(kind if WORLD.rank() == 1 else pw.Error, match=f"rank 1: .*{kind.__name__}: no ink") as caught:
        twins.model.train_step(rows(), faulty_step)
    assert WORLD.rank() != 1 or traceback.extract_tb(caught.tb)[-1].name == "faulty_step"
    twins.step(rows(), loss)


def test_an_autograd_function():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.save_for_backward(x)
            context.factor = factor
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return -context.factor * gradient * context.saved_tensors[0].cos(), None

    Twins(mlp).step(rows(), lambda net, x: net[4:](Reverse.apply(net[:4](x), 3)).square().mean())


def test_tolist_numpy_printing_and_data_see_real_values():
    def reading_loss(net, x):
        h = net[:4](x)
        seen.append((h.tolist(), h.detach().numpy().tolist(), repr(h.detach())))
        return net[4:](h * h.data).square().mean()

    seen = []
    with pytest.warns(match="reads an activation") if WORLD.rank() == 0 else contextlib.nullcontext():
        Twins(mlp, {}).step(rows(), reading_loss)
    torch.testing.assert_close(seen[0][:2], seen[1][:2])
    assert seen[0][2] == seen[1][2]
    assert "tolist" not in vars(torch.Tensor)


def test_new_tensor_works_in_a_step_and_in_deferred():
    Twins(mlp).step(
        rows(), lambda net, x: (net(x) * net(x).new_tensor([2.0]) + net.scale.new(1).fill_(1)).square().mean()
    )

    def make():
        net = nn.Linear(200, 200)
        nn.init.trunc_normal_(net.weight, a=-1, b=1)
        return net

    assert_same(pw.DistributedModel(WORLD, seeded(lambda: pw.deferred(make))).gather_state(), state_of(seeded(make)), 0)


def test_a_tensor_that_was_replaced_is_not_saved_stale():
    twins = Twins(mlp)
    twins.spread[2].weight = twins.spread[0].weight
    with pytest.raises(pw.Error, match=r"'2\.weight' is another tensor"):
        twins.model.gather_state()


def test_groups_resume_with_their_own_options_or_not_at_all():
    def optimizer(order, **options):
        return optim.AdamW([{"params": list(twins.spread[layer].parameters()), **options} for layer in order])

    twins = Twins(mlp)
    saved = optimizer((0, 2), lr=numpy.float32(0.25), table={1: 2})
    twins.step(rows(), loss)
    twins.model.update(saved)
    with shared_folder() as folder:
        with pytest.raises(RuntimeError, match="keeps a set"):
            twins.model.save_checkpoint(folder, optimizer((0,), odd={1}))
        with pytest.raises(pw.Error, match="user_data is a dict"):
            twins.model.save_checkpoint(folder, saved, user_data={"step": 1})
        twins.model.save_checkpoint(folder, saved)
        with pytest.raises(pw.Error, match="Make the same groups"):
            twins.model.resume(folder, optimizer((2, 0)))
        twins.model.resume(folder, resumed := optimizer((0, 2)))
    assert (resumed.param_groups[1]["lr"], resumed.param_groups[1]["table"]) == (0.25, {1: 2})


def test_the_gil_is_released_while_a_rank_waits():
    """Rank 1 comes to the step only after another thread of rank 0 has seen rank 0 enter it."""
    twins = Twins(mlp, timeout_seconds=30)
    with shared_folder() as folder:
        if WORLD.rank() == 0:
            threading.Timer(0.5, (folder / "go").touch).start()
        deadline = time.monotonic() + 20
        while WORLD.rank() == 1 and not (folder / "go").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        twins.step(rows(), loss)
