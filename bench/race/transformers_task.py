"""An unmodified `transformers` model with random weights, and the batch that every contestant trains it on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bench.race.lora import add_adapters
from bench.race.workload import Workload

IGNORED_LABEL = -100
BERT_LABELLED_SHARE = 0.15

type Batch = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True)
class TransformersTask:
    net: Any  # a transformers.PreTrainedModel
    batch: Batch  # its keyword arguments; each label that is not ignored is one term of the loss

    def part(self, index: int, count: int) -> "TransformersTask":
        """The same model, with one of `count` equal parts of the batch."""
        return TransformersTask(self.net, {name: rows.chunk(count)[index] for name, rows in self.batch.items()})


def model_loss(net: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = net(**batch).loss
    return loss


def _sizes(options: Mapping[str, Any]) -> dict[str, int]:
    return {
        "hidden_size": options["width"],
        "intermediate_size": options["feed_forward"],
        "num_hidden_layers": options["layers"],
        "num_attention_heads": options["heads"],
    }


def _dropouts(options: Mapping[str, Any]) -> dict[str, float]:
    return dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), options["dropout"])


def _tokens(workload: Workload, length: str = "sequence") -> Tensor:
    return torch.randint(workload.options["vocabulary"], (workload.batch, workload.options[length]))


def gpt2_task(workload: Workload) -> TransformersTask:
    options = workload.options
    config = transformers.GPT2Config(
        vocab_size=options["vocabulary"],
        n_positions=options["sequence"],
        n_embd=options["width"],
        n_layer=options["layers"],
        n_head=options["heads"],
        use_cache=False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), options["dropout"]),
    )
    net = transformers.GPT2LMHeadModel(config)
    ids = _tokens(workload)
    return TransformersTask(net, {"input_ids": ids, "labels": ids})


def llama_task(workload: Workload) -> TransformersTask:
    options = workload.options
    config = transformers.LlamaConfig(
        vocab_size=options["vocabulary"],
        max_position_embeddings=options["sequence"],
        num_key_value_heads=options["key_heads"],
        use_cache=False,
        **_sizes(options),
    )
    net = transformers.LlamaForCausalLM(config)
    ids = _tokens(workload)
    labels = ids.clone()
    labels[:, 0] = IGNORED_LABEL  # nothing comes before it to predict it
    return TransformersTask(net, {"input_ids": ids, "labels": labels})


def llama_chat_task(workload: Workload) -> TransformersTask:
    task, sequence = llama_task(workload), workload.options["sequence"]
    lengths = torch.linspace(max(sequence // 8, 2), sequence, workload.batch).round().long()
    lengths = lengths[torch.randperm(workload.batch), None]
    positions = torch.arange(sequence)
    padding, prompt = positions >= lengths, positions < lengths // 2
    batch = {
        "input_ids": task.batch["input_ids"].masked_fill(padding, 0),
        "attention_mask": (~padding).long(),
        "labels": task.batch["labels"].masked_fill(padding | prompt, IGNORED_LABEL),
    }
    return TransformersTask(task.net, batch)


def lora_task(workload: Workload) -> TransformersTask:
    task = llama_task(workload)
    add_adapters(task.net, workload.options["rank"])
    return task


def bert_task(workload: Workload) -> TransformersTask:
    options = workload.options
    config = transformers.BertConfig(vocab_size=options["vocabulary"], **_sizes(options), **_dropouts(options))
    net = transformers.BertForMaskedLM(config)
    ids = _tokens(workload)
    labelled = torch.randperm(ids.numel()).view_as(ids) < BERT_LABELLED_SHARE * ids.numel()
    mask_token = options["vocabulary"] - 1
    batch = {"input_ids": ids.masked_fill(labelled, mask_token), "labels": ids.masked_fill(~labelled, IGNORED_LABEL)}
    return TransformersTask(net, batch)


def t5_task(workload: Workload) -> TransformersTask:
    options = workload.options
    config = transformers.T5Config(
        vocab_size=options["vocabulary"],
        d_model=options["width"],
        d_kv=options["width"] // options["heads"],
        d_ff=options["feed_forward"],
        num_layers=options["layers"],
        num_heads=options["heads"],
        dropout_rate=options["dropout"],
        decoder_start_token_id=0,
        use_cache=False,
    )
    net = transformers.T5ForConditionalGeneration(config)
    return TransformersTask(net, {"input_ids": _tokens(workload), "labels": _tokens(workload, "target")})


def vit_task(workload: Workload) -> TransformersTask:
    options, side = workload.options, workload.options["side"]
    config = transformers.ViTConfig(
        image_size=side, patch_size=options["patch"], num_labels=options["classes"], **_sizes(options)
    )
    net = transformers.ViTForImageClassification(config)
    images = torch.randn(workload.batch, config.num_channels, side, side)
    labels = torch.randint(options["classes"], (workload.batch,))
    return TransformersTask(net, {"pixel_values": images, "labels": labels})


TASKS = {
    "gpt2": gpt2_task,  # for the `python` contestant alone
    "llama": llama_task,
    "llama_chat": llama_chat_task,
    "lora": lora_task,
    "bert": bert_task,
    "t5": t5_task,
    "vit": vit_task,
}


def make_transformers_task(workload: Workload) -> TransformersTask:
    """It is on the CPU, whatever the workload's device."""
    torch.manual_seed(0)
    return TASKS[workload.model](workload)
