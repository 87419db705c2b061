"""One stage of the peer's pipeline, with what the peer and Gloo need of the values that cross a cut.

Gloo sends only contiguous tensors, which neither channels-last images nor the gradients of a concatenation are. And the
peer's split backward detaches a stage's outputs in place, which fails on a view and spoils an input that was passed on.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench.race.task import Chain, Values, as_values


def _to_wire(value: Tensor) -> Tensor:
    """Images travel as [batch, height, width, channels], so one that is channels-last is not copied."""
    return (value.permute(0, 2, 3, 1) if value.dim() == 4 else value).contiguous().detach()


def _from_wire(value: Tensor) -> Tensor:
    return (value.permute(0, 3, 1, 2) if value.dim() == 4 else value).detach()


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return _to_wire(value)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _from_wire(gradients[0])


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return _from_wire(value)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _to_wire(gradients[0])


def _cross(edge: type[torch.autograd.Function], values: Values) -> Values:
    return tuple(edge.apply(value) if value.is_floating_point() else value.detach() for value in values)


class Stage(nn.Module):
    def __init__(self, pieces: Sequence[nn.Module], *, first: bool, last: bool) -> None:
        super().__init__()
        self.chain = Chain(pieces)
        self._first = first
        self._last = last

    def forward(self, *inputs: Tensor) -> Tensor | Values:
        outputs = as_values(self.chain(*(inputs if self._first else _cross(_Enter, inputs))))
        return outputs[0] if self._last else _cross(_Leave, outputs)
