"""One rank that trains a `transformers` model through Pipewright's Python front."""

import argparse
import functools
import json
import os
from pathlib import Path

import torch

import pipewright as pw
from bench.race.transformers_task import make_transformers_task, model_loss
from bench.race.workload import MAX_GRADIENT_NORM, Workload


class Front:
    def __init__(self, world: pw.World, workload: Workload, config: str) -> None:
        task = make_transformers_task(workload)
        trained = [parameter for parameter in task.net.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, workload.learning_rate, fused=True)
        self.model = pw.DistributedModel(world, task.net, config, device=workload.device)
        self._batch = task.part(self.model.replica(), self.model.replicas()).batch
        self._loss = functools.partial(model_loss, task.net)

    def compute_gradients(self) -> float:
        return self.model.train_step(self._batch, self._loss).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channel", type=Path, required=True)
    parser.add_argument("--workload", required=True)
    parser.add_argument("--config", required=True)
    args = parser.parse_args()
    workload = Workload(**json.loads(args.workload))
    world = pw.World.join()

    with (
        (args.channel / f"commands.{world.rank()}").open() as commands,
        (args.channel / f"replies.{world.rank()}").open("w") as replies,
    ):
        print(os.getpid(), file=replies, flush=True)
        commands.readline()

        front = Front(world, workload, args.config)
        for steps in commands:
            loss = None
            for _ in range(int(steps)):
                loss = front.compute_gradients()
                if workload.from_transformers:
                    front.model.clip_grad_norm(MAX_GRADIENT_NORM)
                front.model.update(front.optimizer)
            print(json.dumps(loss), file=replies, flush=True)


if __name__ == "__main__":
    main()
