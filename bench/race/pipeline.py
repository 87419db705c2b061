"""The peer: torch.distributed.pipelining, cut by hand."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from bench.race import RANKS
from bench.race.stage import Stage
from bench.race.task import Task

# The rank of each stage, for every schedule that the peer has.
LOOP = tuple(range(RANKS))
V = LOOP + LOOP[::-1]
LAYOUTS = [
    ("1F1B", LOOP),
    ("GPipe", LOOP),
    ("Interleaved1F1B", LOOP * 2),
    ("Interleaved1F1B", LOOP * 3),
    ("LoopedBFS", LOOP * 2),
    ("InterleavedZeroBubble", LOOP * 2),
    ("ZBVZeroBubble", V),
    ("DualPipeV", V),
]


@dataclasses.dataclass(frozen=True)
class Settings:
    schedule: str
    ranks: Sequence[int]  # of each stage
    cuts: Sequence[int]  # the first piece of each stage but the first
    microbatches: int


def split[T](pieces: Sequence[T], cuts: Sequence[int]) -> list[Sequence[T]]:
    return [pieces[begin:end] for begin, end in itertools.pairwise((0, *cuts, len(pieces)))]


class Pipeline:
    """This rank's stages. It keeps no reference to the pieces of the others."""

    def __init__(self, task: Task, settings: Settings) -> None:
        rank = dist.get_rank()
        chains = [
            Stage(pieces, first=index == 0, last=index == len(settings.cuts))
            for index, pieces in enumerate(split(task.pieces, settings.cuts))
        ]
        local = [index for index, owner in enumerate(settings.ranks) if owner == rank]
        remote = nn.ModuleList(chain for index, chain in enumerate(chains) if index not in local)
        self.module = nn.ModuleList(chains[index] for index in local)

        # The library knows nothing of tied weights. Stages on one rank share the parameter; across ranks, each has a
        # copy, and their gradients have to be summed.
        on_both = set(self.module.parameters()) & set(remote.parameters())
        self._tied = [parameter for parameter in nn.ModuleList(chains).parameters() if parameter in on_both]
        self._inputs = task.inputs if settings.ranks[0] == rank else ()
        self._labels = task.labels if settings.ranks[-1] == rank else None

        # Scaling the loss saves the pass over all gradients that `scale_grads` makes.
        loss, microbatches = task.loss, settings.microbatches
        stages = [PipelineStage(chains[index], index, len(chains), task.labels.device) for index in local]
        self._schedule = get_schedule_class(settings.schedule)(
            stages if len(stages) > 1 else stages[0],
            microbatches,
            loss_fn=lambda outputs, labels: loss(outputs, labels) / microbatches,
            scale_grads=False,
        )

    def compute_gradients(self) -> float | None:
        losses: list[Tensor] = []
        self._schedule.step(*self._inputs, target=self._labels, losses=losses, return_outputs=False)
        for parameter in self._tied:
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad)
        return sum(loss.item() for loss in losses) if losses else None
