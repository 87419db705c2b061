"""What the engine asks of an optimizer; see engine/parameters/foreign_optimizer.h."""

import sys
from collections import deque
from typing import Any

from torch import Tensor, optim

from pipewright import _C
from pipewright._average import WeightAverage
from pipewright._optimizer_reach import reaches_across_parameters
from pipewright._state_dict import StateDict, has_stock_loading, parameters_of, with_wrapped
from pipewright._state_tree import Codec, Tree

# How many tensors of a parameter's size each keeps, before the options that add one.
_ELEMENTWISE: dict[type, int] = {
    optim.SGD: 0,
    optim.Adagrad: 1,
    optim.ASGD: 1,
    optim.RMSprop: 1,
    WeightAverage: 1,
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


def _live_states_of(optimizer: optim.Optimizer) -> list[dict[Tensor, Any]]:
    """The optimizer's own `state` comes first. A wrapper may share it with the optimizer inside."""
    return list({id(one.state): one.state for one in with_wrapped(optimizer) if hasattr(one, "state")}.values())


def _pack(codec: Codec, state: object) -> Tree:
    """The tensors that sharding would split stand beside the tree, under their own names."""
    if not isinstance(state, dict):
        return codec.encode(state)
    named = {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and isinstance(name, str) and name.isidentifier() and name not in _COUNTERS
    }
    tensors, text = codec.encode({name: value for name, value in state.items() if name not in named})
    return named | tensors, text


def _unpack(codec: Codec, tree: Tree) -> Any:
    named = {name: tensor for name, tensor in tree[0].items() if not name.startswith("#")}
    return named | codec.decode(tree) if named else codec.decode(tree)


def _move(state: Any, parameter: Tensor, *, counters_too: bool) -> None:
    """State that was read or received is on the CPU."""
    if isinstance(state, Tensor) and state.is_cpu:
        _C.replace_contents(state, state.to(parameter.device))
    elif isinstance(state, dict):
        others = [value for name, value in state.items() if counters_too or name not in _COUNTERS]
        _move(others, parameter, counters_too=counters_too)
    elif isinstance(state, (list, tuple, deque)):
        for member in state:
            _move(member, parameter, counters_too=counters_too)


def _widen(state: dict[str, Any], parameter: Tensor) -> None:
    """A stock optimizer's state may be from before its parameter became an fp32 master."""
    for name, value in state.items():
        if isinstance(value, Tensor) and name not in _COUNTERS and value.dtype != parameter.dtype:
            state[name] = value.to(parameter.dtype)


def caller_treats_parameters_apart() -> bool:
    """Whether the code that is reading a gradient is known to use it for that parameter alone."""
    frame = sys._getframe().f_back
    # A generator expression runs in a frame of its own.
    while frame is not None and frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and (
        frame.f_code.co_name in ("zero_grad", "clip_grad_value_")
        or frame.f_globals.get("__name__", "").startswith("torch.optim.")
    )


class Adapter:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._live_states = _live_states_of(optimizer)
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

    def reaches_across_parameters(self) -> bool:
        return not self.is_elementwise() and reaches_across_parameters(
            self._optimizer, is_sparse=self.needs_sparse_gradients()
        )

    def needs_sparse_gradients(self) -> bool:
        return any(isinstance(one, optim.SparseAdam) for one in with_wrapped(self._optimizer))

    def ignores_gradients(self) -> bool:
        return isinstance(self._optimizer, WeightAverage)

    def step(self) -> None:
        fused = [group for group in self._optimizer.param_groups if self._may_fuse(group)]
        try:
            for group in fused:
                group["fused"] = True
            for group in self._optimizer.param_groups:
                self._bring_state_to(group)
            self._optimizer.step()
        finally:
            for group in fused:
                group["fused"] = None

    def _bring_state_to(self, group: dict[str, Any]) -> None:
        counters_too = bool(group.get("fused") or group.get("capturable"))
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            states = [state.get(parameter) for state in self._live_states]
            if not parameter.is_cpu:
                _move(states, parameter, counters_too=counters_too)
            if self.is_elementwise() and states[0]:
                _widen(states[0], parameter)

    def _may_fuse(self, group: dict[str, Any]) -> bool:
        """PyTorch's default makes a dozen passes over memory, on any device."""
        undecided = group.get("fused") is None and group.get("foreach") is None and not group.get("differentiable")
        return (
            type(self._optimizer) in (optim.Adam, optim.AdamW)
            and undecided
            and all(p.is_floating_point() and p.is_contiguous() for p in group["params"])
        )

    def has_state(self, parameter: Tensor) -> bool:
        return any(state.get(parameter) for state in self._live_states)

    def erase_state(self, parameter: Tensor) -> None:
        for state in self._live_states:
            state.pop(parameter, None)

    def read_states(self) -> dict[int, Tree]:
        """The key is the place of a parameter among those of all groups."""
        parameters = parameters_of(self._optimizer)
        codec = Codec(parameters)
        states = {
            place: [state.get(parameter) for state in self._live_states]
            for place, parameter in enumerate(parameters)
            if self.has_state(parameter)
        }
        return {place: _pack(codec, each[0] if len(each) == 1 else each) for place, each in states.items()}

    def write_states(self, trees: dict[int, Tree]) -> None:
        parameters = parameters_of(self._optimizer)
        codec = Codec(parameters)
        for place, parameter in enumerate(parameters):
            self.erase_state(parameter)
            value = _unpack(codec, trees[place]) if place in trees else None
            each = value if len(self._live_states) > 1 and isinstance(value, list) else [value]
            for state, own in zip(self._live_states, each, strict=False):
                if own is not None:
                    state[parameter] = own

    def save_state(self) -> tuple[dict[int, Tree], Tree, Tree]:
        codec, whole = Codec(parameters_of(self._optimizer)), StateDict(self._optimizer)
        if self._forgets_inner_state():
            trees = self.read_states()
        else:
            trees = {place: _pack(codec, state) for place, state in whole.by_place.items()}
        return trees, codec.encode(whole.options), codec.encode(whole.rest)

    def load_state(self, trees: dict[int, Tree], groups: Tree, rest: Tree) -> None:
        codec = Codec(parameters_of(self._optimizer))
        if not rest[1]:
            self._load_first_format(trees, codec.decode(groups))
            return
        is_direct = self._forgets_inner_state()
        whole = StateDict(self._optimizer)
        whole.options = [own | saved for own, saved in zip(whole.options, codec.decode(groups), strict=True)]
        whole.rest = codec.decode(rest)
        if not has_stock_loading(self._optimizer):
            for tensor in (tensor for tensors, _ in trees.values() for tensor in tensors.values()):
                _C.fill_deferred(tensor)
        whole.by_place = {} if is_direct else {place: _unpack(codec, tree) for place, tree in trees.items()}
        whole.load()
        self._live_states = _live_states_of(self._optimizer)
        if is_direct:
            self.write_states(trees)

    def _forgets_inner_state(self) -> bool:
        """Whether it wraps another and leaves state_dict() as PyTorch has it, which knows nothing of that one."""
        return len(self._live_states) > 1 and type(self._optimizer).state_dict is optim.Optimizer.state_dict

    def _load_first_format(self, trees: dict[int, Tree], options: list[dict[str, Any]]) -> None:
        """That format has the optimizer's attributes, not its state_dict(), and has lists for tuples."""
        self.write_states(trees)
        for group, saved in zip(self._optimizer.param_groups, options, strict=True):
            for name, value in saved.items():
                group[name] = tuple(value) if isinstance(group.get(name), tuple) else value
