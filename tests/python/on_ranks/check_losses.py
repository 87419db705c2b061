"""Losses of every kind against the whole batch's, and the warnings where that cannot be had."""

import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
import transformers as hf
from torch import nn

import pipewright as pw
from tests.python.on_ranks.architectures import TEXT, VOCABULARY
from tests.python.on_ranks.losses import (
    KEPT,
    LENGTH,
    PIPELINE,
    REPLICAS,
    ROWS,
    WIDTH,
    Net,
    both_layouts,
    make_batch,
    spelt,
)
from tests.python.on_ranks.twins import WORLD, Twins, assert_same, expect_warnings, state_of

LINEAR = [
    "0.5 * x.sum()",
    "F.mse_loss(x, inputs, reduction='sum') - 0.5 * (1 + x - x.exp()).sum()",
    "x.sum() / 32",
    "x.sum() / 3",
    "x.square().sum() / x.size(0)",
    "x.square().mean() * len(x)",
    "(x.square() / x.size(0)).sum()",
    "ce + 0.01 * x.abs().sum()",
    "ce + 0.1 * net.layers[0].bias.norm() + net.scale",
    "ce.nan_to_num()",
    "ce.unsqueeze(0).mean()",
    "(l * m).sum() * (1 / m.sum().double())",
    "(l * m).mean() / m.double().mean()",
    "(l * m).sum() / m.sum().clamp(min=1)",
    "(l * m).sum() / max(m.sum().item(), 1)",
    "(l * (m.double() / m.sum())).sum()",
    "x[m].square().sum(-1).mean()",
    "x[torch.arange(len(x)), (m.sum(1) - 1).clamp(min=0)].square().mean()",
    "F.mse_loss(net(inputs, lambda h: Inject.apply(h, h.square().mean())), inputs)",
]
OF_SUMS = [
    "mse.sqrt()",
    "x.norm()",
    "x[m].std() + x.var((0, 1), correction=0, keepdim=True).sum()",
    "1 - (2 * (x.sigmoid() * m[..., None]).sum() + 1) / (x.sigmoid().sum() + m.sum() + 1)",
    "(x.softmax(-1).mean((0, 1)) * F.one_hot(x.argmax(-1), WIDTH).double().mean((0, 1))).sum()",
    "l.flatten().logsumexp(0) + l.max()",
    "ce * (-net.scale).exp() + net.scale",
    "F.mse_loss(net(inputs, lambda h: Inject.apply(h, h.mean((0, 1)).square().sum())), inputs)",
    "x.new_zeros(WIDTH).index_add(0, y.flatten(), l.flatten()).square().sum()",
]
MIXING = [
    "F.cross_entropy(e @ k.T * net.scale.exp(), torch.arange(len(e)))",
    "-F.logsigmoid(torch.sub(*(l * m).sum(1).chunk(2))).mean()",
    "l.flatten().topk(l.numel() // 3).values.mean()",
    "(x[m] - x[m].mean(0)).abs().mean()",
    "x[::2].mean()",
    "F.huber_loss(x, inputs, delta=inputs.abs().median().item())",
    "F.cross_entropy(x.flatten(0, 1), y.flatten(), 1 / y.flatten().bincount(minlength=WIDTH).double())",
    "(l * l[y.sum(1).argsort(stable=True)]).mean()",
    "l[l > l.mean()].mean()",
    "l[inputs[..., 0] > inputs.mean()].mean()",
    "(l.sum(1) * (lambda a: (a - a.mean()) / a.std())(inputs.sum((1, 2)))).mean()",
]


@both_layouts
@pytest.mark.parametrize("text", LINEAR + OF_SUMS)
def test_functions_of_sums_are_exact(text, config):
    with expect_warnings():
        twins = Twins(Net, config)
        twins.step(make_batch(), spelt(text))
    assert ("needs all forwards first" in str(twins.model.plan())) == (text in OF_SUMS)


@pytest.mark.parametrize("text", LINEAR + OF_SUMS)
def test_they_are_exact_over_accumulated_batches_of_one_microbatch_and_without_labels(text):
    batches = [make_batch(torch.tensor(kept), len(kept)) for kept in ([0, 0, 0, 0], [6, 1, 2, 3, 4], [0, 2])]
    twins = Twins(Net, REPLICAS, microbatches=1)
    with expect_warnings():
        for batch in batches:
            own = pw.slice_batch(batch, twins.model.replica_slice())
            twins.model.train_step(own, lambda b: spelt(text)(twins.spread, b), accumulate=batch is not batches[-1])
    spelt(text)(twins.plain, {name: torch.cat([batch[name] for batch in batches]) for name in "xym"}).backward()
    twins.assert_same_gradients()


