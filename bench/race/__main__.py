"""Races Pipewright against torch.distributed.pipelining, DDP, and one two-threaded process, eager or compiled."""

import argparse
import dataclasses
import json
import os
import sys

import torch

from bench.race import RANKS, report
from bench.race.arguments import parse_with_shared_flags
from bench.race.contestant import CONTESTANTS, ROOT, Entry, RaceError
from bench.race.heat import run_heat
from bench.race.lineup import line_up
from bench.race.onednn import LINEARS
from bench.race.peak import matmul_flops_per_second, peak_flops_per_second, step_flops
from bench.race.tuning import Tuner
from bench.race.workload import load_workloads


def config_fields(text: str) -> dict[str, str]:
    try:
        return dict(field.strip().split("=", 1) for field in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected key=value,key=value, but got {text!r}") from None


def parse_arguments(workloads: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--contestants", nargs="+", choices=CONTESTANTS, help="each runs on the workloads that it applies to")
    add("--config", type=config_fields, action="append", help="Pipewright's config; repeat it to race several")
    add("--linear", choices=LINEARS, help="what runs the peers' linear layers (default: tuned)")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--retune", nargs="+", choices=CONTESTANTS, default=[], help="ignore the settings found earlier")
    return parse_with_shared_flags(parser, rounds=5, results="results.json")


def main() -> None:
    workloads = load_workloads()
    args = parse_arguments(list(workloads))
    if args.device == "gpu" and args.linear not in (None, "blas"):
        raise RaceError(f"--linear {args.linear} runs on the CPU. Leave it out with --device gpu.")
    os.sched_setaffinity(0, args.cores)
    programs = args.build.resolve() / "bin"
    tuner = Tuner(programs, ROOT / "build/race/tuning", report.describe_machine())

    workloads = {name: dataclasses.replace(workloads[name], device=args.device) for name in args.workloads}
    heats = {name: line_up(workloads[name], args.contestants, args.config, args.linear) for name in workloads}
    if args.device == "gpu" and torch.cuda.device_count() < RANKS:
        print("With one GPU, one rank of Pipewright races one process of PyTorch.", file=sys.stderr)
        heats = {name: [Entry("pipewright", {"partitions": 1, "microbatches": 1}), Entry("single")] for name in heats}
    heats = {name: entries for name, entries in heats.items() if entries}
    if not heats:
        raise RaceError("none of these contestants runs on these workloads. docs/benchmarks.md says which do.")

    args.json.parent.mkdir(parents=True, exist_ok=True)
    races = {}
    for name, entries in heats.items():
        print(f"Workload {name}", file=sys.stderr)
        tuned = [tuner.tune(entry, workloads[name], afresh=entry.contestant in args.retune) for entry in entries]
        print("Racing", file=sys.stderr)
        results = run_heat(tuned, workloads[name], args.rounds, programs)
        rates = peak_flops_per_second(programs), matmul_flops_per_second()
        races[name] = report.Race(workloads[name], step_flops(workloads[name]), *rates, results)
        args.json.write_text(json.dumps(report.to_json(races), indent=2) + "\n")
    print(report.to_table(races))
    print(f"\nEvery round is in {args.json}")


if __name__ == "__main__":
    try:
        main()
    except RaceError as error:
        sys.exit(str(error))
