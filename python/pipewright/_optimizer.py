"""What the engine asks of an optimizer; see engine/update/foreign_optimizer.h."""

from typing import Any

from torch import Tensor, optim

from pipewright import _C
from pipewright._state_dict import StateDict, has_stock_loading, parameters_of, with_wrapped
from pipewright._state_tree import Codec, Tree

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


def _is_shardable(name: object, value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(name, str) and name.isidentifier() and name not in _COUNTERS


def _move(state: Any, parameter: Tensor, *, counters_too: bool) -> None:
    """State that was read or received is on the CPU."""
    members = state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list) else ()
    for key, value in members:
        if not isinstance(value, Tensor):
            _move(value, parameter, counters_too=counters_too)
        elif counters_too or key not in _COUNTERS:
            state[key] = value.to(parameter.device)


class Adapter:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
        self._optimizer = optimizer
        # A step must not pay for state_dict(), so what it asks goes straight to these.
        self._live_states = [one.state for one in with_wrapped(optimizer) if hasattr(one, "state")]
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
                    counters_too = bool(group.get("fused") or group.get("capturable"))
                    _move([state.get(parameter) for state in self._live_states], parameter, counters_too=counters_too)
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

    def has_state(self, parameter: Tensor) -> bool:
        return any(state.get(parameter) for state in self._live_states)

    def erase_state(self, parameter: Tensor) -> None:
        for state in self._live_states:
            state.pop(parameter, None)

    def read_states(self) -> dict[int, Tree]:
        """The key is the place of a parameter among those of all groups."""
        codec = Codec(parameters_of(self._optimizer))
        states = {}
        for place, state in StateDict(self._optimizer).by_place.items():
            if not isinstance(state, dict):
                states[place] = codec.encode(state)
            elif state:
                named = {name: value for name, value in state.items() if _is_shardable(name, value)}
                tensors, text = codec.encode({name: value for name, value in state.items() if name not in named})
                states[place] = named | tensors, text
        return states

    def read_global_state(self) -> tuple[Tree, Tree]:
        codec, whole = Codec(parameters_of(self._optimizer)), StateDict(self._optimizer)
        return codec.encode(whole.options), codec.encode(whole.rest)

    def write_states(self, states: dict[int, Tree], groups: Tree, rest: Tree) -> None:
        """A tree without JSON leaves that part as it is."""
        codec, whole = Codec(parameters_of(self._optimizer)), StateDict(self._optimizer)
        needs_contents = not has_stock_loading(self._optimizer)
        whole.by_place = {}
        for place, (tensors, text) in states.items():
            for tensor in tensors.values() if needs_contents else ():
                _C.fill_deferred(tensor)
            named = {name: tensor for name, tensor in tensors.items() if not name.startswith("#")}
            others = codec.decode((tensors, text))
            whole.by_place[place] = named | others if named else others
        for options, saved in zip(whole.options, codec.decode(groups) if groups[1] else (), strict=False):
            # Format 1 has lists for tuples.
            options |= {
                name: tuple(value) if isinstance(value, list) and isinstance(options.get(name), tuple) else value
                for name, value in saved.items()
            }
        if rest[1]:
            whole.rest = codec.decode(rest)
        whole.load()
