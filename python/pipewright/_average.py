import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from pipewright import _C
from pipewright._error import Error

if TYPE_CHECKING:
    from pipewright._model import DistributedModel


class WeightAverage(Optimizer):
    """An exponential moving average of a model's trainable parameters. Its two methods are collective.

    The averages are an optimizer's state, so they live, are sharded and are saved as that is. Pass this object along
    with the optimizers to `prepare`, `save_checkpoint` and `resume`.
    """

    def __init__(self, model: "DistributedModel", decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise Error(f"the decay of a WeightAverage is from 0 to 1, such as 0.999, not {decay}.")
        super().__init__([p for p in model.module.parameters() if p.requires_grad], {"decay": decay})
        self._model = model
        self._is_swapping = False
        self._is_applied = False

    def update(self) -> None:
        """Moves the averages toward the weights. The first call copies them."""
        if self._is_applied:
            raise Error("a WeightAverage cannot be updated while it is applied. Call update() after the `with` block.")
        self._run(swap=False)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averages for its weights inside this block, to evaluate or save them."""
        self._run(swap=True)
        try:
            yield
        finally:
            self._run(swap=True)

    def _run(self, *, swap: bool) -> None:
        """The engine steps the parameters that have gradients, so each stands in for its own."""
        local = [p for p in self.param_groups[0]["params"] if not _C.lacks_contents(p)]
        gradients = [parameter.grad for parameter in local]
        self._is_swapping = swap
        try:
            for parameter in local:
                parameter.grad = parameter.detach()
            self._model.update(self)
            self._is_applied ^= swap
        finally:
            for parameter, gradient in zip(local, gradients, strict=True):
                parameter.grad = gradient

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                average = self.state.get(parameter, {}).get("average")
                if self._is_swapping and average is not None:
                    weight = parameter.clone()
                    parameter.copy_(average)
                    average.copy_(weight)
                elif average is not None:
                    average.lerp_(parameter, 1 - group["decay"])
                elif not self._is_swapping:
                    self.state[parameter]["average"] = parameter.detach().clone()
