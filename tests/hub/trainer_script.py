"""Trainer scripts as a user writes them. Between the stock run and ours, only the choice of the class differs."""

import argparse
import json
import os
import random
import signal
import time
from pathlib import Path

import datasets
import numpy as np
import peft
import transformers as hf
import trl

parser = argparse.ArgumentParser()
parser.add_argument("task", choices=["t5", "led", "sft", "dpo"])
parser.add_argument("folder", type=Path)
parser.add_argument("--stock", action="store_true")
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--die-after", type=int)
parser.add_argument("--resume", action="store_true")
flags = parser.parse_args()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["red", "small", "house", "river", "runs", "under", "seven", "green", "trees", "quietly"]


def chosen(stock):
    if flags.stock:
        return stock
    from pipewright.transformers import TrainerMixin

    return type(stock.__name__, (TrainerMixin, stock), {})


def sentences(count):
    draws = random.Random(count)
    return [" ".join(draws.choices(WORDS, k=draws.randint(3, 9))) for _ in range(count)]


def backwards(text):
    return " ".join(reversed(text.split()))


class Killer(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == flags.die_after:
            if state.is_world_process_zero:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)


ARGUMENTS = {
    "output_dir": str(flags.folder),
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": flags.accumulate,
    "max_steps": 4,
    "learning_rate": 1e-4,
    "warmup_steps": 1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "bf16": False,
    "disable_tqdm": True,
}


def seq2seq(model, tokenizer, **more):
    def rows(count):
        return [tokenizer("reverse: " + text, text_target=backwards(text)) for text in sentences(count)]

    def metrics(predicted):
        tokens = np.maximum(predicted.predictions, 0)
        return {"length": float((tokens > 0).sum(1).mean()), "checksum": float((tokens.sum(1) * np.arange(4)).sum())}

    return chosen(hf.Seq2SeqTrainer)(
        model=model,
        args=hf.Seq2SeqTrainingArguments(**ARGUMENTS | more, predict_with_generate=True, generation_max_length=10),
        train_dataset=rows(48),
        eval_dataset=rows(4),
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=metrics,
    )


def t5():
    name = "google-t5/t5-small"
    return seq2seq(
        hf.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0), hf.AutoTokenizer.from_pretrained(name)
    )


def led():
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in LED_SIDE.items()}
    config = hf.LEDConfig(vocab_size=len(tokenizer), d_model=16, attention_window=4, dropout=0, pad_token_id=0, **sizes)
    return seq2seq(
        hf.LEDForConditionalGeneration(config), tokenizer, per_device_train_batch_size=1, fp16=True, learning_rate=1e-2
    )


LED_SIDE = {"layers": 4, "attention_heads": 2, "ffn_dim": 32}


def with_lora(kind, config, row):
    return chosen(kind)(
        model=hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
        args=config(**ARGUMENTS),
        train_dataset=datasets.Dataset.from_list([row(text) for text in sentences(48)]),
        eval_dataset=datasets.Dataset.from_list([row(text) for text in sentences(4)]),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )


def sft():
    return with_lora(
        trl.SFTTrainer, trl.SFTConfig, lambda text: {"prompt": text + ":", "completion": " " + backwards(text)}
    )


def dpo():
    def row(text):
        return {"prompt": text + ":", "chosen": " " + backwards(text), "rejected": " " + text[:9]}

    return with_lora(trl.DPOTrainer, trl.DPOConfig, row)


hf.set_seed(0)
trainer = globals()[flags.task]()
trainer.add_callback(Killer())
trainer.train(resume_from_checkpoint=flags.resume)
trainer.save_model(flags.folder / "final")
if trainer.is_world_process_zero():
    (flags.folder / "history.json").write_text(json.dumps(trainer.state.log_history))
