import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipewright import _C


class _SharingActivations(TorchFunctionMode):
    """A module may have kept an activation of a step that never ran, which cannot be copied."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_shared = function is Tensor.__deepcopy__ and _C.lacks_contents(args[0])
        return args[0] if is_shared else function(*args, **(kwargs or {}))


def copy_with(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
    """A plain copy of a module that may be spread over ranks. `tensors` has all parameters, real or meta."""
    replacements: dict[int, Any] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if id(parameter) not in replacements or replacements[id(parameter)].is_meta:
            replacements[id(parameter)] = nn.Parameter(tensors[name], parameter.requires_grad)
    with _SharingActivations():
        twin = copy.deepcopy(module, replacements)
    # What was put in the place of a method would go on calling the original.
    for one in twin.modules():
        for name in [name for name in vars(one) if callable(getattr(type(one), name, None))]:
            if not isinstance(vars(one)[name], nn.Module):
                del vars(one)[name]
    return twin
