"""Finds a model's tensors in a folder's files, under the names and in the forms that `from_pretrained` would take."""

import copy
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from pipewright import _C
from pipewright._error import Error
from pipewright._hub import base_model, has_adapters
from pipewright._world import warn

Rename: TypeAlias = Callable[[str], str | None]
Converted: TypeAlias = dict[str, Callable[[], Tensor] | None]

# Old files have these, and models now compute them.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class _Conversion:
    """One use of one of transformers' converters, such as that which stacks the experts of one layer."""

    def __init__(self, base: Any, converter: Any, first_name: str) -> None:
        self._base, self._converter, self._first_name = base, converter, first_name
        self.sources: list[tuple[str, str, _C.FileTensor]] = []

    def run(self, read: Callable[[_C.FileTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, stored in self.sources:
            converter.add_tensor(self._first_name, key, pattern, read(stored))
        made = converter.convert(self._first_name, model=self._base, config=self._base.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def make(self, name: str) -> Tensor:
        return self.run(_C.FileTensor.read)[name]


def _base_names(module: nn.Module, types: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Maps the base model's names to those of the module's tensors that take their values."""
    if not has_adapters(module):
        return {name: [name] for name in types}
    from pipewright._hub import adapters

    prefix, names = adapters.prefix_of_base(module), defaultdict(list)
    for name in types:
        if (plain := adapters.name_in_base(module, prefix, name)) is not None:
            names[plain].append(name)
    return dict(names)


def _is_plain_float(stored: _C.FileTensor) -> bool:
    """The engine says why it refuses anything else."""
    try:
        return stored.meta().is_floating_point() and stored.meta().element_size() > 1
    except Error:
        return False


def _translate_base(
    module: nn.Module, types: Mapping[str, Tensor], stored: Mapping[str, _C.FileTensor]
) -> tuple[dict[str, str | None], Converted]:
    base, own = base_model(module), _base_names(module, types)
    transforms = get_model_conversion_mapping(base)
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    renamings = [one for one in transforms if not isinstance(one, WeightConverter)]
    names: dict[str, str | None] = {}
    converted: Converted = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, base.base_model_prefix, own)
        if name not in own:
            name, pattern = rename_source_key(key, [], [], base.base_model_prefix, own)
        if name not in own:
            is_ignored = _matches(name, [*_OBSOLETE, *(base._keys_to_ignore_on_load_unexpected or ())])
            names[key] = None if is_ignored else key
        elif pattern is None:
            names[key], *copies = own[name]
            converted |= dict.fromkeys(copies, stored[key].read)
        elif _is_plain_float(stored[key]):
            converter = [one for one in converters if pattern in one.source_patterns][-1]
            conversions.setdefault(name, _Conversion(base, converter, name)).sources.append((key, pattern, stored[key]))
            names[key] = None

    for conversion in conversions.values():
        for name, meta in _results_of(conversion).items():
            for target in own.get(name, ()):
                if meta.shape != types[target].shape:
                    raise Error(
                        f"'{conversion.sources[0][0]}' and the tensors that go with it make a '{name}' of shape "
                        f"{list(meta.shape)}, but the module's has {list(types[target].shape)}. Build the module with "
                        "the sizes of the one that was saved, and check that no shard is missing."
                    )
                converted[target] = functools.partial(conversion.make, name)

    optional = [*(base._keys_to_ignore_on_load_missing or ()), *(base._keys_to_ignore_on_save or ())]
    expected = {target for name, targets in own.items() if not _matches(name, optional) for target in targets}
    return names, _excusing(types, types.keys() - expected, {*names.values(), *converted}) | converted


def _results_of(conversion: _Conversion) -> dict[str, Tensor]:
    try:
        return conversion.run(_C.FileTensor.meta)
    except Exception as error:
        raise Error(
            f"'{conversion.sources[0][0]}' and the tensors that go with it cannot be converted to the module's form "
            f"({error}). Check that no shard is missing, and that the config is that of these weights."
        ) from error


def _excusing(types: Mapping[str, Tensor], optional: Iterable[str], found: Collection[str | None]) -> Converted:
    found_tensors = {id(types[name]) for name in found if name is not None and name in types}
    return {name: None for name in optional if id(types[name]) not in found_tensors}


def _translate_adapters(
    module: Any, types: Mapping[str, Tensor], folder: Path
) -> tuple[dict[str, str | None], Converted]:
    """The adapter called "default" is in the folder itself, and any other in a subfolder."""
    from pipewright._hub import adapters

    main = "default" if "default" in module.peft_config else next(iter(module.peft_config))
    names: dict[str, str | None] = {**adapters.stored_names(module, types, main, embeddings=False)}
    converted: Converted = {}
    for adapter in module.peft_config.keys() - {main}:
        if (folder / adapter / "adapter_config.json").exists():
            stored = _C.open_weights(folder / adapter)
            for key, name in adapters.stored_names(module, types, adapter, embeddings=False).items():
                converted |= {name: stored[key].read} if key in stored else {}
    found = {names.get(key, key) for key in _C.open_weights(folder)} | converted.keys()
    return names, _excusing(types, types.keys() - names.values(), found) | converted


def translate(
    module: nn.Module, types: Mapping[str, Tensor], path: str | os.PathLike[str], rename: Rename
) -> tuple[Rename, Converted]:
    """Returns the arguments with which the engine loads the files. The program's own `rename` comes first."""
    try:
        stored = _C.open_weights(path)
    except Error:
        return rename, {}  # The engine will find the same fault, and tell all ranks.
    folder = Path(path)
    if has_adapters(module) and (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        names, converted = _translate_adapters(module, types, folder)
    else:
        renamed = {name: tensor for key, tensor in stored.items() if (name := rename(key))}
        # What save_weights wrote, or the program has mapped, is in the module's form already.
        is_published = rename is str and (folder / "config.json").exists()
        if not is_published and renamed.keys() <= types.keys():
            return rename, {}
        names, converted = _translate_base(module, types, renamed)
    return (lambda key: names.get(rename(key) or "", rename(key))), converted


def _give_memory(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_meta:
            _C.replace_contents(tensor, torch.zeros_like(tensor, device="cpu"))
            vars(tensor).pop("_is_hf_initialized", None)


def _initialize(base: Any, tensors: list[Tensor]) -> None:
    """Initializing is harmless to tensors on the meta device, and leaves alone those that are marked."""
    if not tensors:
        return
    for module in base.modules():
        vars(module).pop("_is_hf_initialized", None)
    for tensor in (*base.parameters(), *base.buffers()):
        vars(tensor)["_is_hf_initialized"] = True
    _give_memory(tensors)
    base.initialize_weights()


def initialize_unsaved(module: nn.Module) -> None:
    """Gives values to what is on the meta device and is in no base model's file: fixed tables, and a new LoRA."""
    base = base_model(module)
    unsaved = base._keys_to_ignore_on_save or ()
    _initialize(base, [p for name, p in base.named_parameters() if p.is_meta and name in unsaved])
    if has_adapters(module):
        _initialize_lora(module)


def _initialize_lora(module: Any) -> None:
    from pipewright._hub import adapters

    drawn = set()
    for layer, adapter in adapters.new_lora_layers(module):
        if own := [p for name, p in layer.named_parameters() if p.is_meta and adapter in name.split(".")]:
            _give_memory(own)
            layer.reset_lora_parameters(adapter, module.peft_config[adapter].init_lora_weights)
            drawn.add(adapter)
    # Nothing tells a new adapter from one that PEFT has tried to load into the meta device.
    if drawn:
        warn(
            f"the adapter '{min(drawn)}' is on the meta device, so it starts as a new one. To go on from a saved "
            "adapter, give its folder to the DistributedModel's load_weights."
        )


def initialize_missing(module: nn.Module, folder: Path) -> list[str]:
    """Gives values to the base model's tensors that the folder lacks, such as a new head. Returns their names."""
    types = {**module.state_dict(keep_vars=True)}
    names, converted = _translate_base(module, types, _C.open_weights(folder))
    found = {*names.values(), *(name for name, make in converted.items() if make is not None)}
    of_base = [name for targets in _base_names(module, types).values() for name in targets]
    missing = [name for name in _excusing(types, of_base, found) if types[name].is_meta]
    _initialize(base_model(module), [types[name] for name in missing])
    return [name for name in missing if name not in converted]


def folder_of(name_or_path: str, revision: str | None = None) -> Path:
    """Downloads a model's weights and small files from the hub, unless it is a folder."""
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    from huggingface_hub import snapshot_download

    patterns = ["model*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
    return Path(snapshot_download(name_or_path, revision=revision, allow_patterns=patterns))
