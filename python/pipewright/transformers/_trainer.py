"""The stock training loop stays in charge. Its training_step becomes the step function."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import DistributedType
from torch import Tensor
from torch.utils import _pytree

from pipewright._batch import Microbatches, Whole
from pipewright._config import Config
from pipewright._error import Error
from pipewright._hub import has_adapters, is_transformers_model
from pipewright._model import DistributedModel, StepOutput
from pipewright._world import World, on_rank_0, warn
from pipewright.transformers._accelerator import Accelerator, NeedsWholeBatchError
from pipewright.transformers._arguments import given_config, set_up
from pipewright.transformers._spreading import has_plan, outside_forward, spread

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

# This folder of a checkpoint takes the place of optimizer.pt.
_OWN_FOLDER = "pipewright"


def _uncut(batches: list[Any]) -> Microbatches[Any]:
    """Each batch is one microbatch, whatever it holds."""
    return Microbatches([(Whole(batch), torch.zeros(1)) for batch in batches])


def _has_rows(inputs: Mapping[str, Any]) -> bool:
    """Whether all that a batch holds has the same rows, as a packed batch or a list of images does not."""
    members = [leaf for leaf in _pytree.tree_leaves(dict(inputs)) if not isinstance(leaf, bool | None)]
    return all(isinstance(one, Tensor) for one in members) and len({one.shape[:1] for one in members} - {()}) == 1


class TrainerMixin(_Base):  # type: ignore[misc]
    """Runs any subclass of `transformers.Trainer` on a pipeline: `class Mine(TrainerMixin, trl.SFTTrainer)`."""

    def __init__(
        self,
        *args: Any,
        pipewright: Config | Mapping[str, object] | str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._given_config = given_config(pipewright)
        self._world = World.join()
        self._waiting: list[tuple[Any, Any]] = []
        super().__init__(*args, **kwargs)

    @property
    def pipewright(self) -> DistributedModel:
        """The model as it is spread over the ranks. The first use is collective."""
        return spread(self.model, self._given_config, self._setup)

    # Processes and devices

    def create_accelerator_and_postprocess(self) -> None:
        self._setup = set_up(self.args, self._given_config, self._world.size())
        self._cuts_batches = self._setup.cuts_batches
        super().create_accelerator_and_postprocess()
        Accelerator.take_over(self.accelerator, self._setup, lambda: self.pipewright)
        self.gather_function = self.accelerator.gather_for_metrics

        # Accelerate's states share one dict, and the arguments get their own.
        state = copy.copy(self.args.distributed_state)
        state.__dict__ = vars(state) | {
            "device": self.accelerator.device,
            "distributed_type": DistributedType.NO,
            "local_process_index": self._world.local_rank(),
            "num_processes": self._setup.replicas,
            "process_index": self._world.rank(),
        }
        self.args.distributed_state, self.args._setup_devices, self.args._n_gpu = state, state.device, 0

    @contextlib.contextmanager
    def _as_replica(self) -> Iterator[None]:
        """The arguments' process_index says who logs and saves. Inside this block it says whose data and draws."""
        self.args.distributed_state.process_index = self.accelerator.process_index
        try:
            yield
        finally:
            self.args.distributed_state.process_index = self._world.rank()

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_replica():
            return super()._get_dataloader(*args, **kwargs)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        pass

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        """The stock one finds that out by reading the gradients that live on other ranks."""
        return False

    def store_flos(self) -> None:
        own = torch.tensor(self.current_flos, dtype=torch.float64)
        self.current_flos: float = self.accelerator.reduce(own).item()
        super().store_flos()

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("Pipewright cannot honour hyperparameter_search. Start one job for each trial.")

    # Steps

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._waiting = []
        if resume_from_checkpoint is True:
            resume_from_checkpoint = on_rank_0(self._last_finished_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The batches of one update run together, so the last call returns the loss of them all."""
        self._waiting.append((inputs, num_items_in_batch))
        if not self.accelerator.sync_gradients:
            return torch.zeros(())
        batches, self._waiting = self._waiting, []
        stock = functools.partial(super().training_step, model)
        # A schedule-free optimizer writes to the parameters here, which a step function may not do.
        getattr(self.optimizer, "train", lambda: None)()
        # The replicas must make the same calls.
        can_cut = self._cuts_batches and all(_has_rows(inputs) for inputs, _ in batches)
        if self._cuts_batches and self.accelerator.gather(torch.tensor([can_cut])).all():
            return torch.tensor(self._train_in_pieces(stock, batches))
        return torch.tensor(self._train_whole(stock, batches))

    def _loss_of(self, stock: Callable[..., Any], inputs: Any, items: Any, scale: int, *, is_piece: bool) -> Tensor:
        """A Trainer adds up the losses of an update's batches, and the engine takes their mean."""
        with self.accelerator.collecting_losses(of_piece=is_piece) as losses, outside_forward(self._setup):
            stock(copy.copy(inputs), items)
        if not losses:
            raise Error("training_step did not call accelerator.backward, so there is no loss to train on.")
        loss: Tensor = sum(losses[1:], losses[0])
        return loss if scale == 1 else loss * scale

    def _train_step(self, batch: Any, step: Callable[[Any], Any], *, accumulate: bool = False) -> float:
        result = self.pipewright.train_step(batch, step, accumulate=accumulate)
        if result.stop_requested:
            self.control.should_save = self.control.should_training_stop = True
        return result.loss

    def _train_whole(self, stock: Callable[..., Any], batches: list[tuple[Any, Any]]) -> float:
        def step(microbatch: Any) -> StepOutput:
            inputs, items = microbatch[0]
            return StepOutput(self._loss_of(stock, inputs, items, len(batches), is_piece=False), weight=1)

        return self._train_step(_uncut(batches), step)

    def _train_in_pieces(self, stock: Callable[..., Any], batches: list[tuple[Any, Any]]) -> float:
        # Under layout=auto, accumulated calls would share one loss. Gradients add up without them too.
        scale = 1 if self._setup.is_automatic else len(batches)
        losses: list[float] = []
        try:
            for inputs, items in batches:
                step = functools.partial(self._loss_of, stock, items=items, scale=scale, is_piece=True)
                losses.append(self._train_step(dict(inputs), step, accumulate=len(losses) + 1 < scale))
        except NeedsWholeBatchError:
            if losses:
                raise
        else:
            return sum(losses) / scale
        self._cuts_batches = False
        warn(
            "compute_loss gathers values of its whole batch, so batches are not cut, and each is one microbatch. "
            "To keep the pipeline busy, lower per_device_train_batch_size and raise gradient_accumulation_steps."
        )
        return self._train_whole(stock, batches)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        stock = super().prediction_step

        def predict(loss_only: bool) -> Any:
            # Each batch counts its own tokens, so that the evaluation loss is the same under any layout.
            was_averaging, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
            try:
                with outside_forward(self._setup):
                    return stock(model, copy.copy(inputs), loss_only, *args, **kwargs)
            finally:
                self.args.average_tokens_across_devices = was_averaging

        # Only a step makes a plan, and without one the whole model would run on one rank.
        if not has_plan(self.pipewright):
            may_have_loss = prediction_loss_only or any(name in inputs for name in ("labels", *self.label_names))
            loss = self._plan(predict, may_have_loss=may_have_loss)
            if prediction_loss_only:
                return loss, None, None
        return self.pipewright.run(lambda: predict(prediction_loss_only))

    def _plan(self, predict: Callable[[bool], Any], *, may_have_loss: bool) -> Tensor | None:
        """Plans for the loss, which it returns, or else for the predictions."""

        def step(_: object) -> StepOutput:
            loss = predict(True)[0] if may_have_loss else None
            others = _pytree.tree_leaves(predict(False)[1]) if loss is None else []
            tensors = {str(i): one for i, one in enumerate(others) if isinstance(one, Tensor)}
            return StepOutput(tensors=tensors | {"loss": torch.empty(0) if loss is None else loss})

        loss = self.pipewright.eval_step(_uncut([None]), step).each("loss")[0]
        return loss if loss.numel() > 0 else None

    # Files

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if is_transformers_model(self.model):
            self.pipewright.save_pretrained(folder)
        else:
            on_rank_0(lambda: folder.mkdir(parents=True, exist_ok=True))
            self.pipewright.save_weights(folder / "model.safetensors")

        def save_the_rest() -> None:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / "training_args.bin")

        on_rank_0(save_the_rest)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            super().create_model_card(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._world.barrier()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, optimizer = Path(output_dir), self.optimizer.optimizer
        self.pipewright.save_checkpoint(folder / _OWN_FOLDER, optimizer, keep=1, frozen=not has_adapters(self.model))
        on_rank_0(lambda: torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt"))

    def _save_rng_state(self, output_dir: str) -> None:
        """The first rank of each replica writes its file, before rank 0 finishes the checkpoint."""
        replicas = self._world.all_gather(str(self.accelerator.process_index))
        if replicas.index(replicas[self._world.rank()]) == self._world.rank():
            with self._as_replica():
                super()._save_rng_state(output_dir)
        self._world.barrier()

    def _last_finished_checkpoint(self) -> str:
        """A job that was killed while it saved has left a folder without the file that is written last."""
        folders = (file.parent for file in Path(self.args.output_dir).glob("checkpoint-*/trainer_state.json"))
        steps = {int(step): one for one in folders if (step := one.name.removeprefix("checkpoint-")).isdigit()}
        if not steps:
            raise Error(f"there is no finished checkpoint in {self.args.output_dir}. Leave resume_from_checkpoint out.")
        return str(steps[max(steps)])

    def _load_model(self, folder: str) -> None:
        """PEFT puts an adapter that is not called "default" into a subfolder."""
        if has_adapters(self.model) and not Path(folder, "adapter_config.json").exists():
            folder = str(Path(folder, next(iter(self.model.peft_config))))
        self.pipewright.load_weights(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not Path(resume_from_checkpoint, _OWN_FOLDER).is_dir():
            self._load_model(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_model(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _OWN_FOLDER).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        if self.pipewright.resume(Path(checkpoint, _OWN_FOLDER), self.optimizer.optimizer) is None:
            raise Error(f"{checkpoint} was not finished. Resume from an earlier checkpoint.")
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))

    def _load_scaler(self, checkpoint: str | None) -> None:
        pass

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._as_replica():
            super()._load_rng_state(checkpoint)
