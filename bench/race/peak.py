"""How long a step would take if the cores did nothing but its multiplications and additions."""

import statistics
import subprocess
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.race import RANKS
from bench.race.task import Chain, make_task
from bench.race.workload import Workload


def step_flops(workload: Workload) -> int:
    """Those of the matrix products and convolutions, forward and backward, as PyTorch counts them."""
    row = make_task(workload).part(0, workload.batch)
    # The counter does not see into oneDNN's LSTM.
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        row.loss(Chain(row.pieces)(*row.inputs), row.labels).backward()
    return int(counter.get_total_flops()) * workload.batch


def peak_flops_per_second(programs: Path) -> float:
    """Of all the race's cores at once: the median of five tries."""

    def sample() -> float:
        loops = [subprocess.Popen([programs / "race_fma_peak"], stdout=subprocess.PIPE) for _ in range(RANKS)]
        return sum(float(loop.communicate(timeout=60)[0]) for loop in loops)

    return statistics.median(sample() for _ in range(5))
