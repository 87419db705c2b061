"""Spreads a Trainer's model over the ranks, and keeps the methods that scripts call on it working."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32

from pipewright import _C
from pipewright._config import Config
from pipewright._error import Error
from pipewright._hub import base_model, is_transformers_model
from pipewright._hub.copies import copy_with
from pipewright._hub.reading import folder_of, initialize_missing
from pipewright._model import DistributedModel
from pipewright._world import World, warn
from pipewright.transformers._arguments import Setup

_ATTRIBUTE = "_pipewright"


@dataclasses.dataclass
class _Spread:
    model: DistributedModel
    settings: str

    def __deepcopy__(self, _: object) -> None:
        return None


class _Replacement:
    """Stands in for a method of one module. A copy of that module is not spread, and so has the method itself."""

    def __init__(self, method: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self._method, self._call = method, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self._method, memo)


def has_plan(model: DistributedModel) -> bool:
    try:
        model.plan()
    except Error:
        return False
    return True


def outside_forward(setup: Setup) -> contextlib.AbstractContextManager[Any]:
    """The engine runs a whole step under autocast, and a Trainer only the model's forward."""
    return contextlib.nullcontext() if setup.autocast is None else torch.autocast("cpu", enabled=False)


def _in_pipeline(model: DistributedModel, setup: Setup, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _C.in_step():
            return model.run(lambda: call(*args, **kwargs))
        if setup.autocast is None:
            return method(*args, **kwargs)
        with torch.autocast("cpu", setup.autocast):
            return convert_to_fp32(method(*args, **kwargs))

    return call


def _replace_methods(model: DistributedModel, setup: Setup) -> None:
    module: Any = model.module

    def save_pretrained(save_directory: Any, *, max_shard_size: int | str = "5GB", **others: Any) -> None:
        for name, value in others.items():
            if name not in ("is_main_process", "safe_serialization", "save_function") and value:
                raise Error(f"save_pretrained cannot honour {name} for a model that is spread over ranks. Remove it.")
        model.save_pretrained(save_directory, max_shard_size=max_shard_size)

    def merge_and_unload(*args: Any, **kwargs: Any) -> Any:
        state = model.gather_state()
        whole = copy_with(module, {name: state[name].to(meta.dtype) for name, meta in model.weight_types().items()})
        return whole.merge_and_unload(*args, **kwargs)

    calls = {
        name: _in_pipeline(model, setup, getattr(module, name))
        for name in ("forward", "generate")
        if hasattr(module, name)
    }
    calls |= {"save_pretrained": save_pretrained} if is_transformers_model(module) else {}
    calls |= {"merge_and_unload": merge_and_unload} if hasattr(module, "merge_and_unload") else {}
    for name, call in calls.items():
        setattr(module, name, _Replacement(getattr(module, name), call))


def _check(module: Any) -> None:
    base = base_model(module)
    if isinstance(base, transformers.PreTrainedModel) and not is_transformers_model(module):
        raise Error(
            f"Pipewright's Trainer needs transformers 5.9 or later, not {transformers.__version__}. Upgrade it."
        )
    if getattr(base, "hf_quantizer", None) is not None:
        raise Error("Pipewright cannot train a quantized model. Remove quantization_config, and use more partitions.")
    if len(set(getattr(base, "hf_device_map", {}).values())) > 1:
        raise Error("the model's device_map spreads it over devices, which is Pipewright's job. Set device_map=None.")


def _from_meta_device(module: Any, config: Config) -> DistributedModel:
    """Each rank reads only its own part of the weights that the model was to be loaded from."""
    base = base_model(module)
    if not is_transformers_model(module) or not base.name_or_path:
        raise Error(
            "the model is on the meta device, and names no weights. Make it with from_pretrained(name, "
            "device_map='meta'), or, to train from scratch, inside pipewright.deferred."
        )
    folder = folder_of(base.name_or_path, getattr(base.config, "_commit_hash", None))
    others = sorted({*folder.glob("model.*.safetensors"), *folder.glob("*/model*.safetensors")})
    if others:
        warn(f"the weights are read from {folder}, and not from {others[0]}: a subfolder or a variant is not followed.")
    if missing := initialize_missing(module, folder):
        warn(f"{base.name_or_path} lacks {missing}, which start from new values.")
    model = DistributedModel(World.join(), module, config)
    model.load_weights(folder, strict=False)
    return model


def spread(module: Any, given: Config, setup: Setup) -> DistributedModel:
    """A module is spread once. A later Trainer of it takes over the first one's layout."""
    settings = f"the config '{given._settings()}' and a precision of {setup.autocast or torch.float32}"
    if (earlier := vars(module).get(_ATTRIBUTE)) is None:
        _check(module)
        if any(parameter.is_meta for parameter in module.parameters()):
            model = _from_meta_device(module, setup.config)
        else:
            model = DistributedModel(World.join(), module.cpu() if _C.has_gpu() else module, setup.config)
        _replace_methods(model, setup)
        earlier = vars(module)[_ATTRIBUTE] = _Spread(model, settings)
    if earlier.settings != settings:
        raise Error(
            f"another Trainer has spread this model with {earlier.settings}, and this one has {settings}. Use the "
            "same, or save the model and load it again."
        )
    assert isinstance(earlier, _Spread)
    return earlier.model
