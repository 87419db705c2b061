"""How the tensors of a model with PEFT's layers relate to its base model's, and to those in an adapter's file."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from pipewright._hub import base_model, is_peft_model
from pipewright._hub.copies import copy_with

_WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def prefix_of_base(module: nn.Module) -> str:
    return next(f"{path}." if path else "" for path, one in module.named_modules() if one is base_model(module))


def is_adapters_own(module: Any, name: str) -> bool:
    return not module.peft_config.keys().isdisjoint(name.split("."))


def name_in_base(module: nn.Module, prefix: str, name: str) -> str | None:
    """What the base model's files call this tensor, or the one that it starts as a copy of."""
    plain = _WRAPPING.sub("", name)
    return plain.removeprefix(prefix) if name.startswith(prefix) and not is_adapters_own(module, plain) else None


def stored_names(module: Any, types: Mapping[str, Tensor], adapter: str, *, embeddings: bool | str) -> dict[str, str]:
    """Maps the names in an adapter's file to the module's."""
    names = {id(meta): name for name, meta in types.items()}
    # PEFT runs a prompt encoder to see what it would store.
    zeros = {name: torch.zeros_like(meta, device="cpu") for name, meta in types.items() if "prompt_encoder." in name}
    twin = copy_with(module, {**types, **zeros})
    stored = get_peft_model_state_dict(twin, dict(types), adapter, save_embedding_layers=embeddings)
    prefix = "" if is_peft_model(module) else "base_model.model."
    found = {prefix + key: names[id(meta)] for key, meta in stored.items() if id(meta) in names}
    # What a prompt encoder gives is stored, and is loaded as its table.
    return found | dict.fromkeys(stored.keys() & {"prompt_embeddings"}, f"prompt_encoder.{adapter}.embedding.weight")


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """The outermost of PEFT's layers, by their paths in the base model."""
    layers: dict[str, nn.Module] = {}
    inside = "."
    for path, one in base_model(module).named_modules(remove_duplicate=False):
        if isinstance(one, (BaseTunerLayer, AuxiliaryTrainingWrapper)) and not path.startswith(inside):
            layers[path], inside = one, f"{path}."
    return layers


def without_adapter(layer: Any, *, merge: bool) -> nn.Module:
    """The plain module inside one of PEFT's layers. Merging changes its weights."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        layer = layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    while isinstance(layer, BaseTunerLayer):
        if merge:
            layer.merge()
        layer = layer.base_layer
    assert isinstance(layer, nn.Module)
    return layer


def new_lora_layers(module: Any) -> list[tuple[Any, str]]:
    """Each LoRA layer that is on the meta device, with its adapter's name, if that starts from a draw alone."""
    drawn = [
        name
        for name, config in module.peft_config.items()
        if getattr(config, "init_lora_weights", None) in (True, "gaussian") and not config.use_dora
    ]
    layers = (
        one for one in module.modules() if isinstance(one, LoraLayer) and any(p.is_meta for p in one.parameters())
    )
    return [(layer, name) for layer in layers for name in drawn if name in layer.r]