@both_layouts
@pytest.mark.parametrize(
    "text",
    ["(l * m).sum() / m.sum().clamp(min=1)", "ce if m.any() else x.sum() * 0", "mse + (l[m].mean() if m.any() else 0)"],
)
def test_a_guard_is_exact_where_a_microbatch_has_no_labels(config, text):
    with expect_warnings():
        batch = make_batch(KEPT * (torch.arange(ROWS) // 3 != 1))
        Twins(Net, config).step(batch, spelt(text))


def test_a_constant_that_differs_between_replicas_is_warned_of():
    twins = Twins(Net, REPLICAS, microbatches=1)
    own = pw.slice_batch(make_batch(), twins.model.replica_slice())
    with expect_warnings("differs between replicas"):
        twins.model.train_step(own, lambda b: spelt("ce * (1 + float(m[0].all()))")(twins.spread, b))


@pytest.mark.parametrize("more", [{}, {"pipeline": "zero_bubble"}, {"pipeline": "simple", "recompute": "always"}])
@pytest.mark.parametrize("text", MIXING)
def test_rows_that_mix_in_the_loss_are_exact_in_a_pipeline(text, more):
    with expect_warnings():
        Twins(Net, PIPELINE, **more).step(make_batch(), spelt(text))


@pytest.mark.parametrize("text", MIXING)
def test_across_replicas_each_mixes_its_own_and_says_so(text):
    twins, batch = Twins(Net, REPLICAS, microbatches=2), make_batch(torch.cat([KEPT, KEPT[:4]]))
    with expect_warnings("aten::", "one replica"):
        twins.model.train_step(
            pw.slice_batch(batch, twins.model.replica_slice()), lambda b: spelt(text)(twins.spread, b)
        )
    (sum(spelt(text)(twins.plain, pw.slice_batch(batch, pw.Slice(i, 2))) for i in range(2)) / 2).backward()
    twins.assert_same_gradients()


def test_loss_scope_microbatch_gives_the_mean_of_the_microbatches_losses():
    twins, loss = Twins(Net, PIPELINE, loss_scope="microbatch"), spelt(MIXING[0])
    with expect_warnings():
        twins.model.train_step(make_batch(), lambda b: loss(twins.spread, b))
    (sum(loss(twins.plain, pw.slice_batch(make_batch(), pw.Slice(i, 4))) for i in range(4)) / 4).backward()
    twins.assert_same_gradients()


@both_layouts
@pytest.mark.parametrize("calls", [1, 2])
def test_a_loss_of_the_outputs_sees_all_replicas_and_accumulated_batches(config, calls):
    def outputs(net, batch):
        return {"e": spelt("e")(net, batch), "k": spelt("k")(net, batch), "scale": net.scale.exp()}

    def loss(all_of):
        return F.cross_entropy(all_of["e"] @ all_of["k"].T * all_of["scale"], torch.arange(len(all_of["e"])))

    twins = Twins(Net, config)
    with expect_warnings():
        for call in range(calls):
            own = pw.slice_batch(pw.slice_batch(make_batch(), pw.Slice(call, calls)), twins.model.replica_slice())
            result = twins.model.train_step(
                own, lambda b: pw.StepOutput(tensors=outputs(twins.spread, b)), loss=loss, accumulate=call < calls - 1
            )
    last = pw.slice_batch(make_batch(), pw.Slice(calls - 1, calls))
    assert result.loss == pytest.approx(loss(outputs(twins.plain, last)).item())
    loss(outputs(twins.plain, make_batch())).backward()
    twins.assert_same_gradients()
    with pytest.raises(pw.Error, match="Return the terms as outputs"):
        twins.model.train_step(make_batch(), lambda b: spelt("ce")(twins.spread, b), loss=loss)


def language_batch():
    batch = make_batch()
    ids = torch.randint(3, VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": batch["m"].long(), "labels": ids.masked_fill(~batch["m"], -100)}


@both_layouts
@pytest.mark.parametrize("kind", [int, torch.tensor])
@pytest.mark.parametrize("is_own", [False, True], ids=["of the job", "of each replica"])
@pytest.mark.parametrize("is_even", [False, True], ids=["uneven", "even"])
def test_num_items_in_batch(config, kind, is_own, is_even):
    def counted(batch):
        return {"num_items_in_batch": kind(int((batch["labels"][:, 1:] != -100).sum()))}

    twins = Twins(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **TEXT)), config)
    batch = language_batch()
    if is_even:
        batch["labels"] = batch["input_ids"]
    own = pw.slice_batch(batch, twins.model.replica_slice())
    with expect_warnings():
        result = twins.model.train_step(own | counted(own if is_own else batch), lambda b: twins.spread(**b).loss)
    expected = twins.plain(**batch, **counted(batch)).loss
    expected.backward()
    twins.assert_same_gradients(2e-5)
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)


