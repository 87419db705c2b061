"""Writes a model's folder from rank 0, which holds only the few tensors that one conversion needs at a time."""

import copy
import dataclasses
import functools
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from huggingface_hub.serialization import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from pipewright import _C
from pipewright._error import Error
from pipewright._hub import base_model, has_adapters
from pipewright._hub.copies import copy_with
from pipewright._world import on_rank_0, warn

if TYPE_CHECKING:
    from pipewright._model import DistributedModel

Tensors: TypeAlias = dict[str, Tensor]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_WRITER = {"writer": "pipewright"}


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How rank 0 makes some tensors from those of the module."""

    needs: list[str]
    make: Callable[[Tensors], Tensors]


def _renaming(new: str, old: str) -> _Recipe:
    return _Recipe([old], lambda gathered: {new: gathered[old]})


def _followed_by(recipes: Mapping[str, _Recipe], convert: Callable[[Tensors], Tensors]) -> _Recipe:
    needs = list(dict.fromkeys(name for recipe in recipes.values() for name in recipe.needs))
    return _Recipe(needs, lambda gathered: convert({name: one.make(gathered)[name] for name, one in recipes.items()}))


def _merged(module: nn.Module, types: Tensors) -> tuple[Any, dict[str, _Recipe]]:
    """The base model on the meta device, and how each of its tensors comes from the module's."""
    from pipewright._hub import adapters

    if any(config.is_prompt_learning for config in getattr(module, "peft_config").values()):  # noqa: B009
        raise Error("a learned prompt cannot be merged into the weights. Save it without `merge`.")

    def merge(layer: nn.Module, path: str, gathered: Tensors) -> Tensors:
        own = {name.removeprefix(f"{prefix}{path}."): tensor.clone() for name, tensor in gathered.items()}
        return dict(adapters.without_adapter(copy_with(layer, own), merge=True).state_dict(prefix=f"{path}."))

    prefix, plain = adapters.prefix_of_base(module), base_model(copy_with(module, types))
    recipes = {name: _renaming(name, prefix + name) for name in plain.state_dict()}
    for path, layer in adapters.layers_of(module).items():
        # The copy unties a layer from any other that shares its weight, since only this one changes.
        inner = copy.deepcopy(adapters.without_adapter(plain.get_submodule(path), merge=False))
        plain.set_submodule(path, inner)
        needs = [name for name in types if name.startswith(f"{prefix}{path}.")]
        recipe = _Recipe(needs, functools.partial(merge, layer, path))
        recipes |= dict.fromkeys(inner.state_dict(prefix=f"{path}."), recipe)
    tensors = plain.state_dict(keep_vars=True)
    if any(tensors.get(one) is not tensors.get(other) for one, other in plain.all_tied_weights_keys.items()):
        plain.config.tie_word_embeddings, plain.all_tied_weights_keys = False, {}
    return plain, recipes


def _as_published(plain: Any, recipes: Mapping[str, _Recipe]) -> tuple[Tensors, dict[str, _Recipe]]:
    """The files' tensors on the meta device, and their recipes: without ties, and with the conversions reverted."""
    tensors = plain.state_dict(keep_vars=True)
    tied = {name for name, source in plain.all_tied_weights_keys.items() if tensors.get(name) is tensors.get(source)}
    left_out = tied | set(plain._keys_to_ignore_on_save or ())
    metas = {name: tensor.detach().to("meta") for name, tensor in tensors.items() if name not in left_out}

    transforms = getattr(plain, "_weight_conversions", None)
    transforms = get_model_conversion_mapping(plain, add_legacy=False) if transforms is None else transforms
    converters = [one.reverse_transform() for one in reversed(transforms) if isinstance(one, WeightConverter)]
    groups: dict[str, list[str]] = defaultdict(list)
    for name in metas:
        first_result, pattern = rename_source_key(name, [], converters)
        groups[first_result if pattern is not None else ""].append(name)

    revert = functools.partial(revert_weight_conversion, plain)
    only_renamed = {name: metas[name] for name in groups.pop("", ())}
    names = {id(meta): name for name, meta in only_renamed.items()}
    stored: Tensors = revert(dict(only_renamed))
    made = {}
    for key, meta in stored.items():
        name = names[id(meta)]
        made[key] = _followed_by({name: recipes[name]}, _renaming(key, name).make)
    for group in groups.values():
        results = revert({name: metas[name] for name in group})
        stored |= results
        made |= dict.fromkeys(results, _followed_by({name: recipes[name] for name in group}, revert))
    return stored, made


