"""Unchanged models of transformers under tensor parallelism and sharding."""

import re

import pytest
import torch

import pipewright as pw
from tests.python.on_ranks.architectures import OTHERS, REQUIRED, entry, images, language, translation
from tests.python.on_ranks.twins import WORLD, Twins, assert_same, seeded, shared_folder, state_of

SPLIT = {"tensor_parallel_degree": 2, "microbatches": 2}
SHARDED = {"sharded_data_parallel_degree": 2, "partitions": WORLD.size() // 2, "microbatches": 2}
WIDE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
# The vocabulary is odd, as GPT-2's is.
TEXT = WIDE | {
    "vocab_size": 201,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GATED = TEXT | {"intermediate_size": 256, "num_key_value_heads": 2}
MODELS = {
    "gpt2": entry("GPT2LMHeadModel", language, **TEXT),
    "llama": entry("LlamaForCausalLM", language, **GATED),
    "qwen2": entry("Qwen2ForCausalLM", language, tie_word_embeddings=True, **GATED),
    "phi3": entry("Phi3ForCausalLM", language, **GATED),
    "bert": entry("BertForMaskedLM", language, intermediate_size=256, **TEXT),
    "t5": entry(
        "T5ForConditionalGeneration",
        translation,
        vocab_size=201,
        d_model=96,
        d_kv=24,
        d_ff=256,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    ),
    "vit": entry("ViTForImageClassification", images, image_size=32, patch_size=8, intermediate_size=256, **WIDE),
}
on_two_ranks = pytest.mark.skipif(WORLD.size() != 2, reason="one rank has a whole partition's share")


def loss(net, batch):
    return net(**batch).loss


def collectives(make, batch):
    """Each has one more in the backward."""
    net = seeded(make)
    with shared_folder() as folder:
        pw.DistributedModel(WORLD, net, SPLIT, report_dir=folder).prepare(batch, lambda part: loss(net, part))
        graph = (folder / "graph-optimized.txt").read_text()
    return re.findall(r"split::(all_gather|reduce_scatter|all_reduce)", graph)


@pytest.mark.parametrize("pinned", [{}, {"partitions": 1, "tensor_parallel_degree": 1}])
def test_a_layout_that_the_planner_chooses_is_exact(pinned):
    make, batch = MODELS["t5"]
    twins = Twins(make, {"layout": "auto"} | pinned)
    twins.step(seeded(batch), loss, 2e-5)
    assert twins.model.replicas() == 1


@pytest.mark.parametrize("name", MODELS)
def test_split_models_are_exact_and_each_rank_holds_half(name):
    make, batch = MODELS[name]
    twins = Twins(make, SPLIT)
    twins.step(seeded(batch), loss, 2e-5)
    own = sum(parameter.untyped_storage().nbytes() for parameter in twins.model.local_parameters().values())
    assert own <= 0.55 * sum(parameter.nbytes for parameter in twins.plain.parameters()), twins.model.plan()


@on_two_ranks
@pytest.mark.parametrize("name", ["gpt2", "llama", "phi3", "qwen2", "bert"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_layer_takes_two_gathers_and_two_reduce_scatters(name, is_padded):
    plain = MODELS[name][0]()
    batch = seeded(language)
    batch = batch if is_padded else {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}

    def with_layers(count):
        config = type(plain.config).from_dict(plain.config.to_dict() | {"layer_types": None})
        config.num_hidden_layers = count
        if name == "qwen2":
            config.layer_types = ["full_attention"] * count
        return collectives(lambda: type(plain)(config).train(), batch)

    assert sorted(with_layers(3)) == sorted(with_layers(2) + ["all_gather", "reduce_scatter"] * 2)


@pytest.mark.parametrize("name", REQUIRED | OTHERS)
@pytest.mark.parametrize("config", [SPLIT, SHARDED], ids=["split", "sharded"])
def test_other_kinds_stay_exact(name, config):
    make, batch = (REQUIRED | OTHERS)[name]
    Twins(make, config, recompute="always").step(seeded(batch), loss, 2e-5)


@pytest.mark.parametrize("config", [SPLIT, SHARDED], ids=["split", "sharded"])
def test_mixed_precision_with_checkpointed_layers(config):
    def make():
        net = MODELS["llama"][0]().train()
        net.gradient_checkpointing_enable()
        return net

    Twins(make, config, bf16=True).step(seeded(language), loss, 5e-2)


@pytest.mark.parametrize("config", [SPLIT, SHARDED], ids=["split", "sharded"])
def test_generation_and_safetensors_files_see_the_whole_model(config):
    twins = Twins(MODELS["gpt2"][0], config)
    batch = seeded(language)
    twins.model.prepare(batch, lambda part: loss(twins.spread, part))
    options = {"input_ids": batch["input_ids"][:, :3], "max_new_tokens": 3 + twins.model.replica()}
    assert torch.equal(twins.model.run(lambda: twins.spread.generate(**options)), twins.plain.generate(**options))
    with pytest.raises(pw.Error, match="only this rank's part"):
        twins.spread.state_dict()
    with shared_folder() as folder:
        twins.model.save_weights(folder / "model.safetensors")
        for parameter in twins.model.local_parameters().values():
            parameter.detach().zero_()
        twins.model.load_weights(folder / "model.safetensors")
    assert_same(twins.model.gather_state(), state_of(twins.plain), 0)


@pytest.mark.skipif(WORLD.size() != 8, reason="it needs eight ranks")
def test_checkpoints_go_between_all_three_axes_and_whole_copies_on_eight_ranks():
    all_three = {"partitions": 2, "tensor_parallel_degree": 2, "sharded_data_parallel_degree": 2, "microbatches": 2}
    plain = seeded(MODELS["llama"][0])
    expected = torch.optim.AdamW(plain.parameters(), 1e-3, eps=1e-3)
    batch = seeded(language)
    with shared_folder() as folder:
        for config in (all_three, {"ddp": True}, all_three | {"placement_strategy": "PTD"}):
            net = MODELS["llama"][0]() if any(folder.iterdir()) else seeded(MODELS["llama"][0])
            optimizer = torch.optim.AdamW(net.parameters(), 1e-3, eps=1e-3)
            model = pw.DistributedModel(WORLD, net, config)
            model.resume(folder, optimizer)
            model.train_step(pw.slice_batch(batch, model.replica_slice()), lambda part, net=net: loss(net, part))
            model.update(optimizer)
            model.save_checkpoint(folder, optimizer)
            loss(plain, batch).backward()
            expected.step()
            expected.zero_grad()
            assert_same(model.gather_state(), state_of(plain), 2e-5)