@both_layouts
@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_a_routers_balance(config, experts):
    fields = {"num_key_value_heads": 1, "num_local_experts": 4, "router_aux_loss_coef": 0.5, **TEXT}
    twins = Twins(lambda: hf.MixtralForCausalLM(hf.MixtralConfig(experts_implementation=experts, **fields)), config)
    with expect_warnings():
        twins.step(language_batch(), lambda net, b: net(**b, output_router_logits=True).loss, 2e-5)


def test_clips_own_loss():
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.CLIPConfig(text_config=TEXT, vision_config=tower | {"image_size": 16, "patch_size": 8})
    batch = {"input_ids": language_batch()["input_ids"], "pixel_values": make_batch()["x"].new_ones(ROWS, 3, 16, 16)}
    batch["pixel_values"] = batch["pixel_values"].float().normal_(generator=torch.Generator().manual_seed(0))
    with expect_warnings():
        Twins(lambda: hf.CLIPModel(config), PIPELINE).step(batch, lambda net, b: net(**b, return_loss=True).loss, 1e-4)


class TimeFirst(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(WIDTH, WIDTH), layer, nn.Sequential(*Net().layers)
        self.double()

    def forward(self, x):
        x = self.layer(self.first(x))
        return self.last(x[0] if isinstance(x, tuple) else x)


@both_layouts
@pytest.mark.parametrize(
    ("make", "text", "names"),
    [
        (Net, "net(inputs, lambda h: h - h.mean(0)).square().mean()", ["aten::mean", "layers.1"]),
        (Net, "net(inputs, lambda h: h + h.roll(1, 0)).square().mean()", ["aten::roll", "layers.1"]),
        (Net, "net(inputs + inputs[torch.randperm(len(x))]).square().mean()", ["aten::index"]),
        (Net, "net(inputs - inputs.mean()).square().mean()", ["aten::mean"]),
        (Net, "net(inputs[:, : m.sum(1).max()]).mean(1).square().mean()", ["aten::mean", "trimmed"]),
        (Net, "net(inputs / inputs.max().item()).square().mean()", ["aten::div"]),
        (Net, "net(inputs, lambda h: h / len(h)).square().mean()", ["aten::div", "not cut"]),
        (Net, "net(inputs, lambda h: F.avg_pool1d(h.movedim(0, 2), 3, 1, 1).movedim(2, 0)).mean()", ["avg_pool1d"]),
        (Net, "net(inputs * torch.linspace(0, 1, ROWS)[: len(x), None, None]).square().mean()", ["not cut"]),
        (lambda: TimeFirst(nn.LSTM(WIDTH, WIDTH)), "ce", ["aten::lstm", "'layer'", "pw.Axis"]),
        (lambda: TimeFirst(nn.TransformerEncoderLayer(WIDTH, 1, 8, 0)), "ce", ["'layer.self_attn'", "pw.Axis"]),
    ],
)
def test_rows_that_mix_inside_the_model_are_warned_of(config, make, text, names):
    twins = Twins(make, config)
    own = pw.slice_batch(make_batch(), twins.model.replica_slice())
    with expect_warnings("differs from the whole batch's", *names):
        for _ in range(2):
            twins.model.train_step(own, lambda b: spelt(text)(twins.spread, b))


@pytest.mark.parametrize("microbatches", [4, 6])
def test_a_time_first_model_is_exact_when_cut_along_its_batch_axis(microbatches):
    twins = Twins(lambda: TimeFirst(nn.TransformerEncoderLayer(WIDTH, 1, 8, 0)), microbatches=microbatches)
    x = make_batch()["x"]
    with expect_warnings():
        twins.model.train_step(pw.Axis(x, 1), lambda part: twins.spread(part).square().sum())
    twins.plain(x).square().sum().backward()
    twins.assert_same_gradients()


def test_a_list_that_is_passed_whole_is_exact_in_a_pipeline_and_warned_of_across_replicas():
    def loss(net, batch):
        return sum(row[0, label % WIDTH] ** 2 for row, label in zip(net(batch["x"]), batch["y"], strict=False))

    batch = {"x": make_batch()["x"], "y": list(range(ROWS))}
    with expect_warnings():
        Twins(Net, PIPELINE).step(batch, loss)
    twins = Twins(Net, REPLICAS)
    with expect_warnings("differs from the whole batch's"):
        twins.model.train_step(pw.slice_batch(batch, twins.model.replica_slice()), lambda b: loss(twins.spread, b))


def test_a_buffer_that_counts_rows_is_exact_in_a_pipeline_and_warned_of_across_replicas():
    def loss(net, batch):
        net.seen += len(batch["x"])
        return net(batch["x"]).square().sum()

    twins = Twins(Net, PIPELINE)
    with expect_warnings():
        twins.step(make_batch(), loss)
    assert twins.spread.seen == ROWS
    with expect_warnings("buffer 'seen'", "each replica"):
        Twins(Net, REPLICAS).step(make_batch(), loss)


def test_more_microbatches_are_advised_only_where_they_keep_the_result():
    for text, count in (("mse.sqrt()", 1), ("net(inputs, lambda h: h - h.mean(0)).square().mean()", 0)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Twins(Net, microbatches=1).step(make_batch(), spelt(text))
        assert sum("idle" in str(one.message) for one in caught) == (count if WORLD.rank() == 0 else 0)


def test_synchronized_batch_norm_is_exact_with_one_microbatch():
    def make():
        layers = [nn.Conv1d(LENGTH, 4, 1), nn.SyncBatchNorm(4), nn.Tanh(), nn.Conv1d(4, 4, 1, bias=False)]
        return nn.Sequential(
            nn.SyncBatchNorm(LENGTH), *layers, nn.SyncBatchNorm(4, affine=False, momentum=None)
        ).double()

    def loss(net, batch):
        return net(batch["x"]).sin().mean()

    twins = Twins(make, REPLICAS, microbatches=1)
    with expect_warnings():
        for rows in (11, 3):
            twins.step(make_batch(KEPT[:rows]), loss, 1e-8)
    assert_same(twins.model.gather_state(), state_of(twins.plain))
    # A replica without rows takes no part.
    with expect_warnings("batch norm"):
        twins.model.train_step(make_batch() if twins.model.replica() == 0 else None, lambda b: loss(twins.spread, b))
        twins.model.train_step(make_batch(), lambda b: loss(twins.spread, b), accumulate=True)
        twins.model.train_step(make_batch(), lambda b: loss(twins.spread, b))


@both_layouts
def test_verify_names_the_worst_parameter_and_changes_nothing(config):
    def loss(net, batch):
        net.seen += 1
        return net(batch["x"], lambda h: h - h.mean(0)).square().mean()

    twins = Twins(Net, config)
    twins.step(make_batch(), spelt("ce"))
    own = pw.slice_batch(make_batch(), twins.model.replica_slice())
    sound = twins.model.verify(own, lambda b: spelt("mse.sqrt()")(twins.spread, b))
    assert sound.error < 1e-12
    assert sound.loss == pytest.approx(sound.reference_loss)
    with warnings.catch_warnings(record=True):
        wrong = twins.model.verify(own, lambda b: loss(twins.spread, b))
    assert wrong.error > 0.1
    assert not wrong.has_draws
    assert f"'{wrong.worst_parameter}' differs most" in str(wrong)
    assert len(set(WORLD.all_gather(str(wrong)))) == 1
    assert twins.model.verify(own, lambda b: F.dropout(twins.spread(b["x"])).mean()).has_draws
    assert twins.spread.seen == 0
    twins.assert_same_gradients()
