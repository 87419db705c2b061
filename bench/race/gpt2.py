"""models/gpt2.cc, operator for operator, as the chain of pieces that a hand-cut pipeline needs.

Parameters are made and initialised in the same order, so one seed gives both the same weights.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Embeddings(nn.Module):
    def __init__(self, vocabulary: int, positions: int, width: int, dropout: float) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(positions, width)
        self.dropout = dropout

    def forward(self, ids: Tensor) -> Tensor:
        return functional.dropout(self.wte(ids) + self.wpe(torch.arange(ids.size(1), device=ids.device)), self.dropout)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.t(), self.bias)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.c_attn = Projection(width, 3 * width)
        self.c_proj = Projection(width, width)
        self.heads = heads
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.c_attn(self.ln_1(x)).chunk(3, dim=2)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout, is_causal=True)
        return x + functional.dropout(self.c_proj(mixed.transpose(1, 2).flatten(2)), self.dropout)


class Mlp(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.ln_2 = nn.LayerNorm(width)
        self.c_fc = Projection(width, 4 * width)
        self.c_proj = Projection(4 * width, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.c_fc(self.ln_2(x)), approximate="tanh")
        return x + functional.dropout(self.c_proj(hidden), self.dropout)


class Head(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def make_pieces(vocabulary: int, sequence: int, width: int, layers: int, heads: int, dropout: float) -> list[nn.Module]:
    embeddings = Embeddings(vocabulary, sequence, width, dropout)
    pieces: list[nn.Module] = [embeddings]
    for _ in range(layers):
        pieces += [Attention(width, heads, dropout), Mlp(width, dropout)]
    pieces += [nn.LayerNorm(width), Head(embeddings.wte)]

    for name, parameter in nn.ModuleList(pieces).named_parameters():
        if name.endswith(".bias"):
            nn.init.zeros_(parameter)
        elif parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers) if name.endswith("c_proj.weight") else 0.02)
    return pieces


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
