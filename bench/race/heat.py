"""Entries that take turns on the same cores, so that a machine whose speed drifts slows them all alike."""

import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench.race import RANKS
from bench.race.contestant import Entry, start
from bench.race.workload import Workload

# OpenMP's idle threads spin for 0.2 s before they sleep. They must not do so in someone else's turn.
SETTLE_SECONDS = 0.25


@dataclasses.dataclass
class Result:
    entry: Entry
    startup_bytes: list[int]  # of each rank, before it built the model
    first_step_seconds: float = 0.0  # the warm-up, with any planning and compilation
    peak_bytes: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)  # a step, in each round
    losses: list[float] = dataclasses.field(default_factory=list)  # at the end of each round

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run_heat(entries: Sequence[Entry], workload: Workload, rounds: int, programs: Path) -> list[Result]:
    """Each entry starts once, warms up with one step, and has one turn a round. The first turn moves on each round."""
    threaded = any(entry.ranks < RANKS for entry in entries)
    with contextlib.ExitStack() as stack:
        lanes = []
        for entry in entries:
            contestant = stack.enter_context(start(entry, workload, programs))
            first_step_seconds, _ = contestant.train(1)
            lanes.append((contestant, Result(entry, contestant.startup_bytes, first_step_seconds)))

        for index in range(rounds):
            first = index % len(lanes)
            for contestant, result in lanes[first:] + lanes[:first]:
                time.sleep(SETTLE_SECONDS if threaded else 0)
                seconds, loss = contestant.train(workload.steps_per_turn)
                result.seconds.append(seconds)
                result.losses.append(loss)
                result.peak_bytes = contestant.peak_bytes()
                print(
                    f"  {seconds:8.3f} s  {result.entry.contestant} {result.entry.describe_settings()}", file=sys.stderr
                )
        return [result for _, result in lanes]
