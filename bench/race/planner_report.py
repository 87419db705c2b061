"""The planner benchmark's results, as Markdown tables and as JSON."""

import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any

from bench.race.planner_match import AUTOS, Auto, Match
from bench.race.report import describe_machine, markdown_table, result_to_json
from bench.race.workload import Workload


def _error_percent(expected: float, measured: float) -> float:
    return 100 * (expected / measured - 1)


def _time_errors(match: Match) -> list[float]:
    return [_error_percent(expected, measured) for expected, measured in match.forecasts]


def _peak_errors(auto: Auto) -> list[float]:
    peaks = zip(auto.timeline.expected_peak_bytes, auto.timeline.measured_peak_bytes, strict=True)
    return [_error_percent(expected, measured) for expected, measured in peaks]


def speed_table(matches: Mapping[str, Match]) -> str:
    return markdown_table(
        ["workload", "costs", "auto, s", "best by hand, s", "auto / hand", "best by hand"],
        [
            [
                name,
                auto.costs,
                f"{auto.result.median:.3f}",
                f"{match.best_by_hand.median:.3f}",
                f"{auto.result.median / match.best_by_hand.median:.3f}",
                match.best_by_hand.entry.describe_settings(),
            ]
            for name, match in matches.items()
            for auto in match.autos
        ],
    )


def prediction_table(matches: Mapping[str, Match]) -> str:
    def row(name: str, match: Match) -> list[str]:
        errors = _time_errors(match)
        return [
            name,
            f"{statistics.median(errors):+.1f}%",
            f"{min(errors):+.0f}% to {max(errors):+.0f}%",
            *(", ".join(f"{error:+.1f}%" for error in _peak_errors(auto)) for auto in match.autos),
        ]

    header = ["workload", "step error", "min to max", *(f"peak error by rank, {costs}" for costs in AUTOS)]
    return markdown_table(header, [row(name, match) for name, match in matches.items()])


def to_json(matches: Mapping[str, Match], workloads: Mapping[str, Workload]) -> dict[str, Any]:
    return {
        "machine": describe_machine(),
        "matches": {
            name: {
                "workload": dataclasses.asdict(workloads[name]),
                "trials": [dataclasses.asdict(trial) for trial in match.trials],
                "finalists": [result_to_json(result) for result in match.finalists],
                "forecasts": match.forecasts,
                "step_error_percent": statistics.median(_time_errors(match)),
                "autos": {
                    auto.costs: {
                        "result": result_to_json(auto.result),
                        "timeline": dataclasses.asdict(auto.timeline),
                        "over_best_by_hand": auto.result.median / match.best_by_hand.median,
                        "peak_error_percent": _peak_errors(auto),
                    }
                    for auto in match.autos
                },
            }
            for name, match in matches.items()
        },
    }
