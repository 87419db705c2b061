"""Races Pipewright's planner against settings chosen by hand, and compares its predictions with what is measured."""

import argparse
import json
import os
import sys

from bench.race import planner_report
from bench.race.arguments import parse_with_shared_flags
from bench.race.contestant import RaceError
from bench.race.planner_match import play
from bench.race.workload import load_cpp_workloads

DEFAULT_WORKLOADS = ["deep", "encoder_decoder", "unet", "lstm"]


def main() -> None:
    workloads = load_cpp_workloads()
    parser = argparse.ArgumentParser(prog="python -m bench.race.planner", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=DEFAULT_WORKLOADS)
    args = parse_with_shared_flags(parser, rounds=9, results="planner.json")
    os.sched_setaffinity(0, args.cores)

    args.json.parent.mkdir(parents=True, exist_ok=True)
    matches = {}
    for name in args.workloads:
        print(f"Workload {name}", file=sys.stderr)
        matches[name] = play(workloads[name], args.rounds, args.build.resolve() / "bin")
        args.json.write_text(json.dumps(planner_report.to_json(matches, workloads), indent=2) + "\n")
    print(planner_report.speed_table(matches), planner_report.prediction_table(matches), sep="\n\n", end="\n\n")
    for name, match in matches.items():
        for trial in match.trials:
            if trial.error:
                print(f"Failed on {name}, and left out: {trial.settings}")
    print(f"Every trial and round is in {args.json}")


if __name__ == "__main__":
    try:
        main()
    except RaceError as error:
        sys.exit(str(error))
