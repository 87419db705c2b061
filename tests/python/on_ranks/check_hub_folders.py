"""Folders go in and out as from_pretrained and save_pretrained have them."""

import copy
import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pipewright as pw
from tests.python.on_ranks.architectures import BERT, TEXT, images, language
from tests.python.on_ranks.twins import PIPELINE, WORLD, assert_same, seeded, shared_folder

EXPERTS = TEXT | {"num_key_value_heads": 1, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": (hf.MixtralForCausalLM, EXPERTS | {"num_local_experts": 12}, language),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8}, language),
    "vit": (hf.ViTForImageClassification, BERT | {"image_size": 32, "patch_size": 8}, images),
    "tied": (hf.LlamaForCausalLM, TEXT | {"tie_word_embeddings": True}, language),
}
CUT = {"tensor_parallel_degree": 2, "microbatches": 2}


def build(name):
    kind, fields, _ = MODELS[name]
    return seeded(lambda: kind(kind.config_class(**fields))).eval()


def publish(net, folder):
    if WORLD.rank() == 0:
        net.save_pretrained(folder)
    WORLD.barrier()


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def train(model, batch):
    optimizer = torch.optim.SGD([p for p in model.module.parameters() if p.requires_grad], 0.5)
    for _ in range(2):
        model.train_step(batch, lambda part: model.module(**part).loss)
        model.update(optimizer)
    return optimizer


def logits_of(model, batch):
    return model.run(lambda: model.module(**batch).logits)


@pytest.mark.parametrize("layout", [PIPELINE, CUT], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_comes_back_as_it_was(name, layout):
    plain, batch = build(name), seeded(MODELS[name][2])
    with shared_folder() as folder:
        publish(plain, folder / "in")
        with torch.device("meta"):
            net = build(name)
        model = pw.DistributedModel(WORLD, net, layout)
        model.load_weights(folder / "in")
        result = model.train_step(batch, lambda part: net(**part).loss)
        assert result.loss == pytest.approx(plain(**batch).loss.item(), rel=1e-5)

        model.save_pretrained(folder / "out", max_shard_size=4000)
        assert len(list((folder / "out").glob("model-*.safetensors"))) > 2
        assert_same(tensors_in(folder / "out"), tensors_in(folder / "in"), 0)
        loaded = type(plain).from_pretrained(folder / "out")
        torch.testing.assert_close(loaded(**batch).logits, plain(**batch).logits)

        train(model, batch)
        model.load_weights(folder / "out")
        torch.testing.assert_close(logits_of(model, batch), plain(**batch).logits)


def test_saving_again_leaves_only_the_new_weights_and_what_others_wrote():
    model = pw.DistributedModel(WORLD, build("tied"), PIPELINE)
    with shared_folder() as folder:
        (folder / "model-00009-of-00009.safetensors").touch()
        for size, files in (("1GB", 1), (4000, None), (20000, 3), ("1GB", 1)):
            train(model, seeded(language))
            model.save_pretrained(folder, max_shard_size=size)
            loaded = hf.AutoModelForCausalLM.from_pretrained(folder)
            torch.testing.assert_close(loaded.lm_head.weight, model.gather_state()["lm_head.weight"])
            assert files is None or len(list(folder.glob("*.safetensors"))) == files + 1


def test_a_folder_that_cannot_be_written_is_an_error_on_every_rank():
    model = pw.DistributedModel(WORLD, build("tied"), PIPELINE)
    with shared_folder() as folder:
        (folder / "file").touch()
        with pytest.raises(pw.Error, match=r"rank 0: .*file"):
            model.save_pretrained(folder / "file")
        model.save_pretrained(folder / "folder")


def test_experts_of_another_size_are_refused_before_anything_is_loaded():
    kind, fields, _ = MODELS["mixtral"]
    with shared_folder() as folder:
        publish(kind(kind.config_class(**fields | {"intermediate_size": 24})), folder)
        with pytest.raises(pw.Error, match=r"experts.*Build the module with the sizes"):
            pw.DistributedModel(WORLD, build("mixtral"), PIPELINE).load_weights(folder)


ADAPTERS = {
    "lora": {"target_modules": "all-linear"},
    "head": {"target_modules": ["q_proj"], "modules_to_save": ["norm"]},
    "tied": {"target_modules": ["q_proj", "lm_head"]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_on_a_base_that_no_rank_holds(adapter):
    def adapted():
        with torch.device("meta"):
            base = build("tied")
        net = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **ADAPTERS[adapter]))
        model = pw.DistributedModel(WORLD, net, PIPELINE)
        model.load_weights(folder / "base")
        return model

    plain, batch = build("tied"), seeded(language)
    with shared_folder() as folder:
        publish(plain, folder / "base")
        model = adapted()
        torch.testing.assert_close(logits_of(model, batch), plain(**batch).logits)
        optimizer = train(model, batch)
        logits = logits_of(model, batch)
        assert not torch.allclose(logits, plain(**batch).logits, atol=1e-4)

        model.save_pretrained(folder / "adapter")
        assert not any("down_proj.base_layer" in name or "embed" in name for name in tensors_in(folder / "adapter"))
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(plain), folder / "adapter")
        torch.testing.assert_close(loaded(**batch).logits, logits)

        model.save_pretrained(folder / "merged", merge=True)
        assert json.loads((folder / "merged/config.json").read_text())["tie_word_embeddings"] == (adapter != "tied")
        torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(folder / "merged")(**batch).logits, logits)

        again = adapted()
        again.load_weights(folder / "adapter")
        torch.testing.assert_close(logits_of(again, batch), logits)

        model.save_checkpoint(folder / "run", optimizer, frozen=False)
        assert not any("base_layer" in name for name in tensors_in(folder / "run/checkpoint-000001"))
        again = adapted()
        again.resume(folder / "run", ())
        torch.testing.assert_close(logits_of(again, batch), logits)


def with_prompt():
    return peft.get_peft_model(build("tied"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def with_own_adapter():
    pytest.importorskip("peft", minversion="0.18.2", reason="transformers needs that for add_adapter")
    net = build("tied")
    net.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return net


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [with_prompt, with_own_adapter])
def test_other_kinds_of_adapter_are_saved_and_loaded(make):
    model, again = (pw.DistributedModel(WORLD, make(), PIPELINE) for _ in range(2))
    batch = seeded(language)
    train(model, batch)
    with shared_folder() as folder:
        model.save_pretrained(folder)
        again.load_weights(folder)
        loaded = peft.PeftModel.from_pretrained(build("tied"), folder)
    for logits in (logits_of(again, batch), loaded(**batch).logits):
        torch.testing.assert_close(logits, logits_of(model, batch))
