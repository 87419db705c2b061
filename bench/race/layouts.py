"""Calibrates this machine, and compares the planner's predictions and its choice of layout with what is measured."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.race import RANKS
from bench.race.arguments import parse_with_shared_flags
from bench.race.contestant import Entry, RaceError
from bench.race.heat import run_heat
from bench.race.planner_match import read_timeline
from bench.race.report import markdown_table
from bench.race.workload import Workload, load_workloads

DEFAULT_WORKLOADS = ["llama", "bert", "vit", "deep", "encoder_decoder"]
AUTO = "layout=auto"
LAYOUTS = [
    "partitions=2,microbatches=4",
    "partitions=2,microbatches=8,recompute=always",
    "ddp=true,microbatches=1",
    "ddp=true,microbatches=2,shard_optimizer_state=true",
    "sharded_data_parallel_degree=2,microbatches=1",
    "tensor_parallel_degree=2,microbatches=2",
    AUTO,
]


@dataclasses.dataclass(frozen=True)
class Outcome:
    layout: str
    expected_seconds: float
    measured_seconds: float
    expected_bytes: int
    measured_bytes: int


def _play(workload: Workload, rounds: int, programs: Path) -> list[Outcome]:
    """The profile is made afresh for each workload, since the speed of a shared machine drifts."""
    with tempfile.TemporaryDirectory(prefix="pipewright-layouts-") as root:
        profile = Path(root, "hardware.txtpb")
        command = [str(programs / "pipewright"), "calibrate", f"-n={RANKS}", f"--output={profile}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        folders = [Path(root, str(index)) for index in range(len(LAYOUTS))]
        entries = [
            Entry(
                "pipewright",
                dict(one.split("=") for one in layout.split(",")) | {"hardware": profile, "report_dir": folder},
            )
            for layout, folder in zip(LAYOUTS, folders, strict=True)
        ]
        results = run_heat(entries, dataclasses.replace(workload, steps_per_turn=1), rounds, programs)
        timelines = map(read_timeline, folders)
        return [
            Outcome(
                layout,
                timeline.expected_step_seconds,
                result.median,
                max(timeline.expected_peak_bytes),
                max(timeline.measured_peak_bytes),
            )
            for layout, result, timeline in zip(LAYOUTS, results, timelines, strict=True)
        ]


def _table(outcomes: dict[str, list[Outcome]]) -> str:
    return markdown_table(
        ["workload", "layout", "s a step", "over the best by hand", "step error", "peak error"],
        [
            [
                name,
                one.layout,
                f"{one.measured_seconds:.3f}",
                f"{one.measured_seconds / min(other.measured_seconds for other in each if other.layout != AUTO):.2f}",
                f"{one.expected_seconds / one.measured_seconds - 1:+.0%}",
                f"{one.expected_bytes / one.measured_bytes - 1:+.0%}",
            ]
            for name, each in outcomes.items()
            for one in each
        ],
    )


def main() -> None:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(prog="python -m bench.race.layouts", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=DEFAULT_WORKLOADS)
    args = parse_with_shared_flags(parser, rounds=5, results="layouts.json")
    os.sched_setaffinity(0, args.cores)
    outcomes = {name: _play(workloads[name], args.rounds, args.build.resolve() / "bin") for name in args.workloads}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(outcomes, default=dataclasses.asdict, indent=2) + "\n")
    print(_table(outcomes))


if __name__ == "__main__":
    try:
        main()
    except RaceError as error:
        sys.exit(str(error))
