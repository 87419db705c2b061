"""A peer that has the whole model on each of its ranks."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Unsplit:
    module: nn.Module
    loss: Callable[[], Tensor]

    def compiled(self) -> "Unsplit":
        return Unsplit(self.module, torch.compile(self.loss))

    def compute_gradients(self) -> float:
        loss = self.loss()
        loss.backward()
        return loss.item()


def replicate(module: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, forward_sync_buffers=False)
