"""Compares recomputation by region with PyTorch's checkpointing, on a Llama of 16 layers in one process."""

import functools
import os
import resource
import statistics
import time

import torch
import transformers

import pipewright as pw

CONFIG = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 4}
VOCABULARY = 512
MICROBATCHES = 2
LENGTH = 1024
ROUNDS = 3
# Each has Pipewright's config, or None for plain PyTorch, and says whether the model checkpoints its layers.
TRAINERS = {
    "PyTorch, gradient_checkpointing_enable()": (None, True),
    "Pipewright, gradient_checkpointing_enable()": ("recompute=never", True),
    "Pipewright, recompute=always": ("recompute=always", False),
}


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(config: str | None, checkpoints: bool) -> tuple[int, float]:
    """Returns how far two steps grow the process beyond the model, and the time of the second."""
    world = pw.World.join()
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **CONFIG))
    if checkpoints:
        net.gradient_checkpointing_enable()
    batch = torch.randint(VOCABULARY, (MICROBATCHES, LENGTH))
    model = config and pw.DistributedModel(world, net, config, microbatches=MICROBATCHES)
    before = peak_bytes()
    for _ in range(2):
        net.zero_grad()
        begin = time.perf_counter()
        if model:
            model.train_step(batch, lambda ids: net(ids, labels=ids).loss)
        else:
            for ids in batch.chunk(MICROBATCHES):
                (net(ids, labels=ids).loss / MICROBATCHES).backward()
    return peak_bytes() - before, time.perf_counter() - begin


def main() -> None:
    # Freed memory then goes back to the system, so that the resident size follows the tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    rounds = [[pw.launch(functools.partial(train, *how), 1)[0] for how in TRAINERS.values()] for _ in range(ROUNDS)]
    for name, runs in zip(TRAINERS, zip(*rounds, strict=True), strict=True):
        growth, seconds = (statistics.median(figures) for figures in zip(*runs, strict=True))
        print(f"{name}: {growth / 2**20:.0f} MiB, {seconds:.2f} s a step")


if __name__ == "__main__":
    main()
