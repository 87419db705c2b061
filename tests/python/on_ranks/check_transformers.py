"""Unchanged models of transformers, in fp32, which some of them insist on."""

import re

import pytest
import torch

import pipewright as pw
from tests.python.on_ranks.architectures import OTHERS, REQUIRED, with_global_attention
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


def loss(net, batch):
    return net(**batch).loss


@pytest.mark.parametrize("name", REQUIRED)
@pytest.mark.parametrize("config", [PIPELINE, REPLICAS], ids=["pipeline", "replicas"])
def test_gradients_equal_the_plain_models(name, config):
    make, batch = REQUIRED[name]
    with expect_warnings():
        Twins(make, config).step(batch(), loss, 2e-5)


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds(name):
    make, batch = OTHERS[name]
    with expect_warnings():
        Twins(make).step(batch(), loss, 2e-5)


@pytest.mark.parametrize("name", REQUIRED | OTHERS)
def test_other_kinds_of_microbatch_with_one_row_each(name):
    make, batch = (REQUIRED | OTHERS)[name]
    with expect_warnings():
        Twins(make, REPLICAS).step(batch(), loss, 2e-5)


@pytest.mark.parametrize("name", REQUIRED | OTHERS)
def test_other_kinds_in_training_mode_draw_the_same_under_any_schedule(name):
    make, batch = (REQUIRED | OTHERS)[name]
    if name == "wav2vec2":
        pytest.skip("it masks with NumPy's generator")
    gradients = []
    for more in ({"pipeline": "simple"}, {"pipeline": "zero_bubble", "recompute": "always"}):
        net = seeded(make).train()
        model = pw.DistributedModel(WORLD, net, PIPELINE, seed=1, **more)
        model.train_step(batch(), lambda part, net=net: loss(net, part))
        gradients.append(model.gather_gradients())
    assert_same(*gradients, 2e-5)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    def make():
        net = REQUIRED["llama"][0]().train()
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return net

    with shared_folder() as folder:
        Twins(make, report_dir=folder).step(seeded(REQUIRED["llama"][1]), loss, 2e-5)
        assert set(re.findall(r"region=(\d+)", (folder / "graph-optimized.txt").read_text())) == set("0123")


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate(name, beams):
    make, batch = REQUIRED[name]
    twins = Twins(make)
    batch = batch()
    twins.model.prepare(batch, lambda part: loss(twins.spread, part))
    options = {"input_ids": batch["input_ids"][:, :3], "max_new_tokens": 6, "num_beams": beams}
    assert torch.equal(twins.model.run(lambda: twins.spread.generate(**options)), twins.plain.generate(**options))


def test_a_model_on_the_meta_device_is_filled_by_load_weights():
    make, batch = REQUIRED["llama"]
    twins = Twins(make)
    batch = batch()
    with torch.device("meta"):
        twins.spread = make()
    twins.model = pw.DistributedModel(WORLD, twins.spread, PIPELINE)
    with pytest.raises(pw.Error, match="built on the meta device"):
        twins.step(batch, loss)
    with shared_folder() as folder:
        if WORLD.rank() == 0:
            twins.plain.save_pretrained(folder)
        WORLD.barrier()
        twins.model.load_weights(folder)
        twins.step(batch, loss, 2e-5)
        twins.model.save_weights(folder / "model.safetensors")
        assert_same(state_of(type(twins.plain).from_pretrained(folder)), state_of(twins.plain), 0)


def test_deferred_gives_the_values_of_ordinary_construction():
    plain = REQUIRED["llama"][0]()
    plain.config.vocab_size = 2000

    def make():
        return type(plain)(plain.config)

    net = seeded(lambda: pw.deferred(make))
    assert net.lm_head.weight.untyped_storage().nbytes() == 0
    assert_same(pw.DistributedModel(WORLD, net).gather_state(), state_of(seeded(make)), 0)


@pytest.mark.skipif(WORLD.size() != 8, reason="it needs eight ranks")
def test_led_with_one_row_a_replica_on_eight_ranks():
    config = "ddp=True,microbatches=1,optimize=speed,partitions=4,pipeline=interleaved,placement_strategy=spread"
    twins = Twins(REQUIRED["led"][0], config)
    assert twins.model.replica() == WORLD.rank() % 2
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (twins.spread, twins.plain)]
    for _ in range(2):
        batches = [with_global_attention(2, length) for length in (13, 9, 16, 5)]
        for batch in batches:
            own = pw.slice_batch(batch, twins.model.replica_slice())
            twins.model.train_step(own, lambda part: loss(twins.spread, part), accumulate=batch is not batches[-1])
        labels = [(batch["labels"] != -100).sum() for batch in batches]
        (
            sum(loss(twins.plain, batch) * count for batch, count in zip(batches, labels, strict=True)) / sum(labels)
        ).backward()
        twins.assert_same_gradients(2e-5)
        twins.model.update(optimizers[0])
        optimizers[1].step()
        optimizers[1].zero_grad()
