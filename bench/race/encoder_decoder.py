"""models/encoder_decoder.cc, operator for operator, as the chain of pieces that a hand-cut pipeline needs.

Parameters are made and initialised in the same order, so one seed gives both the same weights. Each piece takes the
stream that it works on, and then what it or a later piece needs:

    in the encoder   source, source mask, embedded target, target mask
    in the decoder   target, target mask, memory, source mask
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.race.gpt2 import Head

IGNORED_LABEL = -100


class Embeddings(nn.Module):
    """Embeds the target too. The peer's split backward loses the gradients of a branch that no stage input feeds."""

    def __init__(self, vocabulary: int, positions: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(positions, width))
        self.dropout = dropout

    def embed(self, ids: Tensor) -> Tensor:
        tokens = self.embedding(ids) * math.sqrt(self.embedding.embedding_dim)
        return functional.dropout(tokens + self.positions.narrow(0, 0, ids.size(1)), self.dropout)

    def forward(self, source: Tensor, source_mask: Tensor, target: Tensor, target_mask: Tensor) -> tuple[Tensor, ...]:
        causal = torch.ones(target.size(1), target.size(1), dtype=torch.bool, device=target.device).tril()
        return self.embed(source), source_mask[:, None, None], self.embed(target), target_mask[:, None, None] & causal


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.heads = heads
        self.dropout = dropout

    def attend(self, x: Tensor, mask: Tensor, memory: Tensor | None = None) -> Tensor:
        normed = self.norm(x)
        attended = normed if memory is None else memory
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed), self.key(attended), self.value(attended))
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, self.dropout)
        return x + functional.dropout(self.output(mixed.transpose(1, 2).flatten(2)), self.dropout)


class SelfAttention(Attention):
    def forward(self, x: Tensor, mask: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return self.attend(x, mask), mask, *others


class CrossAttention(Attention):
    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor) -> tuple[Tensor, ...]:
        return self.attend(x, memory_mask, memory), mask, memory, memory_mask


class LastCrossAttention(Attention):
    """Nothing after it reads the memory or a mask, so they travel no further."""

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        return self.attend(x, memory_mask, memory)


class FeedForward(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)
        self.dropout = dropout

    def forward(self, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        hidden = functional.gelu(self.expand(self.norm(x)))
        return x + functional.dropout(self.contract(hidden), self.dropout), *others


class EncoderNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, source: Tensor, source_mask: Tensor, target: Tensor, target_mask: Tensor) -> tuple[Tensor, ...]:
        return target, target_mask, self.norm(source), source_mask


def make_pieces(vocabulary: int, sequence: int, width: int, layers: int, heads: int, dropout: float) -> list[nn.Module]:
    embeddings = Embeddings(vocabulary, sequence, width, dropout)
    encoder: list[nn.Module] = []
    decoder: list[nn.Module] = []
    for layer in range(layers):
        cross = LastCrossAttention if layer == layers - 1 else CrossAttention
        encoder += [SelfAttention(width, heads, dropout), FeedForward(width, dropout)]
        decoder += [SelfAttention(width, heads, dropout), cross(width, heads, dropout), FeedForward(width, dropout)]
    nn.init.normal_(embeddings.embedding.weight, std=1 / math.sqrt(width))
    return [embeddings, *encoder, EncoderNorm(width), *decoder, nn.LayerNorm(width), Head(embeddings.embedding)]


def padded_loss(logits: Tensor, labels: Tensor, labels_per_row: float) -> Tensor:
    """Given the whole batch's `labels_per_row`, the mean of this over equal parts is the mean over all real labels."""
    total = functional.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum"
    )
    return total / (labels_per_row * labels.size(0))
