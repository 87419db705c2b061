"""Folders as `transformers` and PEFT write them. The other modules here import those libraries."""

import sys
from typing import Any

from torch import nn


def _is_instance(module: nn.Module, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], name))


def is_peft_model(module: nn.Module) -> bool:
    return _is_instance(module, "peft.peft_model", "PeftModel")


def base_model(module: Any) -> Any:
    """The model inside a PEFT model, which still has the adapter's layers, or else the module itself."""
    return module.get_base_model() if is_peft_model(module) else module


def is_transformers_model(module: nn.Module) -> bool:
    """Under a release before 5.9, whose conversions work otherwise, a model counts as any other module."""
    if not _is_instance(base_model(module), "transformers.modeling_utils", "PreTrainedModel"):
        return False
    return [int(number) for number in sys.modules["transformers"].__version__.split(".")[:2]] >= [5, 9]


def has_adapters(module: nn.Module) -> bool:
    return bool(getattr(module, "peft_config", None))
