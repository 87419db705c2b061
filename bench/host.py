"""Times what a step costs the host beside its kernels: for each operator, and at a sequence length that is new."""

import statistics
import time

import torch
import transformers

import pipewright as pw

CHAIN_LAYERS = 500
OPERATORS_PER_LAYER = 3
CHAIN_STEPS = 200
LENGTHS = range(8, 13)


def time_per_operator(world: pw.World) -> None:
    """The tensors are so small that the kernels take next to no time."""
    layers = [(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Softmax(-1)) for _ in range(CHAIN_LAYERS)]
    net = torch.nn.Sequential(*(module for layer in layers for module in layer))
    model = pw.DistributedModel(world, net, microbatches=1)
    batch = torch.ones(2, 4)
    operators = CHAIN_LAYERS * OPERATORS_PER_LAYER
    parts: dict[str, list[float]] = {"recording": [], "compiling and agreeing": [], "running": []}

    def loss(part: torch.Tensor) -> torch.Tensor:
        begin = time.perf_counter()
        mean: torch.Tensor = net(part).mean()
        parts["recording"].append(time.perf_counter() - begin)
        return mean

    for _ in range(CHAIN_STEPS):
        net.zero_grad()
        begin = time.perf_counter()
        before_running = model.train_step(batch, loss).overhead_seconds
        parts["running"].append(time.perf_counter() - begin - before_running)
        parts["compiling and agreeing"].append(before_running - parts["recording"][-1])
    for name, seconds in parts.items():
        print(f"{name}: {1e6 * statistics.median(seconds) / operators:.2f} µs an operator")


def time_new_lengths(world: pw.World) -> None:
    """Each length is stepped twice: first as a new one, and then as a known one."""
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=16, vocab_size=4096
    )
    net = transformers.LlamaForCausalLM(config)
    model = pw.DistributedModel(world, net, microbatches=1, bf16=True)

    def step(length: int) -> tuple[float, float]:
        """Returns the seconds of the whole step, and of its recording and compiling."""
        ids = torch.randint(config.vocab_size, (1, length))
        net.zero_grad()
        begin = time.perf_counter()
        result = model.train_step(ids, lambda part: net(part, labels=part, use_cache=False).loss)
        return time.perf_counter() - begin, result.overhead_seconds

    step(LENGTHS.start - 1)
    pairs = [(step(length), step(length)) for length in LENGTHS]
    for index, name in enumerate(["a new length", "a known length"]):
        whole, recording = (statistics.median(pair[index][part] for pair in pairs) for part in (0, 1))
        print(f"{name}: {whole:.3f} s a step, of which {1e3 * recording:.1f} ms for recording and compiling")


def main() -> None:
    world = pw.World.join()
    time_per_operator(world)
    time_new_lengths(world)


if __name__ == "__main__":
    main()
