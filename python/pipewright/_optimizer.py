"""What the engine asks of an optimizer; see engine/update/foreign_optimizer.h."""

import json
from typing import Any

import torch
from torch import Tensor, optim

from pipewright._error import Error

# How many tensors of a parameter's size each keeps, before the options that add one.
_ELEMENTWISE: dict[type, int] = {
    optim.SGD: 0,
    optim.Adagrad: 1,
    optim.ASGD: 1,
    optim.RMSprop: 1,
    optim.Adadelta: 2,
    optim.Adam: 2,
    optim.Adamax: 2,
    optim.AdamW: 2,
    optim.NAdam: 2,
    optim.RAdam: 2,
    optim.Rprop: 2,
}
_ADD_A_TENSOR = ("amsgrad", "centered", "momentum")
# These are single numbers even where the parameter is one too.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def _encode(value: Any) -> object:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (tuple, list)):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        return {"__items__": _encode(list(value.items()))}
    if getattr(value, "ndim", None) == 0 and not isinstance(value, Tensor):  # NumPy's numbers
        return value.item()
    if isinstance(value, Tensor):
        return {
            "__tensor__": value.flatten().tolist(),
            "shape": value.shape,
            "dtype": str(value.dtype).removeprefix("torch."),
        }
    raise Error(
        f"an optimizer keeps a {type(value).__name__}, which cannot be moved or saved. Keep tensors, numbers, text, "
        "lists and dicts."
    )


def _decode(fields: dict[str, Any]) -> object:
    if "__items__" in fields:
        return {tuple(key) if isinstance(key, list) else key: value for key, value in fields["__items__"]}
    return torch.tensor(fields["__tensor__"], dtype=vars(torch).get(fields["dtype"])).view(fields["shape"])


class Adapter:
    def __init__(self, optimizer: optim.Optimizer, *, sharded: bool) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._sharded = sharded
        # Without the module, which changes between versions.
        self.kind = f"python.{type(optimizer).__name__}"

    def groups(self) -> list[tuple[list[Tensor], float, int]]:
        kept = _ELEMENTWISE.get(type(self._optimizer), 2)
        return [
            (group["params"], float(group.get("lr") or 0), kept + sum(bool(group.get(name)) for name in _ADD_A_TENSOR))
            for group in self._optimizer.param_groups
        ]

    def is_elementwise(self) -> bool:
        return type(self._optimizer) in _ELEMENTWISE

    def step(self) -> None:
        fused = [group for group in self._optimizer.param_groups if self._may_fuse(group)]
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not parameter.is_cpu:
                    self._move_state(parameter, counters_too=bool(group.get("fused") or group.get("capturable")))
        try:
            for group in fused:
                group["fused"] = True
            self._optimizer.step()
        finally:
            for group in fused:
                group["fused"] = None

    def _may_fuse(self, group: dict[str, Any]) -> bool:
        """On the CPU, PyTorch's default is a loop that makes a dozen passes over memory."""
        undecided = group.get("fused") is None and group.get("foreach") is None and not group.get("differentiable")
        return (
            type(self._optimizer) in (optim.Adam, optim.AdamW)
            and undecided
            and all(p.is_cpu and p.is_floating_point() and p.is_contiguous() for p in group["params"])
        )

    def _move_state(self, parameter: Tensor, *, counters_too: bool) -> None:
        state = self._optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and (counters_too or name not in _COUNTERS):
                state[name] = value.to(parameter.device)

    def has_state(self, parameter: Tensor) -> bool:
        return bool(self._optimizer.state.get(parameter))

    def read_state(self, parameter: Tensor) -> tuple[dict[str, Tensor], str]:
        """The tensors that are like the parameter or its share, and the rest as JSON."""
        state = self._optimizer.state[parameter]
        alike = {
            name: value
            for name, value in state.items()
            if isinstance(value, Tensor)
            and name not in _COUNTERS
            and value.dtype == parameter.dtype
            and (self._sharded or value.shape == parameter.shape)
        }
        return alike, json.dumps(_encode({name: value for name, value in state.items() if name not in alike}))

    def write_state(self, parameter: Tensor, alike: dict[str, Tensor], rest: str) -> None:
        self._optimizer.state[parameter] = alike | json.loads(rest, object_hook=_decode)

    def erase_state(self, parameter: Tensor) -> None:
        self._optimizer.state.pop(parameter, None)

    def read_options(self) -> str:
        groups = [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in self._optimizer.param_groups
        ]
        return json.dumps(_encode(groups))

    def write_options(self, text: str) -> None:
        for group, saved in zip(self._optimizer.param_groups, json.loads(text, object_hook=_decode), strict=True):
            for name, value in saved.items():
                group[name] = tuple(value) if isinstance(group.get(name), tuple) else value
