"""The few Python calls that pass the dispatcher by, and what stands in for them while it is watched."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from pipewright import _C


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(
            torch.ops.pipewright.read(tensor.detach()) if _C.lacks_contents(tensor) else tensor, *args, **kwargs
        )

    return call


def _on_plain_tensor(method: Callable[..., Any]) -> Callable[..., Any]:
    """For those that need only a dtype and a device, but would take the tracer's dispatch key for the device."""

    @functools.wraps(method)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(torch.empty(0, dtype=tensor.dtype) if _C.lacks_contents(tensor) else tensor, *args, **kwargs)

    return call


def _without_checkpoint(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
    """The planner decides what is recomputed. The form that is not re-entrant does nothing here by itself."""
    return function(*args)


def _over_replicas(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Without torch.distributed, SyncBatchNorm calls the plain batch norm."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _C.with_synchronized_norms(lambda: forward(*args, **kwargs))

    return call


_STAND_INS = [
    *((Tensor, name, _reading(getattr(Tensor, name))) for name in ("tolist", "numpy", "__repr__")),
    *((Tensor, name, _on_plain_tensor(getattr(Tensor, name))) for name in ("new", "new_tensor")),
    (CheckpointFunction, "apply", staticmethod(_without_checkpoint)),
    (torch.nn.SyncBatchNorm, "forward", _over_replicas(torch.nn.SyncBatchNorm.forward)),
]


@contextlib.contextmanager
def recording() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in _STAND_INS:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, stand_in)
        yield
