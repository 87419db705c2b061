"""The Accelerator that a Trainer talks to. To it, each replica is one process, however many ranks that has."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, recursively_apply
from torch import Tensor
from torch.utils import _pytree

from pipewright import _C
from pipewright._error import Error
from pipewright._model import DistributedModel
from pipewright._recording import contents_of
from pipewright._world import World
from pipewright.transformers._arguments import Setup


class NeedsWholeBatchError(Error):
    """The loss function gathers over processes, so it cannot be called on the pieces of a batch."""


class Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: torch.optim.Optimizer, model: DistributedModel) -> None:
        super().__init__(optimizer, device_placement=False)
        self._model = model

    def step(self, closure: None = None) -> None:
        self._is_overflow = not self._model.update(self.optimizer)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    distributed_type = DistributedType.NO
    use_distributed = False
    # The engine takes batches from the host, and moves each rank's parameters to its GPU itself.
    device = torch.device("cpu")

    _setup: Setup
    _distributed: Callable[[], DistributedModel]
    _losses: list[Tensor] | None = None
    _sees_piece = False

    @classmethod
    def take_over(cls, stock: Any, setup: Setup, distributed: Callable[[], DistributedModel]) -> None:
        """Turns the Trainer's own into one of these, since only the Trainer knows the arguments to make one with."""
        stock.__class__ = cls
        stock._setup, stock._distributed = setup, distributed
        stock.scaler, stock.native_amp, stock.rng_types = None, False, []
        stock.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self._setup.replicas

    @property
    def process_index(self) -> int:
        return self._distributed().replica() if self.num_processes > 1 else 0

    @property
    def is_main_process(self) -> bool:
        return World.join().rank() == 0

    @property
    def is_local_main_process(self) -> bool:
        return World.join().local_rank() == 0

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        World.join().barrier()

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        self._models.append(model)
        return model

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """What loads data goes on to run the model, as TRL does in its constructor, and the ranks do that together."""
        self._distributed()
        return super().prepare_data_loader(*args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = optimizer if isinstance(optimizer, Optimizer) else Optimizer(optimizer, self._distributed())
        self._optimizers.append(prepared)
        return prepared

    def autocast(self, autocast_handler: None = None) -> contextlib.AbstractContextManager[Any]:
        dtype = self._setup.autocast
        return contextlib.nullcontext() if dtype is None else torch.autocast("cpu", dtype)

    @contextlib.contextmanager
    def collecting_losses(self, *, of_piece: bool) -> Iterator[list[Tensor]]:
        """Inside this block, `backward` only notes its loss, which the engine then differentiates."""
        self._losses, self._sees_piece = [], of_piece
        try:
            yield self._losses
        finally:
            self._losses, self._sees_piece = None, False

    def backward(self, loss: Tensor, **_: Any) -> None:
        if self._losses is None:
            raise Error(
                "training_step calls accelerator.backward itself, so it must run under Pipewright's, and not in its "
                "place. Derive your class from transformers' Trainer, and put the mixin in front of it: "
                "class Pipelined(pipewright.transformers.TrainerMixin, YourTrainer)."
            )
        self._losses.append(loss)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if norm_type != 2:
            raise Error(f"Pipewright clips gradients by their 2-norm, not by norm_type={norm_type}.")
        return torch.tensor(self._distributed().clip_grad_norm(max_norm))

    def gather(self, tensor: Any) -> Any:
        if self._sees_piece:
            raise NeedsWholeBatchError("the loss function gathers over processes.")
        return tensor if self.num_processes == 1 else recursively_apply(self._gather_one, tensor)

    def _gather_one(self, tensor: Tensor) -> Tensor | None:
        rows = torch.atleast_1d(tensor.detach())
        return _C.gather_in_step(contents_of(rows)) if _C.in_step() else self._distributed().gather_replicas(rows)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and all(isinstance(leaf, Tensor) for leaf in _pytree.tree_leaves(input_data)):
            return super().gather_for_metrics(input_data)
        if self.num_processes > 1:
            raise Error("gather_for_metrics takes only tensors from replicas. Gather text with World.all_gather.")
        return input_data

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce_one(one: Tensor) -> Tensor:
            total: Tensor = self.gather(one[None]).sum(0)
            return total / self.num_processes if reduction == "mean" else total

        return recursively_apply(reduce_one, tensor)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad_one(one: Tensor) -> Tensor:
            if not -one.dim() <= dim < one.dim():
                return one
            shape = list(one.shape)
            shape[dim] = int(self.gather(torch.tensor([one.size(dim)])).max()) - one.size(dim)
            padding = one.new_full(shape, pad_index)
            return torch.cat([padding, one] if pad_first else [one, padding], dim)

        return tensor if self.num_processes == 1 else recursively_apply(pad_one, tensor)
