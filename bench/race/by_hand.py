"""The same losses as a user would tune them: no work on padding, and logits only where there is a label.

What depends on the batch alone is done once, outside the step, as a data loader would do it.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from bench.race.transformers_task import IGNORED_LABEL, TransformersTask


def _attend_within_rows(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, lengths: list[int], **options: Any
) -> tuple[Tensor, None]:
    """Each of [1, heads, tokens, width] is cut back into its rows. A mask would cost the square of all the tokens."""
    rows = [
        functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=options["scaling"], enable_gqa=True)
        for q, k, v in zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    ]
    return torch.cat([row.transpose(1, 2) for row in rows], 1), None


def _labelled(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The places of the labels that count, and those labels."""
    places = (labels != IGNORED_LABEL).nonzero()[:, 0]
    return places, labels[places]


def packed_llama_loss(task: TransformersTask) -> Callable[[], Tensor]:
    net, batch = task.net, task.batch
    transformers.AttentionInterface.register("within_rows", _attend_within_rows)
    net.set_attn_implementation("within_rows")

    real = batch["attention_mask"].bool()
    lengths = real.sum(1).tolist()
    ids, positions = batch["input_ids"][real][None], real.nonzero()[None, :, 1]
    next_labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
    places, labels = _labelled(next_labels[real])

    def loss() -> Tensor:
        hidden = net.model(ids, position_ids=positions, lengths=lengths).last_hidden_state
        return functional.cross_entropy(net.lm_head(hidden[0].index_select(0, places)), labels)

    return loss


def sparse_bert_loss(task: TransformersTask) -> Callable[[], Tensor]:
    places, labels = _labelled(task.batch["labels"].flatten())

    def loss() -> Tensor:
        hidden = task.net.bert(task.batch["input_ids"]).last_hidden_state
        return functional.cross_entropy(task.net.cls(hidden.flatten(0, 1).index_select(0, places)), labels)

    return loss


LOSSES = {"llama_chat": packed_llama_loss, "bert": sparse_bert_loss}
