"""Finds each contestant's best settings by trying them, and remembers the outcome."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.race import RANKS
from bench.race.contestant import OURS, Entry
from bench.race.forecast import forecast
from bench.race.heat import run_heat
from bench.race.onednn import LINEARS
from bench.race.pipeline import Settings
from bench.race.task import make_task
from bench.race.workload import Workload

CONTENDER_MARGIN = 1.25  # what is this many times slower than the best, in forecast or trial, is dropped
REFINED_SCHEDULES = 2
FURTHER_CUTS = 2
TRIED_WITH_ONEDNN = 2
FINALISTS = 3
FINAL_ROUNDS = 3


class Trials:
    """Times entries one at a time, and each only once."""

    def __init__(self, workload: Workload, programs: Path) -> None:
        self.workload = workload
        self._programs = programs
        self.tried: list[tuple[float, Entry]] = []

    def seconds(self, entry: Entry) -> float:
        for seconds, other in self.tried:
            if other == entry:
                return seconds
        seconds = run_heat([entry], self.workload, 1, self._programs)[0].median
        self.tried.append((seconds, entry))
        return seconds

    def final(self) -> Entry:
        """A lone trial is at the mercy of the machine's drift, so the best few meet in alternating rounds."""
        ranked = sorted(self.tried, key=lambda trial: trial[0])[:FINALISTS]
        finalists = [entry for seconds, entry in ranked if seconds <= CONTENDER_MARGIN * ranked[0][0]]
        if len(finalists) == 1:
            return finalists[0]
        results = run_heat(finalists, self.workload, FINAL_ROUNDS, self._programs)
        return min(results, key=lambda result: result.median).entry


def climb[T](options: Sequence[T], start: int, cost: Callable[[T], float]) -> T:
    """Walks from `start` to an option that costs no more than its neighbours."""
    while True:
        nearby = [index for index in (start, start - 1, start + 1) if 0 <= index < len(options)]
        best = min(nearby, key=lambda index: cost(options[index]))
        if best == start:
            return options[best]
        start = best


def try_pipelining(trials: Trials, entry: Entry) -> None:
    """Each schedule at its best forecast; then the leaders' microbatch counts; then the winner's cuts."""

    def seconds(settings: Settings) -> float:
        return trials.seconds(Entry("pipelining", dataclasses.asdict(settings) | entry.settings))

    torch.set_num_threads(1)
    forecasts = forecast(make_task(trials.workload), trials.workload.microbatch_counts())

    # Layout to microbatch count to settings, with the best forecast first at every level.
    layouts: dict[tuple[str, int], dict[int, list[Settings]]] = {}
    for expected, settings in forecasts:
        layout = (settings.schedule, len(settings.ranks))
        if layout in layouts or expected <= CONTENDER_MARGIN * forecasts[0].seconds:
            layouts.setdefault(layout, {}).setdefault(settings.microbatches, []).append(settings)

    def best_count(by_count: dict[int, list[Settings]]) -> list[Settings]:
        counts = sorted(by_count)
        return by_count[climb(counts, counts.index(next(iter(by_count))), lambda count: seconds(by_count[count][0]))]

    leaders = sorted(layouts.values(), key=lambda by_count: seconds(next(iter(by_count.values()))[0]))
    winner = min(map(best_count, leaders[:REFINED_SCHEDULES]), key=lambda by_cut: seconds(by_cut[0]))
    for settings in winner[1 : 1 + FURTHER_CUTS]:
        seconds(settings)


def try_linears(trials: Trials) -> None:
    """The fastest trials so far, which ran on PyTorch's BLAS, run again with each use of oneDNN."""
    for _, entry in sorted(trials.tried, key=lambda trial: trial[0])[:TRIED_WITH_ONEDNN]:
        for linear in LINEARS:
            if linear != "blas":
                trials.seconds(Entry(entry.contestant, entry.settings | {"linear": linear}))


def try_pipewright(trials: Trials, entry: Entry) -> None:
    """A `transformers` model is tried as a pipeline and as replicas, unless the config says which."""

    def try_counts(settings: dict[str, Any], counts: Sequence[int], start: int) -> None:
        climb([Entry(entry.contestant, settings | {"microbatches": count}) for count in counts], start, trials.seconds)

    workload = trials.workload
    replicated = workload.from_transformers and str(entry.settings.get("ddp")).lower() in ("true", "yes", "1")
    if not replicated:
        counts = workload.microbatch_counts()
        try_counts(entry.settings, counts, len(counts) // 2)
    if replicated or (workload.from_transformers and not {"ddp", "partitions"} & entry.settings.keys()):
        rows = workload.batch // RANKS
        try_counts({"ddp": "true"} | entry.settings, [count for count in range(1, rows + 1) if rows % count == 0], 0)


def open_settings(entry: Entry, workload: Workload) -> list[str]:
    """What is left to tune."""
    names = ["microbatches"] if entry.contestant in (*OURS, "pipelining") else []
    # DTensor has no rules for the operators that call oneDNN.
    if entry.contestant not in (*OURS, "dtensor") and workload.device == "cpu":
        names.append("linear")
    return [name for name in names if name not in entry.settings]


@dataclasses.dataclass(frozen=True)
class Tuner:
    programs: Path
    cache: Path
    machine: dict[str, Any]

    def tune(self, entry: Entry, workload: Workload, *, afresh: bool) -> Entry:
        """Completes the settings of `entry`. One that has nothing left to tune comes back as it is."""
        left = open_settings(entry, workload)
        if not left:
            return entry
        if entry.contestant == "compiled":  # its products are those of `single`, and each trial would compile anew
            return Entry("compiled", self.tune(Entry("single"), workload, afresh=afresh).settings)

        key = {
            "machine": self.machine,
            "workload": dataclasses.asdict(workload),
            "entry": dataclasses.asdict(entry),
            "tuned": left,
        }
        file = self.cache / f"{entry.contestant}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
        if afresh or not file.exists():
            print(f"Tuning {entry.contestant}; the outcome is kept in {file}", file=sys.stderr)
            trials = Trials(workload, self.programs)
            if entry.contestant in OURS:
                try_pipewright(trials, entry)
            elif entry.contestant == "pipelining":
                try_pipelining(trials, entry)
            else:
                trials.seconds(entry)
            if "linear" in left:
                try_linears(trials)
            tried = [{"seconds": seconds, "settings": other.settings} for seconds, other in trials.tried]
            outcome = key | {"best": trials.final().settings, "trials": tried}
            self.cache.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(outcome, indent=2))
        return Entry(entry.contestant, json.loads(file.read_text())["best"])
