"""One rank of the `python` contestant: transformers' own GPT-2, through Pipewright's Python front."""

import argparse
import json
import os
from pathlib import Path

import torch
import transformers

import pipewright as pw
from bench.race.workload import Workload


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

        options = workload.options
        torch.manual_seed(0)
        sizes = {
            "vocab_size": options["vocabulary"],
            "n_positions": options["sequence"],
            "n_embd": options["width"],
            "n_layer": options["layers"],
            "n_head": options["heads"],
        }
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), options["dropout"])
        net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, use_cache=False))
        ids = torch.randint(options["vocabulary"], (workload.batch, options["sequence"]))
        optimizer = torch.optim.AdamW(net.parameters(), workload.learning_rate)
        model = pw.DistributedModel(world, net, args.config, device=workload.device)
        for steps in commands:
            loss = None
            for _ in range(int(steps)):
                loss = model.train_step(ids, lambda part: net(part, labels=part).loss).loss
                model.update(optimizer)
            print(json.dumps(loss), file=replies, flush=True)


if __name__ == "__main__":
    main()
