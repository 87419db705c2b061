"""The flags that the race and the planner benchmark share."""

import argparse
import os
from pathlib import Path

from bench.race import RANKS
from bench.race.contestant import ROOT


def parse_with_shared_flags(parser: argparse.ArgumentParser, *, rounds: int, results: str) -> argparse.Namespace:
    """`rounds` is the default of --rounds, and `results` is the name of the default JSON file."""
    allowed_cores = sorted(os.sched_getaffinity(0))
    add = parser.add_argument
    add("--rounds", type=int, default=rounds, help="turns that each contestant is timed for (default: %(default)s)")
    add("--cores", nargs=RANKS, type=int, default=allowed_cores[:RANKS], help="default: the first two")
    add("--build", type=Path, default=ROOT / "build/default", help="the CMake build folder")
    add("--json", type=Path, default=ROOT / "build/race" / results, help="where the results are written")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(set(args.cores) & set(allowed_cores)) != RANKS:
        parser.error(f"the race needs {RANKS} different cores out of {allowed_cores}, but has {args.cores}")
    return args
