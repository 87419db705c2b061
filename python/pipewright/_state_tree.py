"""Nested Python values as JSON and named tensors, which the engine can send and store. Nothing is pickled."""

import json
from collections import defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pipewright import _C
from pipewright._error import Error

Tree: TypeAlias = tuple[dict[str, Tensor], str]
# A checkpoint holds the place in this list, so a new one goes last.
_FACTORIES: list[Any] = [dict, list, int, float]


class Codec:
    """A value that is one of `parameters` is stored as a reference to it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}

    def encode(self, value: object) -> Tree:
        tensors: dict[str, Tensor] = {}
        return tensors, json.dumps(self._encode(value, tensors))

    def decode(self, tree: Tree) -> Any:
        tensors, text = tree
        return json.loads(text, object_hook=lambda fields: self._decode(fields, tensors))

    def _encode(self, value: Any, tensors: dict[str, Tensor]) -> object:
        def keep(tensor: Tensor) -> str:
            name = f"#{len(tensors)}"
            tensors[name] = tensor
            return name

        match value:
            case None | str() | int() | float():
                return value
            case list():
                return [self._encode(item, tensors) for item in value]
            case torch.Size():
                return {"size": list(value)}
            case tuple() if hasattr(value, "_asdict"):
                return {"namedtuple": type(value).__name__, "fields": self._encode(value._asdict(), tensors)}
            case tuple():
                return {"tuple": self._encode(list(value), tensors)}
            case deque():
                return {"deque": self._encode(list(value), tensors), "maxlen": value.maxlen}
            case defaultdict() if value.default_factory in _FACTORIES:
                return {
                    "defaultdict": _FACTORIES.index(value.default_factory),
                    "of": self._encode(dict(value), tensors),
                }
            case Mapping():
                return {"__items__": self._encode([list(item) for item in value.items()], tensors)}
            case Tensor():
                return {"parameter": self._places[id(value)]} if id(value) in self._places else {"tensor": keep(value)}
            case torch.dtype():
                return {"torch_dtype": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": str(value)}
        if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
            return value.item() if value.ndim == 0 else {"array": keep(torch.from_numpy(value.copy()))}
        raise Error(
            f"an optimizer keeps a {type(value).__name__}, which cannot be moved or saved. Keep tensors, arrays, "
            "numbers, text, lists and dicts."
        )

    def _decode(self, fields: dict[str, Any], tensors: dict[str, Tensor]) -> object:
        match fields:
            case {"tuple": items}:
                return tuple(items)
            case {"size": sizes}:
                return torch.Size(sizes)
            case {"namedtuple": name, "fields": members}:
                return namedtuple(name, members)(**members)
            case {"defaultdict": factory, "of": members}:
                return defaultdict(_FACTORIES[factory], members)
            case {"deque": items, "maxlen": most}:
                return deque(items, most)
            case {"__items__": items}:
                # Format 1 has lists for tuples.
                return {tuple(key) if isinstance(key, list) else key: value for key, value in items}
            case {"parameter": place}:
                return self._parameters[place]
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                _C.fill_deferred(tensors[name])
                return tensors[name].numpy()
            case {"torch_dtype": name}:
                return vars(torch)[name]
            case {"device": name}:
                return torch.device(name)
            # Format 1 spells a tensor out.
            case {"__tensor__": numbers, "dtype": name, "shape": shape}:
                return torch.tensor(numbers, dtype=vars(torch)[name]).view(shape)
        raise Error(f"the checkpoint's optimizer state has a value of an unknown kind: {sorted(fields)}.")
