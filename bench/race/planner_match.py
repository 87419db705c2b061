"""Pipewright's planner against settings chosen by hand, and against its own predictions, on one workload."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.race.contestant import Entry, RaceError
from bench.race.heat import Result, run_heat
from bench.race.workload import Workload

FINALISTS = 3
STEPS_AFTER_PLANNING = 4
AUTOS = {
    "computed": {"pipeline": "auto"},
    "timed": {"pipeline": "auto", "trace_execution_times": "true"},
}


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The totals that a run leaves in timeline.json. Peaks are by rank."""

    step: int
    expected_step_seconds: float
    measured_step_seconds: float
    expected_peak_bytes: list[int]
    measured_peak_bytes: list[int]


@dataclasses.dataclass(frozen=True)
class Auto:
    costs: str  # a key of AUTOS
    result: Result
    timeline: Timeline


@dataclasses.dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    seconds: float | None = None
    error: str | None = None  # in place of the seconds


@dataclasses.dataclass(frozen=True)
class Match:
    trials: list[Trial]
    finalists: list[Result]
    autos: list[Auto]
    forecasts: list[tuple[float, float]]  # the seconds expected and measured, in each fresh start with timed costs

    @property
    def best_by_hand(self) -> Result:
        return min(self.finalists, key=lambda result: result.median)


def hand_settings(cuts: Sequence[str]) -> list[dict[str, Any]]:
    overlapping = ("interleaved", "zero_bubble")
    return [
        {"pipeline": "simple", "virtual_stages": 1},
        *({"pipeline": pipeline, "virtual_stages": stages} for pipeline in overlapping for stages in (1, 2, 3)),
        *(
            {"pipeline": pipeline, "virtual_stages": 1, "auto_partition": "false", "assign": f"{module}:1"}
            for pipeline in overlapping
            for module in cuts
        ),
    ]


def read_timeline(folder: Path) -> Timeline:
    file = folder / "timeline.json"
    try:
        totals = json.loads(file.read_text())["otherData"]
        return Timeline(**{field.name: totals[field.name] for field in dataclasses.fields(Timeline)})
    except (OSError, ValueError, KeyError) as error:
        raise RaceError(f"cannot read the planner's predictions from {file}: {error!r}") from error


def _entry(settings: dict[str, Any], workload: Workload) -> Entry:
    return Entry("pipewright", {"microbatches": workload.planner_microbatches} | settings)


def _screen(settings: dict[str, Any], workload: Workload, programs: Path) -> Trial:
    """A model may be too short for a setting, so one that fails is noted and does not end the match."""
    try:
        return Trial(settings, seconds=run_heat([_entry(settings, workload)], workload, 1, programs)[0].median)
    except RaceError as error:
        print(error, file=sys.stderr)
        return Trial(settings, error=str(error))


def _final(
    settings: Sequence[dict[str, Any]], workload: Workload, rounds: int, programs: Path
) -> list[tuple[Result, Timeline]]:
    """Every entry writes reports, so that all pay for them alike."""
    with tempfile.TemporaryDirectory(prefix="pipewright-planner-") as root:
        folders = [Path(root, str(index)) for index in range(len(settings))]
        for folder in folders:
            folder.mkdir()
        entries = [
            _entry(fields | {"report_dir": str(folder)}, workload)
            for fields, folder in zip(settings, folders, strict=True)
        ]
        return [
            (dataclasses.replace(result, entry=_entry(fields, workload)), read_timeline(folder))
            for result, fields, folder in zip(
                run_heat(entries, workload, rounds, programs), settings, folders, strict=True
            )
        ]


def _forecast(workload: Workload, programs: Path) -> tuple[float, float]:
    """The steps follow the timing of the costs at once, before the machine's speed has drifted far."""
    [(result, timeline)] = _final([AUTOS["timed"]], workload, STEPS_AFTER_PLANNING, programs)
    return timeline.expected_step_seconds, result.median


def play(workload: Workload, rounds: int, programs: Path) -> Match:
    workload = dataclasses.replace(workload, steps_per_turn=1)
    trials = [_screen(settings, workload, programs) for settings in hand_settings(workload.planner_cuts)]
    ranked = sorted((trial.seconds, index) for index, trial in enumerate(trials) if trial.seconds is not None)
    if not ranked:
        raise RaceError(f"no setting by hand ran. The first: {trials[0].error}")

    print("Racing", file=sys.stderr)
    finalists = [trials[index].settings for _, index in ranked[:FINALISTS]]
    outcomes = _final([*AUTOS.values(), *finalists], workload, rounds, programs)
    autos = [Auto(costs, *outcome) for costs, outcome in zip(AUTOS, outcomes, strict=False)]
    forecasts = [_forecast(workload, programs) for _ in range(rounds)]
    return Match(trials, [result for result, _ in outcomes[len(AUTOS) :]], autos, forecasts)
