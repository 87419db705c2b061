"""How long a step would take if the cores did nothing but its multiplications and additions."""

import statistics
import subprocess
import timeit
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.race import RANKS, onednn
from bench.race.task import Chain, make_task
from bench.race.trainer import Unsplit
from bench.race.worker import unsplit
from bench.race.workload import Workload

MATMUL_SIDE = 2048
MATMUL_TRIES = 5


def _first_row(workload: Workload) -> Unsplit:
    if workload.from_transformers:
        from bench.race.transformers_task import make_transformers_task, model_loss  # the others run without it

        task = make_transformers_task(workload).part(0, workload.batch)
        return Unsplit(task.net, lambda: model_loss(task.net, task.batch))
    row = make_task(workload).part(0, workload.batch)
    return unsplit(row, Chain(row.pieces))


def step_flops(workload: Workload) -> int:
    """Those of the plain model's matrix products and convolutions, forward and backward, as PyTorch counts them."""
    row = _first_row(workload)
    # The counter sees neither into oneDNN's LSTM nor into the CPU's fused attention.
    with (
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        row.compute_gradients()
    return int(counter.get_total_flops()) * workload.batch


def matmul_flops_per_second() -> float:
    """Of a large fp32 product on all the race's cores: the best try, with PyTorch's BLAS or with oneDNN."""
    torch.set_num_threads(RANKS)
    a, b = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE)
    products = [lambda: a @ b, lambda: a @ b.T, lambda: onednn.linear(a, b, None), lambda: onednn.linear(a, b.T, None)]
    seconds = min(timeit.timeit(product, number=1) for _ in range(MATMUL_TRIES) for product in products)
    return 2 * MATMUL_SIDE**3 / seconds


def peak_flops_per_second(programs: Path) -> float:
    """Of all the race's cores at once: the median of five tries."""

    def sample() -> float:
        loops = [subprocess.Popen([programs / "race_fma_peak"], stdout=subprocess.PIPE) for _ in range(RANKS)]
        return sum(float(loop.communicate(timeout=60)[0]) for loop in loops)

    return statistics.median(sample() for _ in range(5))
