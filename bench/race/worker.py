"""One rank of a PyTorch contestant. contestant.py starts it, and describes what they say to each other."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.race import RANKS
from bench.race.contestant import CONTESTANTS, IN_ONE_PROCESS, OURS
from bench.race.onednn import linear_layers
from bench.race.pipeline import Pipeline, Settings
from bench.race.task import Chain, Task, make_task, wait_for_device
from bench.race.trainer import Unsplit, replicate
from bench.race.workload import MAX_GRADIENT_NORM, Workload


def unsplit(task: Task, module: nn.Module) -> Unsplit:
    return Unsplit(module, lambda: task.loss(module(*task.inputs), task.labels))


def make_trainer(contestant: str, workload: Workload, settings: dict[str, Any]) -> Pipeline | Unsplit:
    if workload.from_transformers:
        from bench.race import transformers_peers  # here, so that it adds nothing to the other workloads' memory

        return transformers_peers.make_trainer(contestant, workload)
    task = make_task(workload)
    if contestant == "pipelining":
        return Pipeline(task, Settings(**settings))
    if contestant == "ddp":
        return unsplit(task.part(dist.get_rank(), RANKS), replicate(Chain(task.pieces)))
    plain = unsplit(task, Chain(task.pieces))
    return plain.compiled() if contestant == "compiled" else plain


def clip(groups: list[list[nn.Parameter]]) -> None:
    norms: list[Any] = [nn.utils.get_total_norm([p.grad for p in group if p.grad is not None]) for group in groups]
    total = torch.stack([norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, MAX_GRADIENT_NORM, total)


def join_group(folder: Path, rank: int, device: str = "cpu") -> None:
    """The ranks meet through a file and talk over loopback, so nothing listens on another interface."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "nccl" if device == "gpu" else "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", choices=[name for name in CONTESTANTS if name not in OURS])
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--channel", type=Path, required=True)
    parser.add_argument("--workload", required=True)
    parser.add_argument("--settings", required=True)
    args = parser.parse_args()
    workload = Workload(**json.loads(args.workload))
    settings = json.loads(args.settings)
    if workload.device == "gpu":
        torch.cuda.set_device(args.rank)

    with (
        (args.channel / f"commands.{args.rank}").open() as commands,
        (args.channel / f"replies.{args.rank}").open("w") as replies,
        linear_layers(settings.pop("linear", "blas")),
    ):
        if args.contestant not in IN_ONE_PROCESS:
            join_group(args.channel, args.rank, workload.device)
        print(os.getpid(), file=replies, flush=True)
        commands.readline()

        trainer = make_trainer(args.contestant, workload, settings)
        trained = [parameter for parameter in trainer.module.parameters() if parameter.requires_grad]
        # One kernel cannot take both DTensors and plain tensors.
        groups = [[one for one in trained if type(one) is kind] for kind in dict.fromkeys(map(type, trained))]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups], workload.learning_rate, fused=True)
        for steps in commands:
            loss = None
            for _ in range(int(steps)):
                loss = trainer.compute_gradients()
                if workload.from_transformers:
                    clip(groups)
                optimizer.step()
                optimizer.zero_grad()
            wait_for_device()
            print(json.dumps(loss), file=replies, flush=True)

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
