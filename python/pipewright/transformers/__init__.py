"""`transformers.Trainer` and its subclasses, on a pipeline. docs/trainer.md is the manual."""

import transformers

from pipewright.transformers._trainer import TrainerMixin


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the layout from `pipewright=` or PIPEWRIGHT_CONFIG."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer`, with the layout from `pipewright=` or PIPEWRIGHT_CONFIG."""


__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]
