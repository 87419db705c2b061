"""Times how long training stands still for a save of GPT-2 small with AdamW, blocking and in the background."""

import argparse
import statistics
import tempfile
import time

import torch
import transformers

import pipewright as pw

ROUNDS = 5


def measure(folder: str) -> dict[str, list[float]]:
    world = pw.World.join()
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(net.parameters())
    model = pw.DistributedModel(world, net, microbatches=2)
    ids = torch.zeros(2, 64, dtype=torch.long)

    def step() -> None:
        model.train_step(ids, lambda part: net(part, labels=part).loss)
        model.update(optimizer)

    step()
    seconds: dict[str, list[float]] = {"blocking": [], "background": []}
    for _ in range(ROUNDS):
        for kind, pauses in seconds.items():
            world.barrier()
            begin = time.perf_counter()
            model.save_checkpoint(folder, optimizer, background=kind == "background")
            world.barrier()
            pauses.append(time.perf_counter() - begin)
            step()
            model.wait_for_checkpoint()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", help="a folder on the disk to measure, with 5 GB of room (default: TMPDIR)")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().disk) as folder:
        seconds = pw.launch(lambda: measure(folder), 2)[0]
    for kind, pauses in seconds.items():
        print(f"{kind}: median {statistics.median(pauses):.2f} s of {', '.join(f'{pause:.2f}' for pause in pauses)}")
    print(f"ratio: {statistics.median(seconds['background']) / statistics.median(seconds['blocking']):.2f}")


if __name__ == "__main__":
    main()
