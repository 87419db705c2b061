"""Trains an embedding model with in-batch negatives on 256 pairs, in the memory that plain PyTorch needs for 32."""

import os
import resource
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import pipewright as pw

FEW_PAIRS = 32
MANY_PAIRS = 256
MICROBATCHES = 16
LENGTH = 64
STEPS = 2
CONFIG = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
VOCABULARY = 8192


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def loss_of(net: torch.nn.Module, pairs: Tensor) -> Tensor:
    queries, passages = (torch.nn.functional.normalize(net(ids)[0].mean(1), dim=-1) for ids in pairs.unbind(1))
    return torch.nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(len(pairs)))


def train(pairs: int, memory_limit: int | None) -> dict[str, Any]:
    """Without a limit it runs plain PyTorch. The growth counts from before the model is made."""
    kind, config = transformers.BertModel, transformers.BertConfig(vocab_size=VOCABULARY, **CONFIG)
    world = pw.World.join()
    before = peak_bytes()
    torch.manual_seed(0)
    net = kind(config, add_pooling_layer=False).eval()
    batch = torch.randint(VOCABULARY, (pairs, 2, LENGTH))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
    model = memory_limit and pw.DistributedModel(world, net, microbatches=MICROBATCHES, memory_limit=str(memory_limit))
    first: list[Tensor] = []
    for _ in range(STEPS):
        begin = time.perf_counter()
        if model:
            model.train_step(batch, lambda part: loss_of(net, part))
        else:
            loss_of(net, batch).backward()
        first = first or [parameter.grad.clone() for parameter in net.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return {
        "growth": peak_bytes() - before,
        "seconds": time.perf_counter() - begin,
        "gradient": torch.cat([gradient.flatten() for gradient in first]).numpy(),
        "plan": str(model.plan()) if model else "",
    }


def main() -> None:
    # Freed memory then goes back to the system, so that the resident size follows the tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    few = pw.launch(lambda: train(FEW_PAIRS, None), 1)[0]
    many = pw.launch(lambda: train(MANY_PAIRS, None), 1)[0]
    ours = pw.launch(lambda: train(MANY_PAIRS, few["growth"]), 1)[0]
    print(ours["plan"])
    for name, pairs, run in (
        ("PyTorch", FEW_PAIRS, few),
        ("PyTorch", MANY_PAIRS, many),
        ("Pipewright", MANY_PAIRS, ours),
    ):
        print(f"{name}, {pairs} pairs: {run['growth'] / 2**20:.0f} MiB, {run['seconds']:.1f} s a step")
    found, expected = (torch.from_numpy(run["gradient"]) for run in (ours, many))
    print(f"the gradients differ by {(found - expected).norm() / expected.norm():.1e} of their norm")


if __name__ == "__main__":
    main()
