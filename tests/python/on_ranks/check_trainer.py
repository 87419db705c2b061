"""Our Trainer against the stock one in one process, which accumulates the batches of all replicas."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import pipewright as pw
from pipewright import transformers as ours
from tests.python.on_ranks.architectures import BART, TEXT, VOCABULARY
from tests.python.on_ranks.twins import (
    WORLD,
    assert_same,
    expect_warnings,
    hide_launcher,
    seeded,
    shared_folder,
    state_of,
)

PIPELINE = {"partitions": WORLD.size()}
REPLICAS = {"partitions": WORLD.size() // 2, "ddp": True}
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "warmup_steps": 1,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "include_num_input_tokens_seen": "non_padding",
}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT))


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))


def bart():
    return hf.BartForConditionalGeneration(hf.BartConfig(dropout=0, **BART))


def rows(count):
    draws = torch.Generator().manual_seed(count)
    return [{"input_ids": torch.randint(3, VOCABULARY, (4 + i % 7,), generator=draws)} for i in range(count)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def metrics(predicted):
    first = predicted.predictions[0] if isinstance(predicted.predictions, tuple) else predicted.predictions
    return {
        "rows": len(first),
        "checksum": float(np.sum(first[:, :4].reshape(len(first), -1).T * np.arange(len(first)))),
    }


def make(kind, folder, model=llama, layout=None, more=None, **arguments):
    arguments = ARGUMENTS | arguments
    own = {"pipewright": layout} if issubclass(kind, ours.TrainerMixin) else {}
    if not own and layout.get("ddp"):
        arguments["gradient_accumulation_steps"] *= 2
    fields = {"train_dataset": rows(24), "eval_dataset": rows(8), "compute_metrics": metrics} | (more or {})
    args = hf.Seq2SeqTrainingArguments(str(folder), **arguments)
    return kind(model=seeded(model), args=args, data_collator=collate, **own, **fields)


def history(trainer, after=0):
    left_out = ("runtime", "second", "preparation", "train_loss", "flos")
    return [
        {name: value for name, value in entry.items() if not any(word in name for word in left_out)}
        for entry in trainer.state.log_history
        if entry["step"] > after
    ]


def assert_same_run(trainer, stock, tolerance=1e-4):
    assert len(history(trainer)) > 3
    for own, theirs in zip(history(trainer), history(stock), strict=True):
        assert own == pytest.approx(theirs, rel=tolerance)
    assert_same(trainer.pipewright.gather_state(), state_of(stock.model), 10 * tolerance)


def compare(kind, mixed, folder, **arguments):
    with tempfile.TemporaryDirectory() as own_folder:
        stock = make(kind, own_folder, **arguments)
        stock.train()
    trainer = make(mixed, folder, **arguments)
    trainer.train()
    assert_same_run(trainer, stock)
    return trainer, stock


@pytest.fixture
def folder(monkeypatch):
    hide_launcher(monkeypatch)
    with shared_folder() as shared:
        yield shared


@pytest.mark.parametrize(
    "layout",
    [
        PIPELINE,
        PIPELINE | {"microbatches": 1},
        REPLICAS | {"microbatches": 2},
        REPLICAS | {"sharded_data_parallel_degree": 2},
        {"layout": "auto"},
    ],
    ids=str,
)
def test_logs_metrics_and_weights_are_the_stock_ones(layout, folder):
    with expect_warnings():
        compare(hf.Trainer, ours.Trainer, folder, layout=layout, eval_on_start=True)


def test_generation_with_label_smoothing(folder):
    more = {"predict_with_generate": True, "generation_max_length": 6, "label_smoothing_factor": 0.1}
    trainer, stock = compare(hf.Seq2SeqTrainer, ours.Seq2SeqTrainer, folder, model=bart, layout=PIPELINE, **more)
    ids = collate(rows(2))["input_ids"]
    assert torch.equal(trainer.model.generate(ids, max_new_tokens=4), stock.model.generate(ids, max_new_tokens=4))
    torch.testing.assert_close(trainer.model(ids).logits, stock.model(ids).logits, atol=1e-4, rtol=1e-3)


def test_a_last_evaluation_batch_that_does_not_fill_the_replicas(folder):
    predicted = make(ours.Trainer, folder, layout=REPLICAS).predict(rows(7))
    expected = make(hf.Trainer, folder, layout=REPLICAS).predict(rows(7))
    assert predicted.predictions.shape == expected.predictions.shape
    np.testing.assert_array_equal(predicted.label_ids, expected.label_ids)
    np.testing.assert_allclose(predicted.predictions[:, :4], expected.predictions[:, :4], atol=1e-5)


@pytest.mark.parametrize(("model", "generates"), [(llama, False), (bart, True)])
def test_predicting_without_labels_before_any_training(model, generates, folder):
    predicted = []
    for kind in (ours.Seq2SeqTrainer, hf.Seq2SeqTrainer):
        trainer = make(kind, folder, model, PIPELINE, predict_with_generate=generates, generation_max_length=4)
        trainer.data_collator = lambda rows: {"input_ids": collate(rows)["input_ids"]}
        predicted.append(trainer.predict(rows(4)).predictions)
    np.testing.assert_allclose(*predicted, atol=1e-5)


def test_a_second_trainer_must_keep_the_precision(folder):
    first = make(ours.Trainer, folder, layout=PIPELINE)
    loss = first.evaluate()["eval_loss"]
    assert make(ours.Trainer, folder, lambda: first.model, PIPELINE).evaluate()["eval_loss"] == pytest.approx(loss)
    second = make(ours.Trainer, folder, lambda: first.model, PIPELINE)
    second._setup = dataclasses.replace(second._setup, autocast=torch.bfloat16)
    with pytest.raises(pw.Error, match=r"torch\.float32, and this one has .*torch\.bfloat16"):
        second.evaluate()


class Contrasting(hf.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs.pop("labels")
        outputs = model(**inputs)
        scores = outputs.logits[:, 0] @ outputs.logits[:, 2].T
        loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))
        return (loss, outputs) if return_outputs else loss


class Gathering(Contrasting):
    total = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True)
        self.total += self.accelerator.gather_for_metrics(outputs.logits[:, 0].square().sum(1)).sum().item()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.filterwarnings("ignore:Pipewright")
@pytest.mark.parametrize("kind", [Contrasting, Gathering])
def test_an_overridden_loss_sees_each_replicas_whole_batch(kind, folder):
    mixed = type("Mixed", (ours.TrainerMixin, kind), {})
    trainer, stock = compare(kind, mixed, folder, layout=REPLICAS | {"microbatches": 2})
    assert getattr(trainer, "total", 0) == pytest.approx(getattr(stock, "total", 0), rel=1e-4)


@pytest.mark.parametrize("model", [llama, lora])
def test_resuming_in_mid_epoch_under_another_layout_and_loading_the_best(model, folder):
    saving = {"model": model, "save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    saving |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": model is lora}
    first, stock = compare(hf.Trainer, ours.Trainer, folder, layout=REPLICAS, **saving)
    assert Path(first.state.best_model_checkpoint).name == Path(stock.state.best_model_checkpoint).name

    WORLD.barrier()
    for step in (4, 6):
        (folder / f"checkpoint-{step}/trainer_state.json").unlink(missing_ok=True)
    WORLD.barrier()
    second = make(ours.Trainer, folder, layout=PIPELINE, gradient_accumulation_steps=4, **saving)
    second.train(resume_from_checkpoint=True)
    assert_same_run(second, stock)

    second.model.save_pretrained(folder / "final")
    loaded = (
        peft.PeftModel.from_pretrained(seeded(llama), folder / "final")
        if model is lora
        else hf.AutoModelForCausalLM.from_pretrained(folder / "final")
    )
    assert_same(state_of(loaded), state_of(stock.model), 1e-3)
    if model is lora:
        assert_same(state_of(second.model.merge_and_unload()), state_of(stock.model.merge_and_unload()), 1e-3)


def test_resuming_what_the_stock_trainer_saved(folder):
    with tempfile.TemporaryDirectory() as own_folder:
        stock = make(hf.Trainer, own_folder, layout=PIPELINE, save_strategy="steps", save_steps=4)
        stock.train()
        trainer = make(ours.Trainer, folder, layout=PIPELINE)
        trainer.train(resume_from_checkpoint=f"{own_folder}/checkpoint-4")
    assert_same_run(trainer, stock)


@pytest.mark.filterwarnings("ignore:Pipewright")
def test_a_model_on_the_meta_device_loads_its_weights_and_gets_a_new_head(folder):
    if WORLD.rank() == 0:
        seeded(llama).save_pretrained(folder / "base")
    WORLD.barrier()

    def classifier():
        return hf.AutoModelForSequenceClassification.from_pretrained(
            folder / "base", device_map="meta", use_kernels=False
        )

    state = make(ours.Trainer, folder, model=classifier, layout=PIPELINE).pipewright.gather_state()
    assert 0.01 < state.pop("score.weight").std() < 0.04
    assert_same(state, {name: one for name, one in state_of(seeded(llama)).items() if "lm_head" not in name}, 0)


def test_the_layout_comes_from_the_environment(folder, monkeypatch):
    monkeypatch.setenv("PIPEWRIGHT_CONFIG", f"partitions={WORLD.size() // 2},ddp=true")
    assert make(ours.Trainer, folder).args.world_size == 2


@pytest.mark.parametrize("argument", [{"auto_find_batch_size": True}, {"fp16_full_eval": True}, {"optim": "lomo"}])
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(argument, folder):
    with pytest.raises(pw.Error, match=f"cannot honour the training argument {next(iter(argument))}"):
        make(ours.Trainer, folder, layout=PIPELINE, **argument)
