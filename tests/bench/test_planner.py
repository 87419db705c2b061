"""The planner benchmark must pick the right rivals and report the right ratios. `make test-bench` runs this."""

import contextlib
import dataclasses
import io
import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from toys import PROGRAMS, TOYS

from bench.race import RANKS, planner_report
from bench.race.contestant import RaceError
from bench.race.heat import Result
from bench.race.planner_match import hand_settings, play, read_timeline
from bench.race.workload import load_cpp_workloads

TOY = dataclasses.replace(TOYS["gpt2"], planner_microbatches=4, planner_cuts=["h.1"])
TOTALS = {
    "step": 8,
    "expected_step_seconds": 1.65,
    "measured_step_seconds": 7.0,
    "expected_peak_bytes": [90, 120],
    "measured_peak_bytes": [100, 100],
}


def scripted_heat(entries, workload, rounds, programs):
    """Three stages a rank fail. The cut by hand with zero_bubble takes 1.2 s, and auto takes 1.5 s."""
    results = []
    for entry in entries:
        settings = entry.settings
        if settings.get("virtual_stages") == 3:
            raise RaceError("too many stages")
        if "report_dir" in settings:
            Path(settings["report_dir"], "timeline.json").write_text(json.dumps({"otherData": TOTALS}))
        seconds = {"auto": 1.5, "zero_bubble": 2.0, "interleaved": 4.0, "simple": 5.0}[settings["pipeline"]]
        results.append(Result(entry, [], seconds=[seconds * (0.6 if "assign" in settings else 1)] * rounds))
    return results


class ScriptedMatchTest(unittest.TestCase):
    def setUp(self):
        with mock.patch("bench.race.planner_match.run_heat", scripted_heat), contextlib.redirect_stderr(io.StringIO()):
            self.match = play(TOY, 3, PROGRAMS)

    def test_the_three_fastest_settings_that_run_reach_the_final(self):
        self.assertEqual([result.median for result in self.match.finalists], [1.2, 2.0, 2.0])
        self.assertEqual([trial.settings["virtual_stages"] for trial in self.match.trials if trial.error], [3, 3])

    def test_auto_is_compared_with_the_best_finalist(self):
        self.assertRegex(
            planner_report.speed_table({"toy": self.match}), r"timed .* 1\.250 .*zero_bubble.*assign=h\.1:1 \|"
        )

    def test_errors_are_relative_to_the_measured_median_and_each_ranks_peak(self):
        self.assertRegex(planner_report.prediction_table({"toy": self.match}), r"\+10\.0%.*-10\.0%, \+20\.0%")
        saved = json.loads(json.dumps(planner_report.to_json({"toy": self.match}, {"toy": TOY})))
        self.assertAlmostEqual(saved["matches"]["toy"]["step_error_percent"], 10)


class InputTest(unittest.TestCase):
    def test_a_missing_timeline_is_named(self):
        with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(RaceError, r"cannot read.*timeline\.json"):
            read_timeline(Path(folder))

    def test_every_workload_has_cuts_and_an_even_microbatch_count(self):
        for name, workload in load_cpp_workloads().items():
            with self.subTest(name):
                self.assertIn(workload.planner_microbatches, workload.microbatch_counts())
                self.assertGreaterEqual(len(workload.planner_cuts), 3)


class RealMatchTest(unittest.TestCase):
    def test_pipewright_runs_every_setting_and_predicts_for_every_rank(self):
        match = play(TOY, 2, PROGRAMS)
        self.assertEqual([trial.settings for trial in match.trials if not trial.error], hand_settings(["h.1"]))
        for auto in match.autos:
            self.assertGreater(auto.timeline.expected_step_seconds, 0)
            for peaks in (auto.timeline.expected_peak_bytes, auto.timeline.measured_peak_bytes):
                self.assertEqual([peak > 0 for peak in peaks], [True] * RANKS)
