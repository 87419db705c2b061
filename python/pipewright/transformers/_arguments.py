"""What a Trainer's arguments mean for a job."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pipewright import _C
from pipewright._config import Config, config_from, settings_of
from pipewright._error import Error

_NO_COMPILER = "Pipewright compiles the step itself"
_REFUSED = {
    "activation_offloading": "Set offload_activations=true in Pipewright's config instead",
    "auto_find_batch_size": "The planner says if a step does not fit, and `microbatches` makes it smaller",
    "bf16_full_eval": "Under bf16=True, evaluation runs in bf16 too",
    "debug": "Its checks read every activation and parameter on every rank",
    "deepspeed": "Set shard_optimizer_state or sharded_data_parallel_degree in Pipewright's config instead",
    "enable_jit_checkpoint": "Set stop_on_signal=true in Pipewright's config instead",
    "fp16_full_eval": "Under fp16=True, evaluation runs in fp16 too",
    "fsdp": "Set sharded_data_parallel_degree in Pipewright's config instead",
    "parallelism_config": "Set tensor_parallel_degree and partitions in Pipewright's config instead",
    "save_on_each_node": "All machines must see one output_dir",
    "sync_ref_model": "It reads every parameter on every rank",
    "torch_compile": _NO_COMPILER,
    "use_liger_kernel": _NO_COMPILER,
}
# Each of these has a test of whether it is in use.
_REFUSED_WITH_REPLICAS: dict[str, Callable[[Any], bool]] = {
    "accelerator_config.dispatch_batches": lambda args: bool(args.accelerator_config.dispatch_batches),
    "accelerator_config.even_batches=False": lambda args: not args.accelerator_config.even_batches,
    "eval_use_gather_object": lambda args: args.eval_use_gather_object,
}
# Two microbatches for each partition keep a pipeline busy for two thirds of a step, and four for four fifths.
_ENOUGH_PER_PARTITION, _WANTED_PER_PARTITION = 2, 4


def _refuse(name: str, remedy: str) -> None:
    raise Error(f"Pipewright cannot honour the training argument {name}. Remove it. {remedy}.")


def _check(args: Any, replicas: int) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            _refuse(name, remedy)
    for name, is_used in _REFUSED_WITH_REPLICAS.items():
        if replicas > 1 and is_used(args):
            _refuse(
                name, "Each replica loads its own batches, as many as the others, and only tensors pass between them"
            )
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        _refuse(f"optim={optimizer}", "That optimizer steps during the backward pass")


def given_config(given: Config | Mapping[str, object] | str | os.PathLike[str] | None) -> Config:
    if given is None:
        given = os.environ.get("PIPEWRIGHT_CONFIG", "")
    return config_from(os.fspath(given)) if isinstance(given, (str, os.PathLike)) else Config(given)


@dataclasses.dataclass(frozen=True)
class Setup:
    config: Config
    replicas: int
    """How many processes the Trainer takes there to be."""
    autocast: torch.dtype | None
    cuts_batches: bool
    """Whether a batch is cut into microbatches. If not, the batches of one update are the microbatches."""
    is_automatic: bool


def set_up(args: Any, given: Config, ranks: int) -> Setup:
    config, chosen = Config(given), settings_of(given)
    is_automatic = chosen.get("layout") == "auto"
    if "loss_scope" in chosen:
        raise Error("under a Trainer, every batch has a loss of its own. Remove loss_scope from Pipewright's config.")
    if args.use_cpu:
        config.set("device", "cpu")
    # Like the stock Trainer, this takes no notice of fp16 on a CPU.
    on_gpu = _C.has_gpu() and settings_of(config).get("device") != "cpu"
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 and on_gpu else None
    defaults = {
        "bucket_cap_mb": args.ddp_bucket_cap_mb,
        "loss_scope": None if is_automatic else "replica",
        "seed": args.seed,
        "timeout_seconds": args.ddp_timeout,
    }
    for name, value in defaults.items():
        config.set(name, None if name in chosen else value)
    if precision is not None:
        config.set(precision, True)

    resolved = settings_of(config, resolved_for_ranks=ranks)
    partitions = int(resolved["partitions"])
    replicas = 1 if is_automatic else ranks // partitions // int(resolved["tensor_parallel_degree"])
    _check(args, replicas)

    rows, batches = args.per_device_train_batch_size, args.gradient_accumulation_steps
    if is_automatic or "microbatches" in chosen:
        cuts_batches = rows > 1 and chosen.get("microbatches") != "1"
    else:
        cuts_batches = rows > 1 and partitions > 1 and batches < _ENOUGH_PER_PARTITION * partitions
    if not cuts_batches and not is_automatic:
        config.set("microbatches", batches)
    elif not is_automatic and "microbatches" not in chosen:
        config.set("microbatches", min(rows, _WANTED_PER_PARTITION * partitions))
    autocast = {"bf16": torch.bfloat16, "fp16": torch.float16, None: None}[precision]
    return Setup(config, replicas, autocast, cuts_batches, is_automatic)
