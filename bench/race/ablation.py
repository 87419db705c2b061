"""Turns each of Pipewright's optimisations off in turn, and compares the loss curves with and without rewrites."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path

from bench.race.arguments import parse_with_shared_flags
from bench.race.contestant import Entry, RaceError
from bench.race.heat import run_heat
from bench.race.report import describe_machine, markdown_table
from bench.race.workload import Workload, load_cpp_workloads

REWRITES = ["linear", "cross_entropy", "embedding", "attention", "dead_rows"]
ROW_PROGRAMS = "row_programs+norm+activation+dropout"
IMAGE_REWRITES = ["convolution", "batch_norm"]
CHANGES = {
    **{name: {"skip_rewrites": name} for name in REWRITES + IMAGE_REWRITES},
    "row programs": {"skip_rewrites": ROW_PROGRAMS},
    "all rewrites": {"rewrites": "false"},
    "the allocator": {"PIPEWRIGHT_KEEP_ALLOCATOR": "1"},
    "the choice of schedule (1F1B)": {"pipeline": "interleaved"},
}
AT_ONCE = 3  # beside the unchanged entry; all of a heat are in memory together
CURVE_STEPS = 10


def _entry(workload: Workload, change: dict[str, str]) -> Entry:
    return Entry("pipewright", {"microbatches": workload.planner_microbatches} | change)


def slowdowns(workload: Workload, rounds: int, programs: Path) -> dict[str, float]:
    """By change: the median step over that of the unchanged entry in the same rounds."""
    idle = REWRITES if workload.model == "unet" else IMAGE_REWRITES
    ratios: dict[str, float] = {}
    for names in itertools.batched((name for name in CHANGES if name not in idle), AT_ONCE, strict=False):
        entries = [_entry(workload, change) for change in ({}, *(CHANGES[name] for name in names))]
        unchanged, *changed = run_heat(entries, workload, rounds, programs)
        ratios |= {name: result.median / unchanged.median for name, result in zip(names, changed, strict=True)}
    return ratios


def loss_curves(workload: Workload, programs: Path) -> list[list[float]]:
    """With and without rewrites. Dropout is off, because the two draw different masks."""
    options = {key: 0.0 if key == "dropout" else value for key, value in workload.options.items()}
    workload = dataclasses.replace(workload, options=options, steps_per_turn=1)
    entries = [_entry(workload, {}), _entry(workload, CHANGES["all rewrites"])]
    return [result.losses for result in run_heat(entries, workload, CURVE_STEPS, programs)]


def main() -> None:
    workloads = load_cpp_workloads()
    parser = argparse.ArgumentParser(prog="python -m bench.race.ablation", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=list(workloads))
    args = parse_with_shared_flags(parser, rounds=5, results="ablation.json")
    os.sched_setaffinity(0, args.cores)
    programs = args.build.resolve() / "bin"

    ratios = {name: slowdowns(workloads[name], args.rounds, programs) for name in args.workloads}
    curves = {name: loss_curves(workloads[name], programs) for name in args.workloads}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps({"machine": describe_machine(), "slowdowns": ratios, "losses": curves}, indent=2))

    rows = [[change, *(f"{own[change]:.2f}" if change in own else "" for own in ratios.values())] for change in CHANGES]
    print(markdown_table(["turned off", *ratios], rows))
    for name, (fused, plain) in curves.items():
        gap = max(abs(a - b) for a, b in zip(fused, plain, strict=True))
        print(f"{name}: the loss goes from {fused[0]:.3f} to {fused[-1]:.3f}; without rewrites, within {gap:.1e}")


if __name__ == "__main__":
    try:
        main()
    except RaceError as error:
        sys.exit(str(error))
