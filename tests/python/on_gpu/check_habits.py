"""Scripts that were written for one GPU, against plain PyTorch on that GPU."""

import json

import pytest
import torch
import transformers
from torch import nn

import pipewright as pw
from tests.jobs import ROOT
from tests.python.on_gpu.gpu import GPU, SIMULATED

# isort: split
from tests.python.on_ranks.architectures import OTHERS, REQUIRED
from tests.python.on_ranks.twins import (
    PIPELINE,
    REPLICAS,
    WORLD,
    Twins,
    assert_same,
    hide_launcher,
    seeded,
    shared_folder,
)

CALLS = json.loads((ROOT / "tests/engine/autocast_calls.json").read_text())


def llama(layers=2, **more):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=layers, num_attention_heads=4, **more
    )
    return transformers.LlamaForCausalLM(config)


def chat(rows=8, length=12):
    ids = torch.randint(50, (rows, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) < torch.linspace(length // 2, length - 1, rows).long()[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def moved(batch):
    return {name: tensor.to(GPU, non_blocking=True) for name, tensor in batch.items()}


def assert_step_as_plain(twins, batch, loss, tolerance=2e-5):
    own = pw.slice_batch(batch, twins.model.replica_slice())
    result = twins.model.train_step(own, lambda part: loss(twins.spread, part))
    expected = loss(twins.plain, batch)
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=tolerance)
    gradients = {n: p.grad.cpu() for n, p in twins.plain.named_parameters(remove_duplicate=False) if p.grad is not None}
    assert_same(twins.model.gather_gradients(), gradients, tolerance)


def call(name, dtypes, one):
    """See tests/engine/gpu_autocast_test.cc."""
    dtypes = iter([dtypes[0], *[dtypes[1]] * 9])

    def argument(given, kind):
        if kind.startswith("List[") and "Tensor" in kind:
            return [argument(element, "Tensor") for element in given]
        if "Tensor" not in kind:
            return given
        if isinstance(given, dict):
            return torch.ones(given["long"], dtype=torch.long, device=GPU)
        return (torch.linspace(0.25, 0.75, torch.Size(given).numel()).view(given).to(GPU) * one).to(next(dtypes))

    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    result = op(
        *(argument(given, str(own.type)) for given, own in zip(CALLS[name], op._schema.arguments, strict=False))
    )
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize("reduced", [torch.bfloat16, torch.float16])
def test_every_listed_operator_gives_the_dtype_of_cudas_autocast(reduced):
    net = nn.ParameterList([torch.ones(())]).to(GPU)
    model = pw.DistributedModel(WORLD, net, ddp=True)
    with torch.autocast(GPU, reduced):
        for name in CALLS:
            for dtypes in [(reduced, reduced), (reduced, torch.float32), (torch.float32, torch.float32)]:
                found = model.run(lambda: call(name, dtypes, net[0]))  # noqa: B023
                assert found.dtype == call(name, dtypes, torch.ones((), device=GPU)).dtype, (name, dtypes)


@pytest.mark.parametrize("name", REQUIRED | OTHERS)
def test_models_of_transformers_train_there_also_in_static_mode(name):
    make, batch = (REQUIRED | OTHERS)[name]
    twins = Twins(lambda: make().to(GPU), microbatches=4, static_mode=True)
    assert_step_as_plain(twins, moved(batch()), lambda net, part: net(**part).loss)


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.lstm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LSTM(4, 4, batch_first=True)
        self.register_buffer("scale", torch.linspace(1, 2, 4))

    def forward(self, x):
        x = x.to(GPU, non_blocking=True) * self.scale + torch.ones(4, device=GPU)
        h = self.first(x) + torch.tensor([1.0, 2, 3, 4], device=x.device) + x.new_tensor([2.0]) + x.new_zeros(4)
        self.lstm.flatten_parameters()
        h = self.lstm(h)[0][..., [3, 1, 2, 0]]
        h[:, 0] = 0.5
        assert {t.device.type for t in (x, h, self.scale, self.last.weight, h.data, h.new_tensor(1))} == {GPU}
        assert h.cpu().is_cpu
        assert self.scale.tolist()[-1] == 2
        return self.last(h.cpu().tanh().to(x.device)).square().mean()


@pytest.mark.parametrize("config", [PIPELINE, REPLICAS], ids=["pipeline", "replicas"])
@pytest.mark.parametrize("place", ["cpu", GPU])
def test_a_model_names_its_device_in_every_way(config, place):
    twins = Twins(lambda: Habits().to(GPU), config)
    x = seeded(lambda: torch.randn(8, 3, 4)).to(place)
    for _ in range(2):
        assert_step_as_plain(twins, x, lambda net, part: net(part))
    assert {tensor.device.type for tensor in twins.spread.parameters()} == {GPU}
    assert twins.spread.scale.untyped_storage().device.type == GPU


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "around"])
def test_autocast_leaves_out_the_rotary_embedding(is_inside):
    twins = Twins(lambda: llama().to(GPU))
    seen = set()
    for net in (twins.plain, twins.spread):
        net.model.rotary_emb.register_forward_hook(lambda _, __, angles: seen.add(angles[0].cpu().sum().item()))
        net.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))

    def loss(net, part):
        with torch.autocast(GPU, torch.bfloat16, enabled=is_inside or torch.is_autocast_enabled(GPU)):
            return net(**moved(part)).loss

    with torch.autocast(GPU, torch.bfloat16, enabled=not is_inside):
        assert_step_as_plain(twins, chat(), loss, 0.03)
    assert torch.bfloat16 in seen
    assert len(seen) == 2


