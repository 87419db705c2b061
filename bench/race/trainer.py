"""A peer that runs all of the model on each of its ranks."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Unsplit:
    module: nn.Module
    loss: Callable[[], Tensor]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def compiled(self) -> "Unsplit":
        return Unsplit(self.module, torch.compile(self.loss))

    def compute_gradients(self) -> float:
        with self.context():
            loss = self.loss()
            loss.backward()
        return loss.item()


def replicate(module: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, forward_sync_buffers=False)
