"""The planner benchmark's results, as Markdown tables and as JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bench.race.planner_match import Auto, Match
from bench.race.report import describe_machine, markdown_table, result_to_json
from bench.race.workload import Workload


def _error_percent(expected: float, measured: float) -> float:
    return 100 * (expected / measured - 1)


def _time_error(auto: Auto) -> float:
    return _error_percent(auto.timeline.expected_step_seconds, auto.result.median)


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
    def mebibytes(peaks: list[int]) -> str:
        return ", ".join(f"{peak / 2**20:.1f}" for peak in peaks)

    return markdown_table(
        ["workload", "costs", "expected s", "measured s", "error", "expected MiB", "measured MiB", "error by rank"],
        [
            [
                name,
                auto.costs,
                f"{auto.timeline.expected_step_seconds:.3f}",
                f"{auto.result.median:.3f}",
                f"{_time_error(auto):+.1f}%",
                mebibytes(auto.timeline.expected_peak_bytes),
                mebibytes(auto.timeline.measured_peak_bytes),
                ", ".join(f"{error:+.1f}%" for error in _peak_errors(auto)),
            ]
            for name, match in matches.items()
            for auto in match.autos
        ],
    )


def to_json(matches: Mapping[str, Match], workloads: Mapping[str, Workload]) -> dict[str, Any]:
    return {
        "machine": describe_machine(),
        "matches": {
            name: {
                "workload": dataclasses.asdict(workloads[name]),
                "trials": [dataclasses.asdict(trial) for trial in match.trials],
                "finalists": [result_to_json(result) for result in match.finalists],
                "autos": {
                    auto.costs: {
                        "result": result_to_json(auto.result),
                        "timeline": dataclasses.asdict(auto.timeline),
                        "over_best_by_hand": auto.result.median / match.best_by_hand.median,
                        "step_error_percent": _time_error(auto),
                        "peak_error_percent": _peak_errors(auto),
                    }
                    for auto in match.autos
                },
            }
            for name, match in matches.items()
        },
    }