def test_a_module_on_the_cpu_turns_off_the_autocast_that_the_script_turned_on_for_the_gpu():
    net, ids = llama(), torch.zeros(2, 600, dtype=torch.long)
    expected = net.model.rotary_emb(torch.ones(1), torch.arange(600)[None])[0]
    seen = []
    net.model.rotary_emb.register_forward_hook(lambda _, __, angles: seen.append(angles[0]))

    def loss(part):
        with torch.autocast(GPU, torch.bfloat16):
            output = net(part, labels=part)
        assert output.logits.dtype == torch.bfloat16
        assert not torch.is_autocast_enabled("cpu")
        return output.loss

    pw.DistributedModel(WORLD, net).train_step(ids, loss)
    assert seen[0].equal(expected)


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_a_tensor_made_from_a_list_of_tensors_is_each_microbatchs_own(place):
    twins = Twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(place), microbatches=4, static_mode=True)

    def loss(net, x):
        counts = torch.tensor([row.gt(0).sum() + 1 for row in x], device=x.device)
        return net(x / counts[:, None] + x.new_tensor([row.sum() for row in x])[:, None]).square().mean()

    assert_step_as_plain(twins, seeded(lambda: torch.randn(8, 4)).to(place), loss)


def test_a_write_through_a_view_reaches_a_number_on_the_gpu():
    net, count = nn.Linear(4, 4).to(GPU), torch.zeros((), device=GPU)
    pw.DistributedModel(WORLD, net, ddp=True).run(lambda: net(count.view(1).add_(1).expand(4)))
    assert count.item() == 1


def test_a_teacher_outside_the_module_runs_there():
    teacher = seeded(lambda: llama(initializer_range=0.5)).to(GPU)

    def loss(net, part):
        with torch.no_grad():
            targets = teacher(**part).logits
        assert targets.untyped_storage().device.type == GPU
        return nn.functional.mse_loss(net(**part).logits, targets)

    assert_step_as_plain(Twins(lambda: llama().to(GPU)), moved(chat()), loss)


def test_generate_with_a_cache():
    twins = Twins(lambda: llama().to(GPU).eval())
    prompt = moved(chat(2))["input_ids"]
    expected = twins.plain.generate(prompt, max_new_tokens=6, do_sample=False)
    twins.model.prepare(chat(), lambda part: twins.spread(**moved(part)).loss)
    assert twins.model.run(lambda: twins.spread.generate(prompt, max_new_tokens=6, do_sample=False)).equal(expected)


def test_a_grad_scaler_is_refused_with_the_remedy():
    twins = Twins(lambda: llama().to(GPU))
    with pytest.raises(pw.Error, match=r"GradScaler.*Set fp16=true"):
        twins.model.train_step(moved(chat()), lambda part: torch.amp.GradScaler(GPU).scale(twins.spread(**part).loss))
    off = torch.amp.GradScaler(GPU, enabled=False)
    assert_step_as_plain(twins, moved(chat()), lambda net, part: off.scale(net(**part).loss))


