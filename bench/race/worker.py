"""One rank of a PyTorch contestant. contestant.py starts it, and describes what they say to each other."""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bench.race import RANKS
from bench.race.pipeline import Pipeline, Settings
from bench.race.task import Chain, Task, make_task, wait_for_device
from bench.race.workload import Workload


class Unsplit:
    """The whole model on this rank."""

    def __init__(self, task: Task, module: nn.Module) -> None:
        self._task = task
        self.module = module

    def compute_gradients(self) -> float:
        loss = self._task.loss(self.module(*self._task.inputs), self._task.labels)
        loss.backward()
        return loss.item()


def make_trainer(contestant: str, task: Task, settings: str) -> Pipeline | Unsplit:
    if contestant == "pipelining":
        return Pipeline(task, Settings(**json.loads(settings)))
    if contestant == "ddp":
        module = nn.parallel.DistributedDataParallel(
            Chain(task.pieces), gradient_as_bucket_view=True, forward_sync_buffers=False
        )
        return Unsplit(task.part(dist.get_rank(), RANKS), module)
    return Unsplit(task, Chain(task.pieces))


def join_group(folder: Path, rank: int, device: str = "cpu") -> None:
    """The ranks meet through a file and talk over loopback, so nothing listens on another interface."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "nccl" if device == "gpu" else "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", choices=["pipelining", "ddp", "single"])
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--channel", type=Path, required=True)
    parser.add_argument("--workload", required=True)
    parser.add_argument("--settings", required=True)
    args = parser.parse_args()
    workload = Workload(**json.loads(args.workload))
    if workload.device == "gpu":
        torch.cuda.set_device(args.rank)

    with (
        (args.channel / f"commands.{args.rank}").open() as commands,
        (args.channel / f"replies.{args.rank}").open("w") as replies,
    ):
        if args.contestant != "single":
            join_group(args.channel, args.rank, workload.device)
        print(os.getpid(), file=replies, flush=True)
        commands.readline()

        trainer = make_trainer(args.contestant, make_task(workload), args.settings)
        optimizer = torch.optim.AdamW(trainer.module.parameters(), workload.learning_rate, fused=True)
        for steps in commands:
            loss = None
            for _ in range(int(steps)):
                loss = trainer.compute_gradients()
                optimizer.step()
                optimizer.zero_grad()
            wait_for_device()
            print(json.dumps(loss), file=replies, flush=True)

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
