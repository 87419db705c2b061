"""What training scripts do beside the step: hooks, kept activations, averages of weights and norms."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipewright as pw
from tests.python.on_ranks.twins import (
    PIPELINE,
    REPLICAS,
    WORLD,
    Twins,
    assert_same,
    expect_warnings,
    seeded,
    shared_folder,
    state_of,
)

TWO_WAYS = {"ddp": True, "partitions": WORLD.size() // 2, "microbatches": 2}
SPLIT = {"tensor_parallel_degree": 2, "microbatches": 2}
LAYOUTS = [
    PIPELINE,
    PIPELINE | {"recompute": "always"},
    REPLICAS,
    SPLIT,
    TWO_WAYS | {"sharded_data_parallel_degree": 2},
    TWO_WAYS | {"shard_optimizer_state": True},
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def mlp():
    blocks = (nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(4))
    return nn.Sequential(*blocks).double()


def batch(seed=0, rows=8):
    draws = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(rows, 16, generator=draws).double(), "y": torch.randint(16, (rows,), generator=draws)}


def loss(net, rows):
    return functional.cross_entropy(net(rows["x"]), rows["y"])


def clipped(gradient):
    return gradient.clamp(-1e-3, 1e-3)


@each_layout
def test_a_hook_changes_an_activations_gradient_for_all_its_uses(layout):
    def hooked(net, rows):
        hidden = net[:2](rows["x"])
        logits = net[2:](hidden) + hidden
        hidden.register_hook(clipped)
        hidden.register_hook(lambda gradient: -3 * gradient)
        hidden.register_hook(lambda gradient: gradient * 0).remove()
        return functional.cross_entropy(logits.add_(hidden.mul(2)), rows["y"])

    with expect_warnings():
        Twins(mlp, layout).step(batch(), hooked)


def test_a_hook_sees_the_final_gradient_of_accumulated_batches():
    def hooked(net, rows):
        hidden = net[:2](rows["x"])
        hidden.register_hook(clipped)
        return functional.cross_entropy(net[2:](hidden), rows["y"])

    twins = Twins(mlp)
    for half in range(2):
        rows = pw.slice_batch(batch(), pw.Slice(half, 2))
        twins.model.train_step(rows, lambda part: hooked(twins.spread, part), accumulate=half == 0)
    hooked(twins.plain, batch()).backward()
    twins.assert_same_gradients()


def test_a_hook_that_logs_runs_once_for_each_microbatch_on_one_rank():
    twins, seen = Twins(mlp), {}

    def log(module, _, output):
        output.register_hook(lambda gradient: seen.setdefault(module, []).append(gradient.square().sum().item()))

    for net in (twins.plain, twins.spread):
        net[1].register_forward_hook(log)
    twins.step(batch(), loss)
    own = WORLD.all_gather(" ".join(map(repr, seen.get(twins.spread[1], []))))
    (logged,) = [[float(word) for word in text.split()] for text in own if text]
    assert len(logged) == 2
    assert sum(logged) == pytest.approx(seen[twins.plain[1]][0], rel=1e-9)


@pytest.mark.parametrize(
    "hook",
    [
        lambda gradient: gradient / gradient.norm(),
        lambda gradient: gradient.div_(gradient.norm()),
        functools.partial(lambda gradient, least: gradient / (gradient.norm() + least), least=1),
    ],
)
def test_a_hook_that_may_mix_rows_is_warned_of(hook, recwarn):
    def hooked(rows):
        hidden = twins.spread[:1](rows["x"])
        hidden.register_hook(hook)
        return functional.cross_entropy(twins.spread[1:](hidden), rows["y"])

    twins = Twins(mlp)
    twins.model.train_step(batch(), hooked)
    assert "linalg_vector_norm" in "".join(WORLD.all_gather("".join(str(one.message) for one in recwarn)))


def test_a_hook_on_a_value_without_rows_is_warned_of():
    def hooked(rows):
        shift = twins.spread[0][2].bias * 2
        shift.register_hook(clipped)
        return functional.cross_entropy(twins.spread(rows["x"]) + shift, rows["y"])

    twins = Twins(mlp)
    with expect_warnings("has a hook, and is the same for all rows"):
        twins.model.train_step(batch(), hooked)


@each_layout
def test_a_hook_may_use_its_own_activation(layout):
    def hooked(net, rows):
        hidden = net[:2](rows["x"])
        hidden.register_hook(lambda gradient: gradient * (hidden > 0))
        return functional.cross_entropy(net[2:](hidden), rows["y"])

    Twins(mlp, layout).step(batch(), hooked)


def test_a_hook_that_no_microbatch_reaches_is_refused():
    def hooked(net, rows):
        total = loss(net, rows)
        total.register_hook(clipped)
        return total.sqrt()

    twins = Twins(mlp)
    with pytest.raises(pw.Error, match=r"has a hook, but comes after.*torch\.autograd\.Function"):
        twins.step(batch(), hooked)
    twins.step(batch(), loss)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("layout", [PIPELINE, SPLIT], ids=str)
def test_backward_hooks_of_modules_see_both_sides_across_any_cut(layout):
    def nested():
        flat = mlp()
        return nn.Sequential(flat[0], nn.Sequential(*flat[1:]))

    def damp(_, inputs, outputs):
        return None if inputs[0] is None else (clipped(inputs[0]) + outputs[0][:, :1],)

    twins = Twins(nested, layout)
    for net in (twins.plain, twins.spread):
        for module in net.modules():
            module.register_full_backward_hook(damp)
        net[1][1].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))
    twins.step(batch(), loss)


@each_layout
def test_hooks_on_parameters_see_the_whole_gradient_once(layout):
    twins, calls = Twins(mlp, layout), []
    for net in (twins.plain, twins.spread):
        for parameter in net.parameters():
            parameter.register_hook(lambda gradient: gradient.tril() / gradient.norm() if gradient.dim() > 1 else None)
        net[3][2].bias.register_post_accumulate_grad_hook(lambda bias: calls.append(bias.grad.mul_(2)))
    twins.step(batch(), loss)
    twins.step(batch(1), loss)
    assert len(calls) == (4 if "3.2.bias" in twins.model.local_parameters() else 2)


@each_layout
def test_what_a_forward_hook_keeps_is_real_after_the_step(layout):
    twins, kept = Twins(mlp, layout), {}

    def keep(module, _, output):
        kept.setdefault(module, []).append((output, output.data[:, 1:3], output.detach().square().sum()))

    for net in (twins.plain, twins.spread):
        net[1].register_forward_hook(keep)
    twins.step(batch(), loss)
    ((whole, *_),), parts = kept[twins.plain[1]], list(zip(*kept[twins.spread[1]], strict=True))
    own = twins.model.replica_slice()(whole.detach())
    torch.testing.assert_close(torch.cat(parts[0]), own)
    torch.testing.assert_close(torch.cat(parts[1]), own[:, 1:3])
    torch.testing.assert_close(sum(parts[2]), own.square().sum())
    assert not parts[0][0].requires_grad
    assert parts[0][0].numpy().shape == parts[0][0].data.shape


def test_a_kept_view_has_what_was_written_to_it_later():
    twins, kept = Twins(mlp, {}), []

    def keeping(net, rows):
        logits = net(rows["x"])
        kept.append(logits.t()[2:5])
        return functional.cross_entropy(logits.mul_(3), rows["y"])

    twins.step(batch(), keeping)
    torch.testing.assert_close(kept[0], kept[1].detach())


def test_a_tensor_that_an_activation_was_written_into_is_real_after_the_step():
    twins = Twins(mlp, {})
    totals = {net: torch.ones(3, 16).double() for net in (twins.plain, twins.spread)}

    def summing(net, rows):
        logits = net(rows["x"])
        totals[net][1] += logits.detach().sum(0)
        return functional.cross_entropy(logits, rows["y"])

    for step in range(2):
        twins.step(batch(step), summing)
    torch.testing.assert_close(totals[twins.spread], totals[twins.plain])


def test_one_rank_alone_may_keep_an_activation():
    twins, kept = Twins(mlp), []
    if WORLD.rank() == 0:
        twins.spread[3].register_forward_hook(lambda _, __, output: kept.append(output))
    twins.step(batch(), loss)
    assert len(kept) == (2 if WORLD.rank() == 0 else 0)
    assert all(torch.allclose(a, b) for a, b in zip(kept, twins.plain(batch()["x"]).chunk(2), strict=False))


def test_an_attribute_has_the_last_microbatchs_value_after_a_call_on_the_whole_batch():
    twins, calls = Twins(mlp), []

    def doubtful(net, rows):
        calls.append(len(rows["x"]))
        net.last = net(rows["x"])
        return net.last.square().sum() / len(rows["x"])

    twins.step(batch(), doubtful)
    assert calls == [4, 4, 8, 8]
    torch.testing.assert_close(twins.spread.last, twins.plain.last[4:].detach())


def test_garbage_is_not_kept():
    def littering(rows):
        cycle = [twins.spread(rows["x"])]
        cycle.append(cycle)
        return functional.cross_entropy(cycle[0], rows["y"])

    with shared_folder() as folder:
        twins = Twins(mlp, report_dir=str(folder))
        twins.model.train_step(batch(), littering)
        WORLD.barrier()
        graphs = [file.read_text() for file in folder.glob("*.txt") if "loss %" in file.read_text()]
        assert graphs
        assert not any("(kept)" in graph for graph in graphs)
    assert gc.isenabled()


def test_run_returns_any_object():
    twins = Twins(mlp)
    twins.step(batch(), loss)
    name, (logits,) = twins.model.run(lambda: ("logits", [twins.spread(batch()["x"])]))
    assert name == "logits"
    torch.testing.assert_close(logits, twins.plain(batch()["x"]).detach())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(4, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 16)
        self.hidden = None

    def forward(self, x):
        outputs, hidden = self.lstm(self.first(x.view(-1, 4, 4)), self.hidden)
        self.hidden = tuple(one.detach() for one in hidden)
        return self.last(outputs[:, -1])


def test_hidden_state_is_carried_on_each_replica():
    twins = Twins(lambda: Recurrent().double(), REPLICAS, microbatches=1)
    for step in range(3):
        twins.step(batch(step), lambda net, rows: loss(net, rows) / 2)
    with pytest.raises(RuntimeError, match=r"microbatches=1, or return it in StepOutput\.tensors"):
        Twins(lambda: Recurrent().double()).step(batch(), loss)


@each_layout
def test_norms_are_those_of_whole_tensors(layout):
    twins = Twins(mlp, layout)
    for net in (twins.plain, twins.spread):
        net[0][0].bias.requires_grad_(False)
    twins.step(batch(), loss)
    parameters = dict(twins.plain.named_parameters())
    assert twins.model.parameter_norms() == pytest.approx({name: p.norm().item() for name, p in parameters.items()})
    gradients = {name: p.grad.norm().item() for name, p in parameters.items() if p.grad is not None}
    assert twins.model.gradient_norms() == pytest.approx(gradients)


@each_layout
def test_an_average_of_the_weights_follows_pytorchs_through_a_checkpoint(layout):
    plain = seeded(mlp)
    stock = torch.optim.swa_utils.AveragedModel(plain, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    plain_optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    with shared_folder() as folder:
        for steps, config in ((range(2), layout), (range(2, 4), layout), (range(4, 6), PIPELINE)):
            twins = Twins(mlp, config)
            optimizer, average = torch.optim.SGD(twins.spread.parameters(), 0.5), pw.WeightAverage(twins.model, 0.7)
            twins.model.resume(folder, [optimizer, average])
            for step in steps:
                rows = pw.slice_batch(batch(step), twins.model.replica_slice())
                twins.model.train_step(rows, lambda part, net=twins.spread: loss(net, part))
                twins.model.update(optimizer)
                average.update()
                loss(plain, batch(step)).backward()
                plain_optimizer.step()
                plain_optimizer.zero_grad()
                stock.update_parameters(plain)
            with average.applied():
                assert_same(twins.model.gather_state(), state_of(stock.module))
                result = twins.model.eval_step(batch(), lambda part, net=twins.spread: loss(net, part))
                assert result.loss == pytest.approx(loss(stock.module, batch()).item())
            assert_same(twins.model.gather_state(), state_of(plain))
            twins.model.save_checkpoint(folder, [optimizer, average])


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, y: functional.cross_entropy(logits, y.where(y > 4, -100)),
        lambda logits, y: functional.cross_entropy(logits, y).sqrt() + logits.square().sum() / (1 + y.sum().item()),
        lambda logits, _: functional.cross_entropy(logits @ logits.T, torch.arange(len(logits))),
    ],
)
def test_under_replica_scope_each_batch_has_its_own_loss(finish, accumulated):
    twins = Twins(mlp, REPLICAS, loss_scope="replica")
    replicas = twins.model.replicas()
    with expect_warnings():
        for call in range(accumulated):
            batches = [batch(call * replicas + i, rows=6 + 2 * i + call) for i in range(replicas)]
            result = twins.model.train_step(
                batches[twins.model.replica()],
                lambda rows: finish(twins.spread(rows["x"]), rows["y"]),
                accumulate=call + 1 < accumulated,
            )
            expected = sum(finish(twins.plain(rows["x"]), rows["y"]) for rows in batches) / replicas
            (expected / accumulated).backward()
            assert result.loss == pytest.approx(expected.item())
    twins.assert_same_gradients()


def test_messages_use_pythons_names():
    twins, kept = Twins(mlp), []
    with pytest.raises(pw.Error, match=r"torch\.no_grad\(\)"):
        twins.model.train_step(batch(), lambda rows: loss(twins.spread, rows).detach())
    twins.model.prepare(batch(), lambda rows: kept.append(loss(twins.spread, rows)) or kept[-1])
    with pytest.raises(RuntimeError, match=r"StepOutput\.tensors"):
        kept[0].sum()
