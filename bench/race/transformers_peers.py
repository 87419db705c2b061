"""How each peer computes the gradients of a `transformers` workload."""

import torch.distributed as dist
from torch import Tensor, nn

from bench.race import RANKS, by_hand
from bench.race.contestant import SHARDED
from bench.race.trainer import Unsplit, replicate
from bench.race.transformers_task import IGNORED_LABEL, TransformersTask, make_transformers_task, model_loss
from bench.race.workload import Workload


def _data_parallel(task: TransformersTask, module: nn.Module) -> Unsplit:
    batch = task.part(dist.get_rank(), RANKS).batch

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
        return _data_parallel(task, replicate(task.net))
    if contestant in SHARDED:
        from bench.race import sharded_peers  # here, so that it adds nothing to the other peers' memory

        is_split = contestant == "dtensor"
        return sharded_peers.tensor_parallel(task) if is_split else _data_parallel(task, sharded_peers.shard(task.net))
    if contestant == "by_hand":
        return Unsplit(task.net, by_hand.LOSSES[workload.model](task))
    plain = Unsplit(task.net, lambda: model_loss(task.net, task.batch))
    return plain.compiled() if contestant == "compiled" else plain
