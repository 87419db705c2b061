"""models/lstm_language_model.cc, operator for operator, as the chain of pieces that a hand-cut pipeline needs.

Parameters are made and initialised in the same order, so one seed gives both the same weights. The batch is
[batch, steps], and everything after it is [steps, batch, ...]. The state starts at zero, and its last value is dropped.
"""

from torch import Tensor, nn
from torch.nn import functional

from bench.race.gpt2 import token_loss


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids.t())


class Layer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.lstm(functional.dropout(x, self.dropout))[0]
        return outputs


class Head(nn.Linear):
    def __init__(self, width: int, vocabulary: int, dropout: float) -> None:
        super().__init__(width, vocabulary)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.dropout(x, self.dropout))


def make_pieces(vocabulary: int, width: int, layers: int, dropout: float) -> list[nn.Module]:
    embedding, head = Embedding(vocabulary, width), Head(width, vocabulary, dropout)
    return [embedding, *(Layer(width, dropout) for _ in range(layers)), head]


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    return token_loss(logits, labels.t())
