"""A model with the batch that it is trained on. task.cc builds the same for Pipewright."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.race import encoder_decoder, gpt2, lstm, unet
from bench.race.workload import Workload

type Values = tuple[Tensor, ...]


def as_values(result: Tensor | Values) -> Values:
    return result if isinstance(result, tuple) else (result,)


class Chain(nn.ModuleList):
    """Pieces that run in turn. Each is given what the one before returned: a tensor, or the members of a tuple."""

    def forward(self, *inputs: Tensor) -> Tensor | Values:
        result: Tensor | Values = inputs
        for piece in self:
            result = piece(*as_values(result))
        return result


@dataclasses.dataclass(frozen=True)
class Task:
    pieces: list[nn.Module]  # a pipeline may be cut between any two
    inputs: Values
    labels: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]

    def part(self, index: int, count: int) -> "Task":
        """The same model, with one of `count` equal parts of the batch."""
        inputs = tuple(tensor.chunk(count)[index] for tensor in self.inputs)
        return dataclasses.replace(self, inputs=inputs, labels=self.labels.chunk(count)[index])


def gpt2_task(workload: Workload) -> Task:
    options = workload.options
    pieces = gpt2.make_pieces(**options)
    ids, labels = torch.randint(options["vocabulary"], (2, workload.batch, options["sequence"]))
    return Task(pieces, (ids,), labels, gpt2.token_loss)


def encoder_decoder_task(workload: Workload) -> Task:
    options, sequence = workload.options, workload.options["sequence"]
    pieces = encoder_decoder.make_pieces(**options)
    source, target, labels = torch.randint(options["vocabulary"], (3, workload.batch, sequence))
    lengths = torch.randint((sequence + 1) // 2, sequence + 1, (2, workload.batch, 1))
    source_mask, target_mask = torch.arange(sequence) < lengths
    labels = labels.masked_fill(~target_mask, encoder_decoder.IGNORED_LABEL)
    loss = functools.partial(encoder_decoder.padded_loss, labels_per_row=int(target_mask.sum()) / workload.batch)
    return Task(pieces, (source, source_mask, target, target_mask), labels, loss)


def unet_task(workload: Workload) -> Task:
    options, side = workload.options, workload.options["side"]
    pieces = unet.make_pieces(options["channels"], options["classes"], options["width"], options["depth"])
    images = torch.randn(workload.batch, options["channels"], side, side)
    labels = torch.randint(options["classes"], (workload.batch, side, side))
    # The layout that oneDNN's convolutions work in, which saves reordering around each.
    Chain(pieces).to(memory_format=torch.channels_last)
    return Task(pieces, (images.contiguous(memory_format=torch.channels_last),), labels, functional.cross_entropy)


def lstm_task(workload: Workload) -> Task:
    options = workload.options
    pieces = lstm.make_pieces(options["vocabulary"], options["width"], options["layers"], options["dropout"])
    ids, labels = torch.randint(options["vocabulary"], (2, workload.batch, options["sequence"]))
    return Task(pieces, (ids,), labels, lstm.loss)


TASKS = {"gpt2": gpt2_task, "encoder_decoder": encoder_decoder_task, "unet": unet_task, "lstm": lstm_task}


def make_task(workload: Workload) -> Task:
    torch.manual_seed(0)
    task = TASKS[workload.model](workload)
    if workload.device == "cpu":
        return task
    Chain(task.pieces).cuda()
    return dataclasses.replace(task, inputs=tuple(tensor.cuda() for tensor in task.inputs), labels=task.labels.cuda())


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