@pytest.mark.skipif(not SIMULATED, reason="only the simulated GPU counts")
@pytest.mark.parametrize("config", [PIPELINE, REPLICAS], ids=["pipeline", "replicas"])
@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_llama_step_casts_each_weight_once_waits_once_and_starts_after_one_recording(config, place, dtype):
    net = seeded(lambda: llama(tie_word_embeddings=True)).to(place, dtype)
    optimizer = torch.optim.AdamW(net.parameters())
    model = pw.DistributedModel(WORLD, net, config, microbatches=4, bf16=True, static_mode=True)
    recorded = []

    def loss(part):
        recorded.append(part)
        return net(**{name: tensor.to(net.device, non_blocking=True) for name, tensor in part.items()}).loss

    def step():
        result = model.train_step(chat(), loss)
        norm = model.clip_grad_norm(0.01)
        model.update(optimizer)
        return result.loss + norm

    def casts():
        weights = model.local_parameters()
        return {name: SIMULATED.casts_on_simulated_gpu(weight.data_ptr()) for name, weight in weights.items()}

    step(), step()
    earlier, waits = casts(), SIMULATED.waits_for_simulated_gpu()
    recorded.clear()
    assert step() > 0
    assert SIMULATED.waits_for_simulated_gpu() - waits == 1
    assert len(recorded) == 1
    # In a model that came in fp32, autocast takes the norms' weights and the embedding as they are.
    for name, count in casts().items():
        assert count - earlier[name] == 1 or (count == earlier[name] and dtype == torch.float32 and "proj" not in name)
    assert all(state["step"].device.type == GPU for state in optimizer.state.values())


@pytest.mark.skipif(not SIMULATED, reason="only the simulated GPU counts")
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_llama_layer_takes_few_launches_beside_its_products(is_padded):
    def launches(layers, microbatches):
        net = seeded(lambda: llama(layers, num_key_value_heads=2, use_cache=False)).to(GPU)
        model = pw.DistributedModel(WORLD, net, ddp=True, partitions=1, microbatches=microbatches, bf16=True)
        ids = torch.ones(2 * microbatches, 16, dtype=torch.long)
        real = torch.ones_like(ids)
        real[::2, 15:] = not is_padded
        batch = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(real == 0, -100)}
        for _ in range(2):
            net.zero_grad()
            SIMULATED.count_work_on_simulated_gpu(True)
            model.train_step(batch, lambda part: net(**moved(part)).loss)
        count = SIMULATED.launches_on_simulated_gpu()
        SIMULATED.count_work_on_simulated_gpu(False)
        return count

    # There are two norms, two rotations and a gate each way, and two launches for each norm's weight. Beside a mask,
    # the keys are cast after they are repeated, and so not as part of their rotation, and one more tensor is copied.
    assert launches(3, 2) - launches(3, 1) - launches(2, 2) + launches(2, 1) <= (17 if is_padded else 14)


def test_hooks_and_kept_activations_are_on_the_gpu():
    twins, kept = Twins(lambda: llama().to(GPU)), {}

    def watch(module, _, output):
        kept.setdefault(module, []).append(output.detach())
        output.register_hook(lambda gradient: gradient * -2)

    for net in (twins.plain, twins.spread):
        net.model.layers[0].mlp.register_forward_hook(watch)
        net.lm_head.weight.register_hook(lambda gradient: gradient * 3)
    assert_step_as_plain(twins, moved(chat()), lambda net, part: net(**part).loss)
    ours, theirs = (torch.cat(kept[net.model.layers[0].mlp]) for net in (twins.spread, twins.plain))
    assert ours.device == theirs.device
    torch.testing.assert_close(ours.cpu(), theirs.cpu())


@pytest.mark.parametrize("layout", [PIPELINE, {"ddp": True, "partitions": 1}], ids=str)
def test_a_trainer_runs_on_the_gpu_in_fp16(layout, monkeypatch):
    from pipewright.transformers import Trainer

    hide_launcher(monkeypatch)
    rows = [{name: tensor[i] for name, tensor in chat().items()} for i in range(8)]
    with shared_folder() as folder:
        losses = []
        for on_gpu in (False, True):
            args = transformers.TrainingArguments(
                str(folder), 2, learning_rate=1e-2, fp16=on_gpu, logging_steps=1, save_steps=2, disable_tqdm=True
            )
            config = layout | {"device": "gpu" if on_gpu else "cpu"}
            trainer = Trainer(seeded(llama), args, train_dataset=rows, eval_dataset=rows, pipewright=config)
            trainer.train()
            trainer.evaluate()
            losses.append([one[key] for one in trainer.state.log_history for key in one.keys() & {"loss", "eval_loss"}])
        assert all(parameter.device.type == GPU for parameter in trainer.pipewright.local_parameters().values())
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=2e-2)
