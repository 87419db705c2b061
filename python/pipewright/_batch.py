"""What a batch is, and how it is cut."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from pipewright._C import Slice
from pipewright._error import Error

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Microbatches(Generic[T]):
    """A batch that is already cut, into pieces of any shapes."""

    items: Sequence[T]


@dataclasses.dataclass(frozen=True)
class Whole:
    """A member of a batch that every microbatch gets as it is. The step function sees the value itself."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Axis:
    """A member of a batch whose tensors have their rows on another axis. The step function sees the value itself."""

    value: Any
    axis: int


def _has_hook(value: object) -> bool:
    return not isinstance(value, Tensor) and any(
        callable(getattr(type(value), name, None)) for name in ("slice", "smp_slice")
    )


def _rebuild(value: Any, visit: Callable[[Any, str], Any]) -> Any:
    """A container with `visit(member, its place)` for each member. NotImplemented if it is no container."""
    if isinstance(value, Mapping):
        members = {key: visit(member, f"[{key!r}]") for key, member in value.items()}
        try:
            return cast(Any, type(value))(members)
        except TypeError:
            return members
    if isinstance(value, (tuple, list)):
        items = [visit(member, f"[{index}]") for index, member in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, visit(getattr(value, field.name), f".{field.name}"))
        return twin
    return NotImplemented


def _tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, (str, bytes, int, float, type, ModuleType)):
        slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
        members = [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
        members += (
            value.values()
            if isinstance(value, Mapping)
            else value
            if isinstance(value, (tuple, list, set, frozenset, deque))
            else ()
        )
        for member in members:
            yield from _tensors_in(member, depth - 1)


def _slice_as_sagemaker(value: Any, part: Slice, axis: int, place: str) -> Any:
    """Such a hook does not say how many rows it has, and takes the parts to be equal."""
    first = next((tensor for tensor in _tensors_in(value) if tensor.dim() > axis), None)
    if first is not None:
        part.range(first.size(axis))
        if first.size(axis) % part.count() != 0:
            raise Error(
                f"cannot slice {place}: its smp_slice cuts equal parts, and {first.size(axis)} rows do not make "
                f"{part.count()}. Give it a method slice(self, s) instead, which takes any number of rows."
            )
    return value.smp_slice(part.count(), part.index(), axis)


def _slice(value: Any, part: Slice, axis: int, place: str) -> Any:
    if isinstance(value, Tensor):
        return part(value, axis) if value.dim() > 0 else value
    if isinstance(value, Whole):
        return value
    if isinstance(value, Axis):
        return Axis(_slice(value.value, part, value.axis, place), value.axis)
    if _has_hook(value):
        return value.slice(part) if hasattr(value, "slice") else _slice_as_sagemaker(value, part, axis, place)
    rebuilt = _rebuild(value, lambda member, name: _slice(member, part, axis, place + name))
    if rebuilt is not NotImplemented:
        return rebuilt
    if next(_tensors_in(value), None) is not None:
        raise Error(
            f"cannot slice {place}: it is a {type(value).__name__} that holds tensors. Give that class a method `def "
            "slice(self, s): return type(self)(s(self.ids), ...)`, make it a dataclass, or wrap it in pw.Whole."
        )
    return value


def slice_batch(batch: T, part: Slice) -> T:
    """The part of any batch that `part` picks: slice_batch(batch, model.replica_slice())."""
    return cast(T, _slice(batch, part, 0, "batch"))


def unwrap(value: Any) -> Any:
    """A microbatch as the step function sees it."""
    if isinstance(value, Whole):
        return value.value
    if isinstance(value, Axis):
        return unwrap(value.value)
    rebuilt = NotImplemented if _has_hook(value) else _rebuild(value, lambda member, _: unwrap(member))
    return value if rebuilt is NotImplemented else rebuilt
