"""A model with the batch that it is trained on. task.cc builds the same for Pipewright."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.race import gpt2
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


TASKS = {"gpt2": gpt2_task}


def make_task(workload: Workload) -> Task:
    torch.manual_seed(0)
    return TASKS[workload.model](workload)
