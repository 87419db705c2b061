"""Sends a peer's fp32 linear layers to oneDNN. PyTorch has no switch for that: at full precision it calls its BLAS."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

# Which of a linear layer's three products oneDNN computes: none, the forward's, or all.
LINEARS = ["blas", "onednn_forward", "onednn"]


# These two are custom operators so that torch.compile calls them as they are.
@torch.library.custom_op("race::linear", mutates_args=())
def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, backward_too: bool = False) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], ""))


@torch.library.custom_op("race::weight_gradient", mutates_args=())
def _weight_gradient(gradient: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """This copies both operands, where `linear` would have to transpose one."""
    return torch.mkldnn_linear_backward_weights(gradient.to_mkldnn(), rows.to_mkldnn(), weight, False)[0]


linear.register_fake(lambda rows, weight, *_: rows.new_empty(rows.shape[0], weight.shape[0]))
_weight_gradient.register_fake(lambda gradient, rows, weight: weight.new_empty(weight.shape))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, bool], output: Tensor) -> None:
    rows, weight, bias, ctx.backward_too = inputs
    ctx.save_for_backward(rows, weight)
    ctx.trains_bias = bias is not None and bias.requires_grad


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight = ctx.saved_tensors
    to_rows = to_weight = None

    def outer(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        return cast(Tensor, _weight_gradient(left, right, like)) if ctx.backward_too else left.T @ right

    if ctx.needs_input_grad[0]:
        to_rows = linear(gradient, weight.T, None) if ctx.backward_too else gradient @ weight
    if ctx.needs_input_grad[1]:
        # It must be laid out as the weight is: a split backward stores it as it comes, and fused AdamW ignores strides.
        to_weight = outer(gradient, rows, weight) if weight.is_contiguous() else outer(rows, gradient, weight.T).T
    return to_rows, to_weight, gradient.sum(0) if ctx.trains_bias else None, None


linear.register_autograd(_backward, setup_context=_save)


@contextlib.contextmanager
def linear_layers(choice: str) -> Iterator[None]:
    """Inside it, `functional.linear`, and so every `nn.Linear`, runs as that member of LINEARS says."""

    def replacement(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows: Tensor = linear(x.reshape(-1, x.shape[-1]), weight, bias, choice == "onednn")
        return rows.view(*x.shape[:-1], -1)

    with contextlib.nullcontext() if choice == "blas" else mock.patch.object(functional, "linear", replacement):
        yield
