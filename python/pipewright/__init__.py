"""Trains an unmodified PyTorch model across pipeline stages and replicas."""

from pipewright import _libtorch  # noqa: F401 - checks the version before the engine is loaded

# isort: split
from pipewright._average import WeightAverage
from pipewright._batch import Axis, Microbatches, Whole, slice_batch
from pipewright._C import Plan, Slice, StepResult, Trace, Verification
from pipewright._C import version as __version__
from pipewright._config import Config, load_config, parse_config
from pipewright._data_loader import shield_workers as _shield_workers
from pipewright._error import Error
from pipewright._launch import launch
from pipewright._model import DistributedModel, LoadReport, Resumed, StepOutput, deferred, trace
from pipewright._world import World

# A program may start its data loader before it joins a world.
_shield_workers()

__all__ = [
    "Axis",
    "Config",
    "DistributedModel",
    "Error",
    "LoadReport",
    "Microbatches",
    "Plan",
    "Resumed",
    "Slice",
    "StepOutput",
    "StepResult",
    "Trace",
    "Verification",
    "WeightAverage",
    "Whole",
    "World",
    "__version__",
    "deferred",
    "launch",
    "load_config",
    "parse_config",
    "slice_batch",
    "trace",
]
