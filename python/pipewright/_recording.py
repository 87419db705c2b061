"""The few Python calls that pass the dispatcher by, and what stands in for them while it is watched."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import checkpoint

from pipewright import _C, _hooks
from pipewright._error import Error


def contents_of(tensor: Tensor) -> Tensor:
    """Inside a step function, this reads an activation, or tells the recorder that a known tensor is read."""
    if _C.lacks_contents(tensor):
        return cast(Tensor, torch.ops.pipewright.read(tensor.detach()))
    _C.note_raw_read(tensor)
    return tensor


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(contents_of(tensor), *args, **kwargs)

    return call


def _traced(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    return lambda tensor: _C.read_traced(read, tensor)


def _on_both_devices(setter: Callable[..., None]) -> Callable[..., None]:
    """A script may turn autocast on for the GPU, while its model turns it off for the device that it sees."""

    @functools.wraps(setter)
    def call(*args: Any) -> None:
        gpu = _C.twin_of_cpu()
        if gpu is None or args[0] not in ("cpu", gpu):
            setter(*args)
            return
        for device in ("cpu", gpu):
            setter(device, *args[1:])

    return call


def _on_plain_tensor(method: Callable[..., Any]) -> Callable[..., Any]:
    """For those that need only a dtype and a device, but would take the tracer's dispatch key for the device."""

    @functools.wraps(method)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _C.lacks_contents(tensor) and not _C.has_label(tensor):
            return method(tensor, *args, **kwargs)
        made = method(torch.empty(0, dtype=tensor.dtype, device="cpu"), *args, **kwargs)
        return made if kwargs.get("device") is not None else made.to(tensor.device)

    return call


def _made_on_host(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """These would copy their numbers to the GPU unseen, and the host would wait for that and for the copy back."""

    @functools.wraps(factory)
    def call(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if device is None:
            return factory(data, *args, **kwargs)
        if isinstance(data, Tensor) or kwargs.get("requires_grad"):
            return factory(data, *args, device=device, **kwargs)
        return factory(data, *args, device="cpu", **kwargs).to(device)

    return call


@contextlib.contextmanager
def _region() -> Iterator[None]:
    _C.enter_region()
    try:
        yield
    finally:
        _C.leave_region()


def _call_as_region(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
    with _region():
        return function(*args)


def _around_region(generator: Callable[..., Iterator[None]]) -> Callable[..., Iterator[None]]:
    """The checkpoint that is not re-entrant calls its function while this generator waits."""

    @functools.wraps(generator)
    def call(*args: Any, **kwargs: Any) -> Iterator[None]:
        with _region():
            yield from generator(*args, **kwargs)

    return call


def _over_replicas(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Without torch.distributed, SyncBatchNorm calls the plain batch norm."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _C.with_synchronized_norms(lambda: forward(*args, **kwargs))

    return call


def _without_scaler(scale: Callable[..., Any]) -> Callable[..., Any]:
    """A scaler would look for overflows in one rank's gradients only."""

    @functools.wraps(scale)
    def call(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            raise Error(
                "a GradScaler cannot scale the loss of a step. Set fp16=true, which scales it and skips an update "
                "after an overflow on any rank, and call model.update(optimizer) in place of scaler.step(optimizer)."
            )
        return outputs

    return call


_STAND_INS = [
    *((Tensor, name, _reading(getattr(Tensor, name))) for name in ("tolist", "numpy", "__repr__")),
    *((Tensor, name, _on_plain_tensor(getattr(Tensor, name))) for name in ("new", "new_tensor")),
    *((Tensor, name, _traced(getattr(Tensor, name))) for name in ("__float__", "__index__", "__int__", "__complex__")),
    (Tensor, "register_hook", _hooks.register_hook),
    (torch.nn.modules.module, "BackwardHook", _hooks.BackwardHook),
    (torch.amp.GradScaler, "scale", _without_scaler(torch.amp.GradScaler.scale)),
    # It would move the weights into one block of memory, which each rank's own weights have to be free to leave.
    (torch.nn.RNNBase, "flatten_parameters", lambda _: None),
    (checkpoint.CheckpointFunction, "apply", staticmethod(_call_as_region)),
    # Its name has a suffix in later versions of PyTorch.
    *(
        (checkpoint, name, _around_region(generator))
        for name, generator in vars(checkpoint).items()
        if name.startswith("_checkpoint_without_reentrant_generator")
    ),
    (torch.nn.SyncBatchNorm, "forward", _over_replicas(torch.nn.SyncBatchNorm.forward)),
]
_GPU_STAND_INS = [
    *((torch, name, _made_on_host(getattr(torch, name))) for name in ("tensor", "as_tensor")),
    *((torch, name, _on_both_devices(getattr(torch, name))) for name in ("set_autocast_enabled", "set_autocast_dtype")),
]


@contextlib.contextmanager
def without_garbage() -> Iterator[None]:
    """An activation in a reference cycle would pass for one that the program keeps, and be computed and sent.

    While the collector rests, all new objects stay in its youngest generation, which is quick to collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in [*_STAND_INS, *(_GPU_STAND_INS if _C.has_gpu() else ())]:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, stand_in)
        yield