def _write_file(model: "DistributedModel", file: Path, metas: Tensors, recipes: Mapping[str, _Recipe]) -> None:
    writers: list[_C.SafetensorsWriter] = []
    on_rank_0(lambda: writers.append(_C.SafetensorsWriter(file, list(metas.items()))))

    def append(keys: list[str], gathered: Tensors) -> None:
        made = recipes[keys[0]].make(gathered)
        for key in keys:
            writers[0].append(made[key].to(metas[key].dtype))

    for _, run in itertools.groupby(metas, lambda key: id(recipes[key])):
        keys = list(run)
        on_rank_0(functools.partial(append, keys, model.gather_weights(recipes[keys[0]].needs)))
    on_rank_0(lambda: writers[0].finish())


def _write_index(folder: Path, shards: Any) -> None:
    """Replaces the file that from_pretrained starts from, and deletes the shards that an earlier save of ours left."""
    index = folder / _INDEX
    try:
        earlier = json.loads(index.read_bytes())
        stale = set(earlier["weight_map"].values()) if _WRITER.items() <= earlier["metadata"].items() else set()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        stale = set()
    if shards.is_sharded:
        contents = {"metadata": shards.metadata | _WRITER, "weight_map": shards.tensor_to_filename}
        index.write_text(json.dumps(contents, indent=2) + "\n")
    (folder / (_WEIGHTS if shards.is_sharded else _INDEX)).unlink(missing_ok=True)
    for file in folder.glob("model-*-of-*.safetensors"):
        if file.name in stale and file.name not in shards.filename_to_tensors:
            file.unlink()


def _write_configs(plain: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plain.config.dtype, plain.config.architectures = plain.dtype, [type(plain).__name__]
    if plain._auto_class is not None:
        custom_object_save(plain, folder, config=plain.config)
    plain.config.save_pretrained(folder)
    if plain.can_generate():
        plain.generation_config.save_pretrained(folder)


def _save_adapters(model: "DistributedModel", folder: Path) -> None:
    """PEFT writes them itself, from a copy of the module in which only what it will write has contents."""
    from pipewright._hub import adapters

    module: Any = model.module
    types = model.weight_types()

    def needed() -> list[str]:
        stored = (adapters.stored_names(module, types, adapter, embeddings="auto") for adapter in module.peft_config)
        names = {name for one in stored for name in one.values()}
        return [name for name in types if name in names or adapters.is_adapters_own(module, name)]

    gathered = model.gather_weights(on_rank_0(needed))
    on_rank_0(lambda: folder.mkdir(parents=True, exist_ok=True))
    on_rank_0(lambda: copy_with(module, types | gathered).save_pretrained(str(folder)))


def save_pretrained(
    model: "DistributedModel", path: str | os.PathLike[str], max_shard_size: int | str, *, merge: bool
) -> None:
    folder, types = Path(path), model.weight_types()
    if not has_adapters(model.module):
        plain, recipes = copy_with(model.module, types), {name: _renaming(name, name) for name in types}
    elif merge:
        plain, recipes = _merged(model.module, types)
    else:
        _save_adapters(model, folder)
        return

    metas, recipes = _as_published(plain, recipes)
    shards = split_state_dict_into_shards_factory(
        metas,
        get_storage_size=lambda meta: meta.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    if (folder / "adapter_config.json").exists():
        warn(
            f"{folder} holds an adapter, which from_pretrained will put on the model that is saved there. Move it away."
        )
    on_rank_0(lambda: _write_configs(plain, folder))
    for name, keys in shards.filename_to_tensors.items():
        _write_file(model, folder / name, {key: metas[key] for key in keys}, recipes)
    on_rank_0(lambda: _write_index(folder, shards))
