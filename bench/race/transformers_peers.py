"""How each peer computes the gradients of a `transformers` workload."""

import torch.distributed as dist
from torch import Tensor

from bench.race import RANKS, by_hand
from bench.race.trainer import Unsplit, replicate
from bench.race.transformers_task import IGNORED_LABEL, TransformersTask, make_transformers_task, model_loss
from bench.race.workload import Workload


def _data_parallel(task: TransformersTask) -> Unsplit:
    module, batch = replicate(task.net), task.part(dist.get_rank(), RANKS).batch

    def loss() -> Tensor:
        """DDP averages the ranks' gradients, so each rank's mean is weighted by its share of all the labels."""
        own = (batch["labels"] != IGNORED_LABEL).sum()
        total = own.clone()
        dist.all_reduce(total)
        return model_loss(module, batch) * (RANKS * own / total)

    return Unsplit(module, loss)


def make_trainer(contestant: str, workload: Workload) -> Unsplit:
    task = make_transformers_task(workload)
    if workload.device == "gpu":
        task = TransformersTask(task.net.cuda(), {name: rows.cuda() for name, rows in task.batch.items()})
    if contestant == "ddp":
        return _data_parallel(task)
    if contestant == "by_hand":
        return Unsplit(task.net, by_hand.LOSSES[workload.model](task))
    plain = Unsplit(task.net, lambda: model_loss(task.net, task.batch))
    return plain.compiled() if contestant == "compiled" else plain
