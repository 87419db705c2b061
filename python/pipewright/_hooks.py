"""Hooks on activations and modules. Each is called for each microbatch, on the rank that computes its gradient."""

import functools
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree, hooks
from torch.utils._python_dispatch import TorchDispatchMode

from pipewright import _C

_register_hook: Callable[..., Any] = Tensor.register_hook
_watched: set[object] = set()


class _RowWatch(TorchDispatchMode):
    """Notes the first operator that may look at more than one element at a time."""

    found: object = None

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        moves_only = op.is_view or op.overloadpacket.__name__.endswith(("_like", "copy", "copy_", "_fresh"))
        if args and isinstance(args[0], Tensor) and torch.Tag.pointwise not in op.tags and not moves_only:
            self.found = self.found or op
        return op(*args, **(kwargs or {}))


def _watching_rows(hook: Callable[..., Any], *arguments: Any) -> Any:
    """The recorder cannot see into a hook, so the first call of each is watched."""
    inner: Any = hook
    while isinstance(inner, functools.partial):
        inner = inner.func
    code = getattr(inner, "__code__", type(inner))
    if code in _watched:
        return hook(*arguments)
    _watched.add(code)
    gradients = [leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    versions = [gradient._version for gradient in gradients]
    with _RowWatch() as watch:  # type: ignore[no-untyped-call]
        result = hook(*arguments)
    is_new = result is not None and not any(result is argument for argument in arguments)
    if watch.found is not None and (is_new or versions != [gradient._version for gradient in gradients]):
        warnings.warn(
            f"Pipewright: the hook {getattr(inner, '__qualname__', inner)} changes a gradient, and calls "
            f"{watch.found}. It sees one microbatch of one replica at a time, so if it mixes rows, the result differs "
            "from the whole batch's. A hook on a parameter sees the whole batch's gradient.",
            stacklevel=1,
        )
    return result


@functools.wraps(_register_hook)
def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    if not _C.is_activation(tensor) or not tensor.requires_grad:
        return _register_hook(tensor, hook)
    registered: OrderedDict[int, Callable[..., Any]] = OrderedDict()
    handle = hooks.RemovableHandle(registered)
    registered[handle.id] = hook

    def call(gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        result = _watching_rows(hook, gradients[0]) if registered and gradients[0] is not None else None
        return gradients if result is None else [result]

    _C.record_hook([tensor], call, None)
    return handle


class BackwardHook(hooks.BackwardHook):
    """A module's full backward hook needs the gradients on both sides of it, so the two are in one group."""

    def __init__(self, module: Any, user_hooks: Any, user_pre_hooks: Any) -> None:
        each = ([functools.partial(_watching_rows, hook) for hook in some] for some in (user_hooks, user_pre_hooks))
        super().__init__(module, *each)
        self._group: int | None = None

    def _apply_on_tensors(self, fn: Callable[[Any], None], args: Any) -> tuple[Any, list[int] | None]:
        places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
        if not places or not torch.is_grad_enabled():
            return args, None
        # The copies tell the module's uses of a tensor from any others.
        copies = [arg.clone() if place in places else arg for place, arg in enumerate(args)]

        def register(hook: Callable[[Any, Any], Any]) -> None:
            def call(gradients: Sequence[Tensor | None]) -> Any:
                return hook(tuple(gradients), tuple(gradients)) or gradients

            self._group = _C.record_hook([copies[place] for place in places], call, self._group)

        fn(types.SimpleNamespace(register_hook=register))
        return getattr(type(args), "_make", tuple)(copies), places
