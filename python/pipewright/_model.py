"""DistributedModel. include/pipewright/distributed_model.h describes each call."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from pipewright import _C
from pipewright._batch import Microbatches, unwrap
from pipewright._config import Config, settings_of
from pipewright._error import Error
from pipewright._hub import is_transformers_model
from pipewright._meta import await_weights
from pipewright._optimizer import Adapter
from pipewright._recording import recording, without_garbage
from pipewright._world import World

T = TypeVar("T")
Path: TypeAlias = str | os.PathLike[str]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]


@dataclasses.dataclass(frozen=True)
class StepOutput:
    """What a step function returns when the loss alone is not enough."""

    loss: Tensor | None = None
    weight: float | Tensor | None = None
    tensors: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)


Step: TypeAlias = Callable[[Any], Tensor | StepOutput]
JoinedLoss: TypeAlias = Callable[[dict[str, Tensor]], Tensor]


@dataclasses.dataclass(frozen=True)
class LoadReport:
    missing: list[str]
    unexpected: list[str]


@dataclasses.dataclass(frozen=True)
class Resumed:
    user_data: list[str]


def deferred(make: Callable[[], T]) -> T:
    """Runs `make` without keeping the memory of its parameters. Each rank later fills its own."""
    with recording():
        return _C.deferred(make)


def _stored_tensors(root: nn.Module) -> dict[str, Tensor | None]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in root.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if name not in module._non_persistent_buffers_set
    }


def _named_tensors(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise Error(f"output '{name}' is a {type(value).__name__}. Return tensors only.")
    return dict(tensors)


def _call_step(step: Step, microbatch: object) -> tuple[Tensor | None, float | None, dict[str, Tensor]]:
    with recording(), without_garbage():
        output = step(unwrap(microbatch))
        if isinstance(output, Tensor):
            return output, None, {}
        if not isinstance(output, StepOutput) or not isinstance(output.loss, Tensor | None):
            raise Error(
                f"the step function returned a {type(output).__name__}. Return the loss as a tensor, as in "
                "net(**batch).loss, or a pw.StepOutput with one."
            )
        return output.loss, None if output.weight is None else float(output.weight), _named_tensors(output.tensors)


def _call_loss(loss: JoinedLoss, outputs: dict[str, Tensor]) -> Tensor:
    result = loss(outputs)
    if not isinstance(result, Tensor):
        raise Error(f"the loss that train_step was given returned a {type(result).__name__}. Return a tensor.")
    return result


def _checked(loss: JoinedLoss | None) -> JoinedLoss | None:
    if loss is not None and not callable(loss):
        raise Error(f"loss is a {type(loss).__name__}. Pass a function that takes the outputs and returns the loss.")
    return None if loss is None else functools.partial(_call_loss, loss)


def _bind(batch: object, step: Step) -> tuple[object, bool, Callable[[Any], Any]]:
    bound = functools.partial(_call_step, step)
    return (batch.items, True, bound) if isinstance(batch, Microbatches) else (batch, False, bound)


def _adapt(optimizers: Optimizers) -> list[Adapter]:
    each = optimizers if isinstance(optimizers, Sequence) else [optimizers]
    return [Adapter(optimizer) for optimizer in each]


def trace(
    module: nn.Module,
    batch: object,
    step: Step,
    config: Config | Mapping[str, object] | str = "",
    *,
    ranks: int | None = None,
    optimizers: Optimizers = (),
    loss: JoinedLoss | None = None,
    **fields: object,
) -> _C.Trace:
    """Records a step for `pipewright plan`, without running it. The module may be on the meta device.

    `batch` is the whole batch of a step, over all replicas. By default the trace covers any power of two of `ranks`.
    """
    return _C.trace(module, *_bind(batch, step), Config(config, **fields), ranks, _adapt(optimizers), _checked(loss))


def _refuse_parts(module: nn.Module, prefix: str, _keep_vars: bool) -> None:
    for name, parameter in module.named_parameters():
        if _C.is_part(parameter):
            raise Error(
                f"state_dict() would give only this rank's part of '{prefix}{name}'. Use the DistributedModel's "
                "save_weights() or gather_state()."
            )


class DistributedModel:
    """A module, spread over the ranks of a world. Every rank makes the calls that move tensors, in the same order."""

    def __init__(
        self, world: World, module: nn.Module, config: Config | Mapping[str, object] | str = "", **fields: object
    ) -> None:
        config = Config(config, **fields)
        self._unloaded = await_weights(module)
        self._model = _C.Model(world, module, config)
        self._module = module
        settings = settings_of(config)
        if settings.get("layout") == "auto" or any(name.endswith("_degree") for name in settings):
            module.register_state_dict_pre_hook(_refuse_parts)
        self._tensors = _stored_tensors(module)

    @property
    def module(self) -> nn.Module:
        return self._module

    def train_step(
        self, batch: object, step: Step, *, accumulate: bool = False, loss: JoinedLoss | None = None
    ) -> _C.StepResult:
        """Computes the loss and its gradients. A batch of None means that this replica has run out of data.

        With `loss`, the step function returns only outputs, and `loss` gets those of all microbatches and replicas.
        """
        return self._model.train_step(*self._bind(batch, step), accumulate, _checked(loss))

    def verify(self, batch: object, step: Step, *, loss: JoinedLoss | None = None) -> _C.Verification:
        """Compares train_step with the same batch as one microbatch, without rewrites. It leaves no gradients."""
        return self._model.verify(*self._bind(batch, step), _checked(loss))

    def eval_step(self, batch: object, step: Step) -> _C.StepResult:
        """The same without gradients. It does not call the module's eval()."""
        return self._model.eval_step(*self._bind(batch, step))

    def prepare(
        self, batch: object, step: Step, optimizers: Optimizers = (), *, loss: JoinedLoss | None = None
    ) -> None:
        """Optional: plans, or plans again, for training on this batch, which should be the largest expected."""
        self._model.prepare(*self._bind(batch, step), _adapt(optimizers), _checked(loss))

    def run(self, code: Callable[[], T]) -> T:
        """Any code that uses the module without gradients, such as generation. Collective within one pipeline."""
        kept: list[T] = []

        def call() -> dict[str, Tensor]:
            with recording():
                result = code()
            # An output is a copy, and may be of a parameter or a buffer. Activations get their contents either way.
            tensors: Any = {"": result} if isinstance(result, Tensor) else result
            if type(tensors) is dict and all(isinstance(value, Tensor) for value in tensors.values()):
                return tensors
            kept.append(result)
            return {}

        self._check_loaded()
        outputs = self._model.run(call)
        return kept[0] if kept else cast(T, outputs.get("", outputs))

    def clip_grad_norm(self, max_norm: float) -> float:
        """Returns the whole model's norm before clipping."""
        return self._model.clip_grad_norm(max_norm)

    def update(self, optimizer: Optimizer) -> bool:
        """Steps the optimizer and clears its gradients. False: skipped, after an overflow under fp16."""
        return self._model.update(Adapter(optimizer))

    def partition(self) -> int:
        return self._model.partition()

    def replica(self) -> int:
        return self._model.replica()

    def replicas(self) -> int:
        return self._model.replicas()

    def replica_slice(self) -> _C.Slice:
        """This replica's rows of a batch that all replicas share."""
        return self._model.replica_slice()

    def plan(self) -> _C.Plan:
        return self._model.plan()

    def local_parameters(self) -> dict[str, Tensor]:
        return self._model.local_parameters()

    def gather_replicas(self, rows: Tensor | None) -> Tensor | None:
        """Every replica's rows, joined along axis 0."""
        return self._model.gather_replicas(rows)

    def gather_state(self) -> dict[str, Tensor]:
        """The whole model, on every rank. For tests and small models."""
        self._check_loaded()
        self._check_same_tensors()
        return self._model.gather_state()

    def gather_gradients(self) -> dict[str, Tensor]:
        return self._model.gather_gradients()

    def gather_weights(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Copies of these parameters and buffers, as save_weights would write them, on rank 0. Others get none."""
        self._check_loaded()
        self._check_same_tensors()
        return self._model.gather_weights(names)

    def weight_types(self) -> dict[str, Tensor]:
        """A meta tensor like that of gather_weights for each name that a file may have. Tied names share theirs."""
        types = self._model.weight_types()
        return {name: types[name] for name in self._tensors if name in types}

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each parameter's whole gradient, on every rank."""
        return self._model.gradient_norms()

    def parameter_norms(self) -> dict[str, float]:
        self._check_loaded()
        return self._model.parameter_norms()

    def load_weights(
        self, path: Path, /, *, strict: bool = True, rename: Callable[[str], str | None] = str
    ) -> LoadReport:
        """From a safetensors file or a Hugging Face folder. `rename` gives the module's name, or None to skip one."""
        self._check_same_tensors()
        converted: dict[str, Callable[[], Tensor] | None] = {}
        if is_transformers_model(self._module):
            from pipewright._hub.reading import translate

            rename, converted = translate(self._module, self.weight_types(), path, rename)
        report = LoadReport(*self._model.load_weights(path, strict, lambda name: rename(name) or "", converted))
        self._unloaded &= {*report.missing, *(name for name, make in converted.items() if make is None)}
        return report

    def save_pretrained(self, folder: Path, /, *, max_shard_size: int | str = "5GB", merge: bool = False) -> None:
        """Writes what from_pretrained loads. Of a PEFT model that is the adapter, or with `merge` a plain model."""
        if not is_transformers_model(self._module):
            raise Error(f"a {type(self._module).__name__} is no model of transformers 5.9 or later. Use save_weights.")
        from pipewright._hub.writing import save_pretrained

        self._check_loaded()
        self._check_same_tensors()
        save_pretrained(self, folder, max_shard_size, merge=merge)

    def save_weights(self, file: Path, /) -> None:
        self._check_loaded()
        self._check_same_tensors()
        self._model.save_weights(file)

    def save_checkpoint(
        self,
        folder: Path,
        /,
        optimizers: Optimizers,
        *,
        user_data: str = "",
        keep: int = 2,
        background: bool = False,
        frozen: bool = True,
    ) -> None:
        """Adds a checkpoint to `folder`, and keeps the newest `keep`. `user_data` is this replica's own text.

        With `background`, it returns once the state is copied, and a thread writes it. Without `frozen`, it leaves
        out the parameters that are frozen, such as the base model of an adapter.
        """
        if not isinstance(user_data, str):
            raise Error(f"user_data is a {type(user_data).__name__}. Pass a str, such as json.dumps of it.")
        self._check_loaded()
        self._check_same_tensors()
        data = user_data.encode(errors="surrogateescape")
        self._model.save_checkpoint(folder, _adapt(optimizers), data, keep, background, frozen)

    def wait_for_checkpoint(self) -> None:
        """Returns when a save in the background is on the disk, and raises if it has failed."""
        self._model.wait_for_checkpoint()

    def resume(self, folder: Path, /, optimizers: Optimizers) -> Resumed | None:
        """Loads the newest whole checkpoint, saved under any layout. None if the folder holds none."""
        self._check_same_tensors()
        user_data = self._model.resume(folder, _adapt(optimizers))
        if user_data is None:
            return None
        self._unloaded.clear()
        return Resumed([data.decode(errors="surrogateescape") for data in user_data])

    def _bind(self, batch: object, step: Step) -> tuple[object, bool, Callable[[Any], Any]]:
        self._check_loaded()
        return _bind(batch, step)

    def _check_loaded(self) -> None:
        if self._unloaded:
            raise Error(
                f"'{min(self._unloaded)}' was built on the meta device, and has no values. Call load_weights with a "
                "file that has it, or build the module inside pw.deferred."
            )

    def _check_same_tensors(self) -> None:
        now = _stored_tensors(self._module)
        for name in sorted(now.keys() | self._tensors.keys()):
            if now.get(name) is not self._tensors.get(name):
                raise Error(
                    f"'{name}' is another tensor than when the DistributedModel was made, so it would be missed. Tie, "
                    "add and replace tensors before that, and change a buffer in place, as with copy_()."
                )
