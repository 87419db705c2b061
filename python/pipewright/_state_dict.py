"""An optimizer's own state_dict(), taken apart by parameter and put together again."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# These say which parameters a group has, which is the program's business and not a checkpoint's.
_MEMBERS = ("params", "param_names")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer, and those that its attributes hold, as Lookahead holds the one that does its steps."""
    found = [optimizer]
    for holder in found:
        for value in vars(holder).values():
            for member in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(member, Optimizer) and member not in found:
                    found.append(member)
    return found


def has_stock_loading(optimizer: Optimizer) -> bool:
    """Whether no code but PyTorch's sees the state that is loaded, so that its tensors need no contents yet."""
    hooks = (getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
    return getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict and not any(hooks)


class StateDict:
    """Where the dict does not have PyTorch's form, all of it is in `rest`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.rest: dict[Any, Any] = dict(optimizer.state_dict())
        self.by_place: dict[int, Any] = {}
        """The key is the place of a parameter in `parameters_of`."""
        self.options: list[dict[str, Any]] = []
        self._members: list[dict[str, Any]] | None = None
        if not self._has_stock_form():
            return

        groups = self.rest.pop("param_groups")
        self._members = [{key: group[key] for key in _MEMBERS if key in group} for group in groups]
        self.options = [{key: value for key, value in group.items() if key not in _MEMBERS} for group in groups]
        state = self.rest["state"] = dict(self.rest["state"])
        self.by_place = {place: state.pop(key) for place, key in enumerate(_keys(groups)) if key in state}
        self.by_place = {place: own for place, own in self.by_place.items() if not isinstance(own, dict) or own}

    def _has_stock_form(self) -> bool:
        try:
            sizes = [len(group["params"]) for group in self.rest["param_groups"]]
        except (KeyError, TypeError):
            return False
        own_sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        return sizes == own_sizes and isinstance(self.rest.get("state"), Mapping)

    def load(self) -> None:
        whole = self.rest
        if self._members is not None:
            keys = _keys(self._members)
            whole = whole | {
                "state": whole["state"] | {keys[place]: state for place, state in self.by_place.items()},
                "param_groups": [own | members for own, members in zip(self.options, self._members, strict=True)],
            }
        with contextlib.ExitStack() as stack:
            for optimizer in with_wrapped(self._optimizer):
                # A wrapper that never called Optimizer.__init__ takes no hooks, and leaves the work to another.
                if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
                    stack.enter_context(_loading_as_saved(optimizer))
            self._optimizer.load_state_dict(whole)


def _keys(groups: list[dict[str, Any]]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


@contextlib.contextmanager
def _loading_as_saved(optimizer: Optimizer) -> Iterator[None]:
    """Carries the state past PyTorch's load_state_dict, and keeps the dicts that the program or a wrapper holds.

    That method would cast every tensor to its parameter's dtype, fp32 momentum and integer counts included.
    """
    known_state, groups = optimizer.state, list(optimizer.param_groups)
    carried: dict[Any, Any] = {}

    def take(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = dict(zip(_keys(saved["param_groups"]), parameters_of(optimizer), strict=False))
        carried.update({parameters[key]: state for key, state in saved["state"].items() if key in parameters})
        return saved | {"state": {key: state for key, state in saved["state"].items() if key not in parameters}}

    def put_back(_: Optimizer) -> None:
        loaded_state = optimizer.state | carried
        known_state.clear()
        known_state.update(loaded_state)
        optimizer.state = known_state
        for place, (known, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
            known.update(loaded)
            optimizer.param_groups[place] = known

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield
