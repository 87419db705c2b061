"""The race's results, as a Markdown table and as JSON."""

import dataclasses
import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.race.heat import Result
from bench.race.workload import Workload


@dataclasses.dataclass(frozen=True)
class Race:
    workload: Workload
    flops: int  # in a step
    peak_flops_per_second: float
    matmul_flops_per_second: float
    results: Sequence[Result]

    def share(self, result: Result, flops_per_second: float) -> str:
        """Both rates are the CPU's, so a race on GPUs has no share of them."""
        return f"{self.flops / flops_per_second / result.median:.0%}" if self.workload.device == "cpu" else ""


def describe_machine() -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": sorted(os.sched_getaffinity(0)),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (header, rule, *rows))


def to_table(races: Mapping[str, Race]) -> str:
    """Each time is also given as a multiple of the time of its workload's first contestant."""
    header = [
        "workload",
        "contestant",
        "s a step",
        "min to max",
        "relative",
        "first step s",
        "of matmul rate",
        "of FMA peak",
        "peak MiB a rank",
        "last loss",
        "settings",
    ]
    rows = []
    for name, race in races.items():
        rows += [
            [
                name,
                result.entry.contestant,
                f"{result.median:.3f}",
                f"{min(result.seconds):.3f} to {max(result.seconds):.3f}",
                f"{result.median / race.results[0].median:.2f}",
                f"{result.first_step_seconds:.1f}",
                race.share(result, race.matmul_flops_per_second),
                race.share(result, race.peak_flops_per_second),
                ", ".join(str(peak >> 20) for peak in result.peak_bytes),
                f"{result.losses[-1]:.3f}",
                result.entry.describe_settings(),
            ]
            for result in race.results
        ]
    return markdown_table(header, rows)


def result_to_json(result: Result) -> dict[str, Any]:
    return dataclasses.asdict(result) | {"median_seconds": result.median}


def to_json(races: Mapping[str, Race]) -> dict[str, Any]:
    return {
        "machine": describe_machine(),
        "races": {
            name: dataclasses.asdict(race) | {"results": [result_to_json(result) for result in race.results]}
            for name, race in races.items()
        },
    }
